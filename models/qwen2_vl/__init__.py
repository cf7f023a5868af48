"""Qwen2-VL in plain JAX, written for one device. See docs/qwen2_vl.md."""

from autopar.models.qwen2_vl.batch import Sizes, abstract_batch, batch_sizes, collate, make_batch
from autopar.models.qwen2_vl.config import Config, TextConfig, VisionConfig, preset
from autopar.models.qwen2_vl.examples import Example, Patches
from autopar.models.qwen2_vl.loading import load, load_config
from autopar.models.qwen2_vl.model import forward, loss
from autopar.models.qwen2_vl.pictures import sample_pictures
from autopar.models.qwen2_vl.saving import save
from autopar.models.qwen2_vl.weights import init, param_specs, to_hf

__all__ = [
    "Config",
    "Example",
    "Patches",
    "Sizes",
    "TextConfig",
    "VisionConfig",
    "abstract_batch",
    "batch_sizes",
    "collate",
    "forward",
    "init",
    "load",
    "load_config",
    "loss",
    "make_batch",
    "param_specs",
    "preset",
    "sample_pictures",
    "save",
    "to_hf",
]
