"""Qwen2-VL in plain JAX, written for one device. See docs/qwen2_vl.md."""

from autopar.models.qwen2_vl.batch import Sizes, abstract_batch, batch_sizes, collate, make_batch
from autopar.models.qwen2_vl.config import Config, TextConfig, VisionConfig, preset
from autopar.models.qwen2_vl.conversations import Conversations
from autopar.models.qwen2_vl.decoding import decode_step, prefill, sample
from autopar.models.qwen2_vl.examples import Example, Patches
from autopar.models.qwen2_vl.images import ImageSettings, prepare_image, prepare_video
from autopar.models.qwen2_vl.loading import fingerprint, load, load_config
from autopar.models.qwen2_vl.model import forward, loss
from autopar.models.qwen2_vl.pictures import sample_pictures
from autopar.models.qwen2_vl.processor import Processor
from autopar.models.qwen2_vl.saving import save
from autopar.models.qwen2_vl.weights import init, param_specs, to_hf

__all__ = [
    "Config",
    "Conversations",
    "Example",
    "ImageSettings",
    "Patches",
    "Processor",
    "Sizes",
    "TextConfig",
    "VisionConfig",
    "abstract_batch",
    "batch_sizes",
    "collate",
    "decode_step",
    "fingerprint",
    "forward",
    "init",
    "load",
    "load_config",
    "loss",
    "make_batch",
    "param_specs",
    "prefill",
    "prepare_image",
    "prepare_video",
    "preset",
    "sample",
    "sample_pictures",
    "save",
    "to_hf",
]
