"""The layouts of config.json that published checkpoints have, and the settings that are refused."""

import json
import math

import pytest

from autopar import AutoparError, models
from autopar.models.common.weights import weights
from tests.models import families

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def text(*sizes, **others):
    return dict(zip(SIZES, sizes, strict=True)) | others


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
UNUSED_WINDOW = {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21}
TIED = {"tie_word_embeddings": True}
QWEN2_5_VL_TEXT = text(152_064, 3584, 18_944, 28, 28, 4, rope_theta=1e6, **UNUSED_WINDOW)
QWEN2_5_VL_TOWER = {"hidden_size": 1280, "in_chans": 3, "spatial_patch_size": 14}
SECTIONS = {"mrope_section": [16, 24, 24]}
QWEN2_5_VL = {
    "model_type": "qwen2_5_vl",
    "image_token_id": 151_655,
    "vision_config": QWEN2_5_VL_TOWER | {"out_hidden_size": 3584, "tokens_per_second": 2},
}
PUBLISHED = {
    "Llama-3.2-1B": text(128_256, 2048, 8192, 16, 32, 8, model_type="llama", head_dim=64, **TIED)
    | {"rope_scaling": LLAMA3_ROPE, "rope_theta": 5e5, "eos_token_id": [128_001, 128_009]},
    "Qwen2.5-0.5B": text(
        151_936, 896, 4864, 24, 14, 2, model_type="qwen2", **TIED, **UNUSED_WINDOW
    ),
    "Qwen3-0.6B": text(151_936, 1024, 3072, 28, 16, 8, model_type="qwen3", head_dim=128, **TIED)
    | {"rope_scaling": None, "sliding_window": None},
    "Qwen2.5-VL-7B": QWEN2_5_VL | QWEN2_5_VL_TEXT | {"rope_scaling": SECTIONS | {"type": "mrope"}},
    "Qwen3-VL-4B": {
        "model_type": "qwen3_vl",
        "text_config": text(151_936, 2560, 9728, 36, 32, 8, head_dim=128, rope_theta=5e6, **TIED)
        | {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True}},
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
        | {"out_hidden_size": 2560, "deepstack_visual_indexes": [5, 11, 17]},
    },
}


def read(folder, stored):
    (folder / "config.json").write_text(json.dumps(stored))
    return models.load_config(folder)


@pytest.mark.parametrize(
    ("name", "count"),
    [  # as transformers counts them
        ("Llama-3.2-1B", 1_235_814_400),
        ("Qwen2.5-0.5B", 494_032_768),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen2.5-VL-7B", 8_292_166_656),
        ("Qwen3-VL-4B", 4_437_815_808),
    ],
)
def test_published_sizes_have_their_parameter_counts(tmp_path, name, count):
    config = read(tmp_path, PUBLISHED[name])
    assert sum(math.prod(weight.shape) for weight in weights(config)) == count


def test_the_layouts_of_transformers_4_and_5_read_alike(tmp_path):
    flat, rope = PUBLISHED["Qwen2.5-VL-7B"], SECTIONS | {"type": "default", "rope_type": "default"}
    nulls = {"image_token_id": None, "video_token_id": None, "sliding_window": None}
    both = flat | {"rope_scaling": rope, "text_config": QWEN2_5_VL_TEXT | nulls}
    nested = QWEN2_5_VL_TEXT | {"rope_parameters": rope | {"rope_theta": 1e6}, "rope_theta": None}
    wanted = read(tmp_path, flat)
    assert read(tmp_path, both) == read(tmp_path, QWEN2_5_VL | {"text_config": nested}) == wanted
    assert (wanted.vision.embed_dim, wanted.vision.tokens_per_second) == (1280, 2)


@pytest.mark.parametrize(
    ("name", "section", "changes", "message"),
    [
        ("qwen3_vl", None, {"model_type": "qwen3_omni"}, "'qwen3_omni', which is not"),
        ("qwen3_moe", None, {"mlp_only_layers": [0]}, "mlp_only_layers is .0., where only"),
        ("qwen3_moe", None, {"output_router_logits": True}, "load-balancing loss"),
        ("qwen3_moe", None, {"num_experts_per_tok": 9}, "at most num_experts"),
        ("llama", None, {"model_type": ["llama"]}, "model_type"),
        ("qwen3", None, {"num_experts": 8}, "num_experts is 8"),
        ("qwen2", None, {"layer_types": ["full_attention", "sliding_attention"]}, "must be set"),
        ("llama", None, {"use_sliding_window": True}, "no sliding-window"),
        ("qwen2", None, {"layer_types": ["linear_attention"]}, "linear_attention"),
        ("llama", None, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", None, {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", None, {"attention_bias": "no"}, "attention_bias must be true or false"),
        ("llama", None, {"head_dim": 7}, "must be even"),
        ("llama", None, {"pad_token_id": "0"}, "pad_token_id must be a whole number"),
        ("llama", "rope_parameters", {"rope_type": "longrope"}, "'longrope'"),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", "rope_parameters", {"factor": None}, "'llama3', factor must be a positive"),
        ("qwen3", "rope_parameters", {"mscale": 1, "mscale_all_dim": 0.7}, "mscale_all_dim"),
        ("qwen2_5_vl", "vision_config", {"window_size": 3}, "window_size is 3"),
        ("qwen3_vl", "vision_config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, section, changes, message):
    stored = json.loads((families.FOLDER / name / "config.json").read_text())
    (stored[section] if section else stored).update(changes)
    with pytest.raises(AutoparError, match=message):
        read(tmp_path, stored)
