"""A model's sizes. Field names are those of Hugging Face's `config.json`, where it has one."""

from dataclasses import dataclass

from autopar.errors import AutoparError
from autopar.models.common.rope import LinearScaling

NO_TOKEN = -1  # the id of a token that a model lacks


class TowerConfig:
    """What the config of every vision tower has. Each is a frozen dataclass."""

    depth: int
    embed_dim: int
    num_heads: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    rope_theta: float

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

    @property
    def own_axes(self) -> dict[str, int]:
        """The sizes of the axes in its table of weights that do not follow from the above."""
        raise NotImplementedError


@dataclass(frozen=True)
class VisionConfig(TowerConfig):
    """Qwen2-VL's vision tower. The defaults are those of all three published models."""

    depth: int = 32
    embed_dim: int = 1280
    mlp_ratio: float = 4
    num_heads: int = 16
    in_channels: int = 3
    patch_size: int = 14
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    rope_theta: float = 10_000.0

    @property
    def own_axes(self) -> dict[str, int]:
        return {"mlp": int(self.embed_dim * self.mlp_ratio)}


@dataclass(frozen=True)
class Experts:
    """A mixture of experts in place of each layer's MLP."""

    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool  # whether the shares of a token's experts are scaled to add up to 1

    def __post_init__(self) -> None:
        if self.num_experts_per_tok > self.num_experts:
            raise AutoparError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) must be at most num_experts "
                f"({self.num_experts})."
            )


@dataclass(frozen=True)
class TextConfig:
    """The decoder. The defaults are those that transformers gives a missing key of Qwen2-VL."""

    vocab_size: int = 152_064
    hidden_size: int = 8192
    intermediate_size: int = 29_568
    num_hidden_layers: int = 80
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    mrope_section: tuple[int, ...] = (16, 24, 24)  # empty for plain RoPE
    max_position_embeddings: int = 32_768
    head_size: int | None = None  # head_dim, where that is not hidden_size / num_attention_heads
    qkv_bias: bool = True
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    mrope_interleaved: bool = False
    rope_scaling: LinearScaling | None = None
    sliding_window: int | None = None  # tokens that a query sees, its own included
    full_attention_layers: tuple[int, ...] = ()  # those that have no window
    experts: Experts | None = None

    def __post_init__(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        if heads % kv_heads or (self.head_size is None and self.hidden_size % heads):
            raise AutoparError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
                f"which must divide hidden_size ({self.hidden_size}) unless head_dim is given."
            )
        if self.head_dim * heads == self.hidden_size:  # so that equal models have equal configs
            object.__setattr__(self, "head_size", None)
        if self.head_dim % 2:
            raise AutoparError(f"The head size, {self.head_dim}, must be even: RoPE turns pairs.")
        sections = self.mrope_section
        fills = self.mrope_interleaved or 2 * sum(sections) == self.head_dim
        if sections and (len(sections) != 3 or not fills):
            raise AutoparError(
                f"mrope_section is {list(sections)}, but must be three numbers that add "
                f"up to half of the head size, {self.head_dim}."
            )

    @property
    def head_dim(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def coordinates(self) -> int:
        """The numbers in a token's position: time, height and width, or just one."""
        return len(self.mrope_section) or 1


@dataclass(frozen=True)
class Config:
    """A whole model, by default a Qwen2-VL. Frozen and hashable, so it can be a static argument."""

    vision: TowerConfig | None = VisionConfig()
    text: TextConfig = TextConfig()
    tie_word_embeddings: bool = False
    bos_token_id: int = 151_643
    eos_token_id: int = 151_645
    vision_start_token_id: int = 151_652
    vision_end_token_id: int = 151_653
    image_token_id: int = 151_655
    video_token_id: int = 151_656
    model_type: str = "qwen2_vl"
    pad_token_id: int = NO_TOKEN
    other_eos_token_ids: tuple[int, ...] = ()  # where config.json lists several, all but the first
