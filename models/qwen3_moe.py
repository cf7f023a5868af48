"""Qwen3-MoE and Qwen3-VL-MoE: Qwen3 and Qwen3-VL with experts in place of every MLP."""

from dataclasses import replace

from autopar.errors import AutoparError
from autopar.models.common.config import NO_TOKEN, Config, Experts, TextConfig
from autopar.models.common.experts import ROUTER
from autopar.models.common.family import ModelFamily, register
from autopar.models.qwen3_vl.family import TOWER, VisionConfig

_EACH_EXPERT = """
layers/mlp/gate | experts hidden mlp | layers.{}.mlp.experts.{}.gate_proj.weight | mlp hidden
layers/mlp/up | experts hidden mlp | layers.{}.mlp.experts.{}.up_proj.weight | mlp hidden
layers/mlp/down | experts mlp hidden | layers.{}.mlp.experts.{}.down_proj.weight | hidden mlp
"""
_ALL_EXPERTS = """
layers/mlp/gate_up | experts hidden two mlp | layers.{}.mlp.experts.gate_up_proj | experts hidden (two mlp)
layers/mlp/down | experts mlp hidden | layers.{}.mlp.experts.down_proj
"""  # noqa: E501
_SHARED = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "rms_norm_eps": 1e-6,
    "bos_token_id": NO_TOKEN,
    "eos_token_id": NO_TOKEN,
}
_TEXT_ONLY = {
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "rope_theta": 10_000.0,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}
_WITH_TOWER = {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128_000,
    "rope_theta": 500_000.0,
    "mrope_section": [24, 20, 20],
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}

register(
    ModelFamily(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _SHARED | _TEXT_ONLY,
        traits={"mrope_section": (), "qk_norm": True},
        switches={"attention_bias": ("qkv_bias", "o_bias")},
        experts=ROUTER + _EACH_EXPERT,
    )
)
register(
    ModelFamily(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        _SHARED | _WITH_TOWER,
        traits={"qk_norm": True, "mrope_interleaved": True, "experts": {"norm_topk_prob": True}},
        switches={"attention_bias": ("qkv_bias", "o_bias")},
        nested=True,
        ties_in_text_config=False,
        prefix="model.language_model.",
        tower=TOWER,
        experts=ROUTER + _ALL_EXPERTS,
    )
)

_30B = TextConfig(
    vocab_size=151_936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    rms_norm_eps=1e-6,
    mrope_section=(),
    max_position_embeddings=40_960,
    head_size=128,
    qkv_bias=False,
    qk_norm=True,
    experts=Experts(128, 8, 768, norm_topk_prob=True),
)
_235B = replace(
    _30B,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=94,
    num_attention_heads=64,
    experts=Experts(128, 8, 1536, norm_topk_prob=True),
)


def _text_only(text: TextConfig) -> Config:
    return Config(
        None,
        text,
        vision_start_token_id=NO_TOKEN,
        vision_end_token_id=NO_TOKEN,
        image_token_id=NO_TOKEN,
        video_token_id=NO_TOKEN,
        model_type="qwen3_moe",
    )


def _with_tower(text: TextConfig) -> Config:
    text = replace(text, rope_theta=5e6, max_position_embeddings=262_144)
    text = replace(text, mrope_section=(24, 20, 20), mrope_interleaved=True)
    return Config(VisionConfig(), text, model_type="qwen3_vl_moe")


PRESETS = {
    "qwen3-30b-a3b": _text_only(_30B),
    "qwen3-235b-a22b": _text_only(_235B),
    "qwen3-vl-30b-a3b": _with_tower(_30B),
    "qwen3-vl-235b-a22b": _with_tower(_235B),
}


def preset(name: str) -> Config:
    """The config of a published model, such as "qwen3-30b-a3b" or "qwen3-vl-235b-a22b"."""
    if (config := PRESETS.get(str(name).lower())) is None:
        raise AutoparError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    return config
