import errno
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models.fixtures import TINY

STORED = load_file(TINY / "model.safetensors")
NORM = "model.norm.weight"


def assert_same(found, wanted):
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def edit_config(folder, section=None, **changes):
    stored = json.loads((folder / "config.json").read_text())
    (stored[section] if section else stored).update(changes)
    (folder / "config.json").write_text(json.dumps(stored))


def test_saving_gives_back_the_tensors_that_were_loaded(tiny, tmp_path, model_folder):
    assert_same(qwen.to_hf(*tiny), STORED)
    qwen.save(tmp_path / "out", *tiny, source=model_folder)
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), STORED)
    assert qwen.load_config(tmp_path / "out") == tiny[0]
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(model_folder))


def test_an_untied_bfloat16_model_in_several_files_replaces_a_single_file(tiny, model_folder):
    config, params = replace(tiny[0], tie_word_embeddings=False), jax.device_get(tiny[1])
    params["text"]["head"] = -params["text"]["embed"]
    qwen.save(
        model_folder, config, params, dtype="bfloat16", source=model_folder, max_shard_bytes=200_000
    )
    assert len(list(model_folder.glob("*.safetensors"))) == 3
    assert (model_folder / "tokenizer.json").exists()
    found_config, found = qwen.load(model_folder, dtype=jnp.bfloat16)
    assert found_config == config
    assert_same(found, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params))


def test_the_newer_tensor_names_and_a_stored_tied_head(tiny, model_folder):
    renamed = {
        name.replace("model.", "model.language_model.").replace("visual.", "model.visual."): tensor
        for name, tensor in STORED.items()
    }
    renamed["lm_head.weight"] = STORED["model.embed_tokens.weight"].copy()
    save_file(renamed, model_folder / "model.safetensors")
    assert_same(qwen.load(model_folder)[1], tiny[1])


def test_the_published_flat_config_with_default_vision_keys_left_out(tmp_path):
    flat = {
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "sliding_window": 32768,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "vision_config": {"hidden_size": 1536, "in_chans": 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(flat), encoding="utf-8-sig")
    assert qwen.load_config(tmp_path) == qwen.preset("2b")


@pytest.mark.parametrize("recipe", ["megatron", "any even dimensions"])
def test_loading_into_shards_and_saving_from_them(tiny, tmp_path, recipe):
    mesh = jax.make_mesh((2, 2, 2), ("a", "b", "c"))

    def shardings(abstract):
        def split_even_dimensions(leaf):
            axes = iter(mesh.axis_names)
            return P(*(None if size % 2 else next(axes, None) for size in leaf.shape))

        specs = jax.tree.map(split_even_dimensions, abstract)
        if recipe == "megatron":
            specs = qwen.param_specs(tiny[0], tensor=("a", "b"), fsdp="c")
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    config, params = qwen.load(TINY, shardings=shardings)
    assert jax.tree.map(lambda leaf: leaf.sharding, params) == shardings(params)
    assert_same(params, tiny[1])
    if recipe != "megatron":  # which the test with two processes saves
        with jax.set_mesh(mesh):
            qwen.save(tmp_path, config, params)
        assert_same(load_file(tmp_path / "model.safetensors"), STORED)


def test_bad_shardings_are_named(tiny):
    mesh = jax.make_mesh((8,), ("model",))
    specs = qwen.param_specs(tiny[0])
    for shardings, message in [
        (specs, "Give a NamedSharding"),
        ({"text": NamedSharding(mesh, P())}, "structure of params"),
        (jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs), "attn/qkv, of shape"),
    ]:
        with pytest.raises(AutoparError, match=message):
            qwen.load(TINY, shardings=shardings)


@pytest.mark.slow
def test_two_processes_load_their_shards_and_save_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (tmp_path / "a file").touch()
    command = [sys.executable, "-m", "tests.models.two_process_save", address, str(tmp_path)]
    workers = [subprocess.Popen([*command, str(n)], cwd=Path(__file__).parents[2]) for n in (0, 1)]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), STORED)


