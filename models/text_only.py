"""The families that are the decoder alone: Llama, Qwen2 and Qwen3."""

from autopar.models.common.config import NO_TOKEN
from autopar.models.common.family import ModelFamily, register

_SHARED = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
_LLAMA = {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "bos_token_id": NO_TOKEN,
    "eos_token_id": NO_TOKEN,
}

register(
    ModelFamily(
        "llama",
        "LlamaForCausalLM",
        _SHARED | _LLAMA,
        traits={"mrope_section": ()},
        switches={"attention_bias": ("qkv_bias", "o_bias"), "mlp_bias": ("mlp_bias",)},
    )
)
register(
    ModelFamily(
        "qwen2",
        "Qwen2ForCausalLM",
        _SHARED | _QWEN,
        traits={"mrope_section": ()},
        max_window_layers=28,
    )
)
register(
    ModelFamily(
        "qwen3",
        "Qwen3ForCausalLM",
        _SHARED | _QWEN | {"head_dim": 128},
        traits={"mrope_section": (), "qk_norm": True},
        switches={"attention_bias": ("qkv_bias", "o_bias")},
        max_window_layers=28,
    )
)
