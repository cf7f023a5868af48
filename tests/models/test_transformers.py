"""Against transformers itself. Skipped unless it and torch are installed."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from autopar.models import qwen2_vl as qwen
from tests.models import fixtures

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_what_is_saved_and_agrees_on_videos_and_padding(tiny, tmp_path, tied):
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
