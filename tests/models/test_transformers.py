"""Against transformers itself. `make test-transformers` runs these."""

import functools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from autopar import models
from autopar.models import qwen2_vl as qwen
from autopar.models.common.checkpoints.hf_config import config_from_hf
from autopar.models.common.family import family_of
from tests.models import families, fixtures

pytestmark = pytest.mark.transformers


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_what_is_saved_and_agrees_on_videos_and_padding(tiny, tmp_path, tied):
    import torch
    import transformers

    config, params = replace(tiny[0], tie_word_embeddings=tied), jax.device_get(tiny[1])
    if not tied:
        params["text"]["head"] = params["text"]["embed"][::-1]
    qwen.save(tmp_path, config, params, max_shard_bytes=10**9 if tied else 400_000)
    model, report = transformers.Qwen2VLForConditionalGeneration.from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())

    inputs = fixtures.mixed_inputs()
    if int(transformers.__version__.split(".")[0]) >= 5:
        inputs["mm_token_type_ids"] = np.maximum(inputs["input_ids"] - 253, 0)
    with torch.no_grad():
        wanted = model(**{name: torch.tensor(array) for name, array in inputs.items()}).logits
    found = jax.jit(qwen.forward, static_argnums=0)(
        config, params, qwen.make_batch(config, **inputs)
    )
    real = inputs["attention_mask"] == 1
    np.testing.assert_allclose(np.asarray(found)[:, :17][real], wanted.numpy()[real], atol=1e-4)

    model.save_pretrained(tmp_path / "again")
    config_again, params_again = qwen.load(tmp_path / "again")
    assert config_again == config
    jax.tree.map(np.testing.assert_array_equal, params_again, params)


YARN = {"rope_type": "yarn", "factor": 3.0, "beta_fast": 8, "beta_slow": 2, "truncate": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
VL_TEXT = families.SETTINGS["qwen2_5_vl"]["text_config"]
MOE_TEXT = families.SETTINGS["qwen3_vl_moe"]["text_config"]
TEXT, TOWER = (families.SETTINGS["qwen3_vl"][key] for key in ("text_config", "vision_config"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in families.NAMES),
        (
            "llama",
            {"attention_bias": False, "mlp_bias": False, "head_dim": 4, "pad_token_id": None},
        ),
        ("qwen3", {"attention_bias": True, "rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
        ("qwen3_vl_moe", {"text_config": MOE_TEXT | {"moe_intermediate_size": 16}}),  # square
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2_5_vl", {"text_config": VL_TEXT | WINDOW | {"max_window_layers": 0}}),
        ("qwen3_vl", {"vision_config": TOWER | {"deepstack_visual_indexes": []}}),
        (
            "qwen3_vl",
            {
                "tie_word_embeddings": False,
                "text_config": TEXT | {"num_hidden_layers": 2, "rope_scaling": YARN},
                "vision_config": TOWER | {"deepstack_visual_indexes": [3, 9, 0, 1]},
            },
        ),
    ],
)
def test_every_gradient_agrees_and_what_is_saved_computes_the_same(tmp_path, name, changes):
    model = families.torch_model(name, **changes)
    model.save_pretrained(tmp_path / "theirs")
    wanted_logits, wanted_loss, wanted_grads = families.torch_results(name, model)

    (config, params), given = models.load(tmp_path / "theirs"), families.inputs(name)
    run = fixtures.quick_jit(families.everything, static_argnums=0)
    logits, loss, grads = jax.device_get(run(config, params, models.make_batch(config, **given)))
    real = np.nonzero(given["attention_mask"])
    np.testing.assert_allclose(logits[real], wanted_logits, atol=1e-4, rtol=0)
    np.testing.assert_allclose(loss, wanted_loss, rtol=1e-6)
    same = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=0)
    jax.tree.map(same, models.to_hf(config, grads), wanted_grads)
    assert model.get_submodule(family_of(config).decoder_module + "layers.0.self_attn.q_proj")

    models.save(tmp_path / "ours", config, params)
    again = families.torch_model(name, tmp_path / "ours")
    same(families.torch_results(name, again)[0], wanted_logits)
    assert again.config.get_text_config().eos_token_id == [3, 2]


@pytest.mark.parametrize("name", families.NAMES)
def test_missing_keys_get_the_defaults_of_transformers(name):
    import transformers

    filled = json.loads(transformers.AutoConfig.for_model(name).to_json_string(use_diff=False))
    assert config_from_hf({"model_type": name}) == config_from_hf(filled)
