"""Every family against what transformers computed for it."""

import functools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

from autopar import AutoparError, models, ops
from autopar.models.common.examples import Patches
from tests.models import families
from tests.models.fixtures import quick_jit
from tests.support import make_mesh

run = quick_jit(families.everything, static_argnums=0)


def names(*quick):
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.slow) for n in families.NAMES]


@pytest.mark.parametrize("name", names("llama", "qwen2_5_vl", "qwen3_vl"))
def test_logits_loss_and_gradients_match_packed_or_not(name):
    (config, params), shape = families.load(name), {"rows": 3, "sizes": families.sizes(name)}
    found = run(config, params, models.make_batch(config, **families.inputs(name), **shape))
    families.assert_matches_reference(name, *found)
    assert np.isfinite(found[0]).all()

    apart, wanted = families.examples(name), models.abstract_batch(config, 3, *shape["sizes"])
    for batch in (models.collate(config, apart, **shape), models.pack(config, [apart], **shape)):
        assert jax.tree.map(np.shape, batch) == jax.tree.map(np.shape, wanted)
        same = functools.partial(np.testing.assert_allclose, atol=1e-5)
        jax.tree.map(same, run(config, params, batch)[1:], found[1:])


@pytest.mark.parametrize("name", names("qwen3"))
def test_greedy_generation_matches(name):
    config, params = families.load(name)
    prefill = quick_jit(models.prefill, static_argnums=(0, 3))
    step = quick_jit(models.decode_step, static_argnums=0)
    logits, cache = prefill(config, params, models.make_batch(config, **families.inputs(name)), 5)
    with np.load(families.FOLDER / name / "reference.npz") as stored:
        for tokens, wanted in zip(stored["greedy"], stored["greedy_logits"], strict=True):
            np.testing.assert_allclose(logits, wanted, atol=1e-4, rtol=0)
            np.testing.assert_array_equal(models.sample(logits), tokens)
            logits, cache = step(config, params, cache, tokens.astype(np.int32))


@pytest.mark.parametrize(
    ("name", "told", "picture"),
    [
        ("llama", (16, 1), None),
        ("qwen2_vl", (16, 40), 40),
        ("qwen3_vl", (16, 40), 40),
        ("qwen2_5_vl", (16, 40), (40 + 2 * 16) / 3),  # two of three blocks have windows of 16
        ("qwen2_5_vl", (16, 8), 8),
        ("qwen2_5_vl", None, (256 + 2 * 16) / 3),
    ],
)
def test_attention_is_told_how_long_segments_are(name, told, picture, monkeypatch):
    (config, params), found = families.load(name), {}

    def note(op, q, *_, segment_length, **__):
        found[op] = segment_length
        return q

    for op in ("flash_attention", "flash_attn_unpadded"):
        monkeypatch.setattr(ops, op, functools.partial(note, op))
    loss = functools.partial(models.loss, config, segment_lengths=told)
    jax.eval_shape(loss, params, models.abstract_batch(config, 2, 128, 256))
    assert found["flash_attention"] == (told and told[0])
    assert found.get("flash_attn_unpadded") == picture


@pytest.mark.parametrize("name", families.NAMES)
def test_saving_keeps_the_tensors_and_the_config(name, tmp_path):
    config, params = families.load(name)
    models.save(tmp_path, config, params, dtype="bfloat16")
    saved, source = (load_file(f / "model.safetensors") for f in (tmp_path, families.FOLDER / name))
    if name == "qwen3_vl_moe":  # transformers 5 saves experts turned, which older ones cannot read
        source = {key: families.as_published(name, key, x)[key] for key, x in source.items()}
    jax.tree.map(np.testing.assert_array_equal, saved, source)
    assert models.load_config(tmp_path) == config
    stored = json.loads((tmp_path / "config.json").read_text())
    text = stored.get("text_config", stored)
    assert (text["eos_token_id"], text["pad_token_id"], config.eos_token_id) == ([3, 2], 0, 3)