def test_a_full_disk_leaves_the_old_checkpoint(tiny, model_folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path: path.read_bytes() for path in model_folder.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(AutoparError, match="No space left"):
        qwen.save(model_folder, *tiny, dtype="bfloat16")
    assert {path: path.read_bytes() for path in model_folder.iterdir()} == before


def test_a_save_cut_off_while_files_change_places_does_not_look_whole(
    tiny, model_folder, monkeypatch
):
    def move_one_file(path, target):
        os.replace(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", move_one_file)
        qwen.save(model_folder, *tiny)
    with pytest.raises(AutoparError, match=r"config\.json"):
        qwen.load(model_folder)
    qwen.save(model_folder, *tiny)
    assert_same(qwen.load(model_folder)[1], tiny[1])


def test_a_hub_id_fetches_the_config_before_the_weights(tiny, monkeypatch):
    asked = []

    def download(repo_id, allow_patterns):
        if repo_id != "someone/tiny":
            raise OSError("no such repository")
        asked.append(allow_patterns)
        return str(TINY)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_same(qwen.load("someone/tiny")[1], tiny[1])
    assert asked == [["config.json"], ["model.safetensors.index.json", "*.safetensors"]]
    with pytest.raises(AutoparError, match=r"no folder someone/else.*no such repository"):
        qwen.load("someone/else")
    with pytest.raises(AutoparError, match="not a hub id"):
        qwen.load("./missing")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({NORM: np.ones(63, np.float32)}, r"shape \(63,\).*\(64,\)"),
        ({NORM: np.ones(64, np.int8)}, "I8. Quantised"),
        ({"model.layers.2.mlp.up_proj.weight": STORED[NORM]}, "no place for model.layers.2"),
        ({"model.language_model.norm.weight": STORED[NORM]}, "twice"),
        ({"lm_head.weight": np.ones((256, 64), np.float32)}, "tie_word_embeddings to false"),
    ],
)
def test_bad_tensors_are_named(model_folder, tensors, message):
    kept = {name: tensor for name, tensor in (STORED | tensors).items() if tensor is not None}
    save_file(kept, model_folder / "model.safetensors")
    with pytest.raises(AutoparError, match=message):
        qwen.load(model_folder)


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        (None, {"model_type": "qwen3_omni"}, "'qwen3_omni'.*llama, qwen2"),
        (None, {"quantization_config": {"bits": 4}}, "quantised"),
        ("text_config", {"layer_types": ["sliding_attention"]}, "must list all 2 layers"),
        ("text_config", {"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ("text_config", {"hidden_size": "64"}, "hidden_size must be a whole number"),
        ("text_config", {"num_key_value_heads": 3}, "must divide"),
        ("text_config", {"rope_parameters": {"mrope_section": [2, 3, 4]}}, "mrope_section"),
        ("vision_config", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ],
)
def test_unsupported_configs_are_named(model_folder, section, changes, message):
    edit_config(model_folder, section, **changes)
    with pytest.raises(AutoparError, match=rf"config\.json: .*{message}"):
        qwen.load(model_folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_damaged_and_missing_files_are_named(model_folder, name):
    path = model_folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(AutoparError, match=name):
        qwen.load(model_folder)
    path.unlink()
    with pytest.raises(AutoparError, match=name):
        qwen.load(model_folder)


def test_the_extras_are_needed_only_for_checkpoints():
    script = f"""
import sys
sys.modules.update(safetensors=None, tokenizers=None, huggingface_hub=None)
from autopar.models import qwen2_vl as qwen
print(qwen.prepare_image(qwen.preset("tiny"), qwen.sample_pictures()["cat"]).grid)
qwen.load({str(TINY)!r})
"""
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=root
    )
    assert result.stdout.strip() == "(1, 8, 10)"
    assert "AutoparError: This needs the package safetensors" in result.stderr
