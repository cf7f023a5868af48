"""The sizes of a Qwen2-VL model. Field names are those of Hugging Face's `config.json`."""

from dataclasses import dataclass, replace

from autopar.errors import AutoparError


@dataclass(frozen=True)
class VisionConfig:
    """The vision tower. The defaults are those of all three published models."""

    depth: int = 32
    embed_dim: int = 1280
    mlp_ratio: float = 4
    num_heads: int = 16
    in_channels: int = 3
    patch_size: int = 14
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    rope_theta: float = 10_000.0

    def __post_init__(self) -> None:
        if self.embed_dim % (4 * self.num_heads):
            raise AutoparError(
                f"The vision embed_dim, {self.embed_dim}, must be num_heads ({self.num_heads}) "
                "times a multiple of 4: each head rotates pairs by height and by width."
            )

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.num_heads

    @property
    def patch_dim(self) -> int:
        """The numbers in one patch."""
        return self.in_channels * self.temporal_patch_size * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.spatial_merge_size**2


@dataclass(frozen=True)
class TextConfig:
    """The decoder. The defaults are those that transformers gives a missing key."""

    vocab_size: int = 152_064
    hidden_size: int = 8192
    intermediate_size: int = 29_568
    num_hidden_layers: int = 80
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    mrope_section: tuple[int, ...] = (16, 24, 24)
    max_position_embeddings: int = 32_768

    def __post_init__(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        if self.hidden_size % heads or heads % kv_heads:
            raise AutoparError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
                f"which must divide hidden_size ({self.hidden_size})."
            )
        if len(self.mrope_section) != 3 or 2 * sum(self.mrope_section) != self.head_dim:
            raise AutoparError(
                f"mrope_section is {list(self.mrope_section)}, but must be three numbers that add "
                f"up to half of the head size, {self.head_dim}."
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


@dataclass(frozen=True)
class Config:
    """A whole model. Frozen and hashable, so it can be a static argument."""

    vision: VisionConfig = VisionConfig()
    text: TextConfig = TextConfig()
    tie_word_embeddings: bool = False
    bos_token_id: int = 151_643
    eos_token_id: int = 151_645
    vision_start_token_id: int = 151_652
    vision_end_token_id: int = 151_653
    image_token_id: int = 151_655
    video_token_id: int = 151_656


_TEXT_7B = TextConfig(
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    rms_norm_eps=1e-6,
)
_TEXT_2B = replace(
    _TEXT_7B,
    vocab_size=151_936,
    hidden_size=1536,
    intermediate_size=8960,
    num_attention_heads=12,
    num_key_value_heads=2,
)
_PRESETS = {
    "tiny": Config(
        VisionConfig(depth=2, embed_dim=48, num_heads=4),
        TextConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=160,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            rms_norm_eps=1e-6,
            rope_theta=100.0,
            mrope_section=(2, 3, 3),
            max_position_embeddings=512,
        ),
        tie_word_embeddings=True,
        bos_token_id=248,
        eos_token_id=250,
        vision_start_token_id=251,
        vision_end_token_id=252,
        image_token_id=254,
        video_token_id=255,
    ),
    "2b": Config(text=_TEXT_2B, tie_word_embeddings=True),
    "7b": Config(text=_TEXT_7B),
    "72b": Config(),
}


def preset(name: str) -> Config:
    """The config of a published size ("2b", "7b", "72b"), or of "tiny", which is for tests."""
    if (config := _PRESETS.get(str(name).lower())) is None:
        raise AutoparError(f"There is no preset {name!r}. Choose from {', '.join(_PRESETS)}.")
    return config
