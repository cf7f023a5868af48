"""The published sizes of Qwen2-VL, and a tiny one."""

from dataclasses import replace

from autopar.errors import AutoparError
from autopar.models.common.config import Config, TextConfig, VisionConfig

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
