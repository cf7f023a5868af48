"""Qwen2-VL in plain JAX, written for one device. See docs/models.md."""

from autopar.models.common.batch import Sizes, abstract_batch, batch_sizes, collate, make_batch
from autopar.models.common.checkpoints.loading import fingerprint, load, load_config
from autopar.models.common.checkpoints.saving import save
from autopar.models.common.config import Config, TextConfig, VisionConfig
from autopar.models.common.data.conversations import Conversations
from autopar.models.common.data.images import ImageSettings, prepare_image, prepare_video
from autopar.models.common.data.processor import Processor
from autopar.models.common.decoding import decode_step, prefill, sample
from autopar.models.common.examples import Example, Patches
from autopar.models.common.model import forward, loss
from autopar.models.common.weights import init, param_specs, to_hf
from autopar.models.qwen2_vl import family  # noqa: F401 (registers it)
from autopar.models.qwen2_vl.pictures import sample_pictures
from autopar.models.qwen2_vl.presets import preset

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
