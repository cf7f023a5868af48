"""A tiny model of each family, and a batch that takes every path through it.

`python -m tests.models.families` has transformers write them to tests/data/families.
"""

import copy
import functools
import sys
from pathlib import Path

import jax
import numpy as np

from autopar import models
from autopar.models.common.examples import split_patches, split_rows, with_intervals

FOLDER = Path(__file__).parents[1] / "data" / "families"
PAD, START, END, IMAGE, VIDEO = 0, 60, 61, 62, 63

_TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "rope_theta": 50.0,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": [3, 2],
    "pad_token_id": PAD,
}
_IDS = {
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
_TOWER = {"num_heads": 2, "patch_size": 2}
_NEWER_TOWER = _TOWER | {"hidden_size": 16, "intermediate_size": 20, "out_hidden_size": 32}
_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "llama": _TEXT | {"attention_bias": True, "mlp_bias": True, "rope_scaling": _STRETCH | _LLAMA3},
    "qwen2": _TEXT
    | {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": _TEXT | {"head_dim": 12, "rope_scaling": _STRETCH | {"rope_type": "yarn"}},
    "qwen2_vl": _IDS
    | {
        "text_config": _TEXT | _MROPE,
        "vision_config": _TOWER | {"depth": 2, "embed_dim": 16, "hidden_size": 32},
    },
    "qwen2_5_vl": _IDS
    | {
        "text_config": _TEXT | _MROPE,
        "vision_config": _NEWER_TOWER
        | {"depth": 3, "window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 5},
    },
    "qwen3_vl": _IDS
    | {
        "tie_word_embeddings": True,
        "text_config": _TEXT
        | {
            "num_hidden_layers": 3,
            "head_dim": 16,
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 3, 1]},
        },
        "vision_config": _NEWER_TOWER
        | {"depth": 4, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]},
    },
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SETTINGS["qwen3_moe"] = _TEXT | _EXPERTS | {"head_dim": 12, "norm_topk_prob": True}
SETTINGS["qwen3_vl_moe"] = SETTINGS["qwen3_vl"] | {
    "tie_word_embeddings": False,
    "text_config": SETTINGS["qwen3_vl"]["text_config"] | _EXPERTS,
}
NAMES = list(SETTINGS)
WITH_TOWERS = [name for name in NAMES if "_vl" in name]


def inputs(name):
    """Three rows, padded on the right, on the left and not at all, as a processor gives them.

    Windows are 2 x 2 tokens, and divide no picture. The padding token also occurs as a real one.
    """
    rng = np.random.default_rng(0)

    def picture(tokens, kind=IMAGE):
        return [START, *[kind] * tokens, END]

    def video(steps, tokens):
        if name.startswith("qwen3_vl"):
            return [id_ for step in range(steps) for id_ in (40 + step, *picture(tokens, VIDEO))]
        return picture(steps * tokens, VIDEO)

    first = [1, *picture(15), 7, PAD, 8, 9, 3]
    second = [1, 10, *video(2, 3), 11, 12, 13]
    third = [1, *video(3, 6), 14, *picture(3), 15, *picture(1), 16, 17, 18, 2]
    width = len(third)
    ids = np.array(
        [first + [PAD] * (width - len(first)), [PAD] * (width - len(second)) + second, third]
    )
    place = np.arange(width)
    mask = np.stack([place < len(first), place >= width - len(second), place >= 0])
    pictures = {}
    if name in WITH_TOWERS:
        pictures = {
            "pixel_values": rng.uniform(-2, 2, (4 * 19, 24)).astype(np.float32),
            "image_grid_thw": np.array([[1, 6, 10], [1, 6, 2], [1, 2, 2]]),
            "pixel_values_videos": rng.uniform(-2, 2, (4 * 24, 24)).astype(np.float32),
            "video_grid_thw": np.array([[2, 2, 6], [3, 4, 6]]),
        }
    else:
        ids = np.where(ids >= START, rng.integers(4, START, ids.shape), ids)
    if name == "qwen2_5_vl":
        pictures["second_per_grid_ts"] = np.float32([0.5, 0.7])
    labels = np.where(mask & (ids < START) & (ids != 1), ids, -100)
    return {"input_ids": ids, "attention_mask": mask.astype(int), "labels": labels, **pictures}


def examples(name):
    """The rows of `inputs`, apart."""
    config, given = load(name)[0], inputs(name)
    images, videos = (
        split_patches(config, keys, *map(given.get, keys))
        for keys in (("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw"))
    )
    videos = with_intervals(videos, given.get("second_per_grid_ts", [1] * len(videos)))
    arrays = (given[key] for key in ("input_ids", "attention_mask", "labels"))
    return split_rows(config, *arrays, images, videos)[0]