def test_given_files_are_saved_in_place_of_the_copied_ones(tiny, tmp_path, model_folder):
    files = {"preprocessor_config.json": {"max_pixels": 784}}
    models.save(tmp_path / "out", *tiny, source=model_folder, files=files)
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text())["max_pixels"] == 784
    assert (tmp_path / "out/tokenizer.json").exists()
    for name in ("config.json", "inner/notes.json", "model.safetensors"):
        with pytest.raises(AutoparError, match=f"files holds '{name}'"):
            models.save(tmp_path / "out", *tiny, files={name: {}})


def test_a_config_that_its_family_cannot_store_is_not_saved(tmp_path):
    config, params = families.load("qwen3")
    with pytest.raises(AutoparError, match=r"llama model cannot have this qk_norm"):
        models.save(tmp_path, replace(config, model_type="llama"), params)
    with pytest.raises(AutoparError, match=r"qwen3_vl model's config\.vision"):
        models.save(tmp_path, replace(config, model_type="qwen3_vl"), params)


def test_a_text_only_batch_has_no_vision_arrays():
    config, apart = families.load("llama")[0], families.examples("llama")
    batch = models.collate(config, apart)
    assert batch.keys() == {"input_ids", "attention_mask", "position_ids", "targets"}
    assert models.batch_sizes(config, batch) == models.batch_sizes(config, apart) == (64, 0, 0)
    assert models.abstract_batch(config, 3, 64) == models.abstract_batch(config, 3, 64, 0, 0)

    picture = Patches(np.zeros((4, 24)), (1, 2, 2))
    with pytest.raises(AutoparError, match="llama model reads only text"):
        models.collate(config, [replace(apart[0], images=(picture,))])
    with pytest.raises(AutoparError, match="llama model reads only text"):
        models.make_batch(config, **families.inputs("qwen2_vl"))


def test_the_windows_of_any_pictures_fit_the_sizes_that_they_need():
    config, rng = families.load("qwen2_5_vl")[0], np.random.default_rng(0)
    for _ in range(100):
        side, grids = int(rng.integers(1, 5)), rng.integers(1, (3, 4, 12), (3, 3))
        videos = [Patches(np.zeros((4 * t * h * w, 24)), (t, 2 * h, 2 * w)) for t, h, w in grids]
        ids = np.full(grids.prod(1).sum(), families.VIDEO)
        batch = models.collate(
            replace(config, vision=replace(config.vision, window_size=4 * side)),
            [models.Example(ids, ids, videos=tuple(videos))],
            sizes=models.Sizes(len(ids), 4 * len(ids), grids[:, 0].sum()),
        )
        windows = np.diff(batch["cu_windows"][0])
        assert np.count_nonzero(windows) == (-(-grids // (1, side, side))).prod(1).sum()
        assert windows.sum() == 4 * len(ids) and 0 <= windows.min() <= windows.max() <= 4 * side**2


@pytest.mark.parametrize(
    ("seconds", "message"),
    [([1], "each of the 2 videos"), (["1", "2"], "must hold a number"), ([1, np.nan], "nan sec")],
)
def test_bad_times_are_named(seconds, message):
    given = families.inputs("qwen2_5_vl") | {"second_per_grid_ts": seconds}
    with pytest.raises(AutoparError, match=message):
        models.make_batch(families.load("qwen2_5_vl")[0], **given)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_vl_moe"])
def test_each_device_reads_its_own_experts(name):
    config, whole = families.load(name)
    mesh, specs = make_mesh(experts=4, model=2), models.param_specs(config)
    mlp = specs["text"]["layers"]["mlp"]
    mlp |= {key: P(None, "experts", *spec[2:]) for key, spec in mlp.items() if key != "router"}
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    _, split = models.load(families.FOLDER / name, shardings=shardings)
    jax.tree.map(np.testing.assert_array_equal, split, whole)
