"""The tiny reference model with a tokenizer, and a small caption data set, made on demand."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np

from autopar.models import qwen2_vl as qwen

TINY = Path(__file__).parents[1] / "data" / "qwen2_vl_tiny"
PROCESSOR_KEYS = ("input_ids", "attention_mask", "labels", "pixel_values", "image_grid_thw")
SPECIAL_TOKENS = [  # ids 248 to 255
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
QUESTION = "What is it?"
CAPTIONS = {"astronaut": "A pilot.", "cat": "A cat.", "coffee": "Coffee.", "rocket": "Lift-off."}

# For programs that run once on tiny arrays, optimised machine code costs more than it saves.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def reference():
    """Everything in reference.npz."""
    with np.load(TINY / "reference.npz") as stored:
        return dict(stored)


def reference_inputs():
    """The reference batch as keyword arguments of `make_batch`."""
    stored = reference()
    return {key: stored[key] for key in PROCESSOR_KEYS}


def byte_tokenizer():
    """As tokenizer.json. A token's id is its byte; UTF-8 has none from 248 up."""
    stand_ins = map(chr, range(256, 512))  # for unprintable bytes
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    letters = [chr(byte) if byte in printable else next(stand_ins) for byte in range(248)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, "content": token, "special": True, **flags}
            for id_, token in enumerate(SPECIAL_TOKENS, 248)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(letters)}, "merges": []},
    }


def spelled(ids):
    """The text of ids under `byte_tokenizer`, special tokens included."""
    return b"".join(
        bytes([i]) if i < 248 else SPECIAL_TOKENS[i - 248].encode() for i in ids
    ).decode()


def make_model_folder(folder):
    """Writes the tiny checkpoint with its preprocessor config and a tokenizer.json."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "model.safetensors", "preprocessor_config.json"):
        shutil.copyfile(TINY / name, folder / name)
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return folder


def make_caption_data(folder):
    """Writes pictures/NAME.png for each of CAPTIONS, and returns their JSON Lines file."""
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    lines = []
    for name, caption in CAPTIONS.items():
        shutil.copyfile(qwen.sample_pictures()[name], folder / "pictures" / f"{name}.png")
        turns = [
            {"role": "user", "content": f"<image>{QUESTION}"},
            {"role": "assistant", "content": caption},
        ]
        lines.append(json.dumps({"messages": turns, "images": [f"pictures/{name}.png"]}) + "\n")
    path = folder / "captions.jsonl"
    path.write_text("".join(lines))
    return path


def vision_ids(tokens, kind="image"):
    return [251, *[254 if kind == "image" else 255] * tokens, 252]


def mixed_inputs():
    """Left padding, a hole, and a video before a picture, whose time outruns its sides."""
    rng = np.random.default_rng(0)
    first = [5, *vision_ids(6, "video"), 6, *vision_ids(2), 7, 8, 9]
    second = [248] * 5 + [1, 2, 3, 248, 248, *vision_ids(1), 4, 5, 6, 248]
    ids = np.array([first, second])
    return {
        "input_ids": ids,
        "attention_mask": (ids != 248).astype(int),
        "pixel_values": rng.normal(size=(12, 1176)).astype(np.float32),
        "image_grid_thw": np.array([[1, 4, 2], [1, 2, 2]]),
        "pixel_values_videos": rng.normal(size=(24, 1176)).astype(np.float32),
        "video_grid_thw": np.array([[3, 2, 4]]),
    }