def sizes(name):
    return models.Sizes(96, 176, 8) if name in WITH_TOWERS else models.Sizes(96, 0, 0)


@functools.cache
def load(name):
    config, params = models.load(FOLDER / name)
    return config, jax.device_get(params)


def everything(config, params, batch):
    # The lengths must change no value, so they are far too short.
    loss = functools.partial(models.loss, config, segment_lengths=(2, 4))
    return models.forward(config, params, batch), *jax.value_and_grad(loss)(params, batch)


def sketch(gradients):
    """Every gradient, with each row of a matrix summed in uneven shares to keep the file small."""
    rows = (gradients[name].reshape(len(gradients[name]), -1) for name in sorted(gradients))
    return np.concatenate([g @ np.cos(np.arange(g.shape[1], dtype=np.float32)) for g in rows])


def assert_matches_reference(name, logits, loss, grads):
    real = inputs(name)["attention_mask"] == 1
    with np.load(FOLDER / name / "reference.npz") as wanted:
        found = np.asarray(logits)[:3, : real.shape[1]][real]
        np.testing.assert_allclose(found, wanted["logits"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(loss, wanted["loss"], rtol=1e-6)
        found = sketch(models.to_hf(load(name)[0], jax.device_get(grads)))
        np.testing.assert_allclose(found, wanted["gradients"], atol=1e-5, rtol=0)


def torch_model(name, folder=None, **changes):
    """transformers' model from `folder`, or one with large random weights, norms and biases."""
    import torch
    import transformers

    auto = getattr(
        transformers, "AutoModelFor" + ("ImageTextToText" if "vl" in name else "CausalLM")
    )
    if folder is not None:
        model, faults = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not any(faults.values())
        return model
    torch.manual_seed(0)
    settings = copy.deepcopy(SETTINGS[name] | changes)
    model = auto.from_config(transformers.AutoConfig.for_model(name, **settings))
    for key, leaf in model.named_parameters():
        inputs = leaf.shape[-1] if ".experts." in key else leaf[0].numel()
        spread = 0.3 if leaf.ndim == 1 else inputs**-0.5
        leaf.data.normal_(leaf.ndim == 1 and key.endswith("weight"), spread)
    return model


def torch_inputs(name, given):
    import torch

    if name in WITH_TOWERS:
        given = given | {"mm_token_type_ids": np.maximum(given["input_ids"] - END, 0)}
    return {key: torch.tensor(array) for key, array in given.items()}


def torch_greedy(name, model):
    """Five tokens after each row of `inputs`, and the logits that chose them. Steps lead."""
    given = inputs(name)
    to_right = np.argsort(given["attention_mask"], axis=1, kind="stable")
    given |= {k: np.take_along_axis(given[k], to_right, 1) for k in ("input_ids", "attention_mask")}
    del given["labels"]
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**torch_inputs(name, given), max_new_tokens=5, **options)
    return {"greedy": output.sequences[:, -5:].numpy().T, "greedy_logits": np.stack(output.logits)}


def as_published(name, key, tensor):
    """transformers holds experts in another form than the published checkpoints do."""
    layer, is_experts, matrix = key.partition(".experts.")
    if not is_experts:
        return {key: tensor}
    if name == "qwen3_vl_moe":
        return {key: tensor if tensor.shape[1] == tensor.shape[2] else tensor.swapaxes(1, 2)}
    parts = matrix.split("_")[:-1]
    return {
        f"{layer}.experts.{number}.{part}_proj.weight": block
        for number, expert in enumerate(tensor)
        for part, block in zip(parts, np.split(expert, len(parts)), strict=True)
    }


def torch_results(name, model):
    """The real tokens' logits, the loss, and the gradients under the published names."""
    import torch

    given = inputs(name)
    output = model(**torch_inputs(name, given))
    output.loss.backward()
    gradients = {}
    for key, leaf in model.named_parameters():
        if not name.startswith("qwen3_vl"):
            key = key.replace("model.visual.", "visual.").replace("language_model.", "")
        gradient = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).numpy()
        gradients |= as_published(name, key, gradient)
    logits = output.logits.detach().numpy()[given["attention_mask"] == 1]
    return logits, output.loss.item(), gradients


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        torch_model(name).bfloat16().save_pretrained(FOLDER / name)
        (FOLDER / name / "generation_config.json").unlink()
        model = torch_model(name, FOLDER / name)
        logits, loss, gradients = torch_results(name, model)
        results = {"logits": logits, "loss": loss, "gradients": sketch(gradients)}
        np.savez(FOLDER / name / "reference.npz", **results, **torch_greedy(name, model))
