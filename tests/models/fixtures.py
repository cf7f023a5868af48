"""The tiny reference model with a tokenizer, and a small caption data set, made on demand."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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
    """A token's id is its byte. UTF-8 has no bytes from 248 up, so those ids are free."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)  # for unprintable bytes
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(248)]
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def make_model_folder(folder):
    """Writes the tiny checkpoint with its preprocessor config and a tokenizer.json."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "model.safetensors", "preprocessor_config.json"):
        shutil.copyfile(TINY / name, folder / name)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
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
