"""Reference models, written for one device. See docs/models.md."""

from autopar.models import qwen2_5_vl, qwen2_vl, qwen3_moe, qwen3_vl, text_only  # noqa: F401 (each registers its families)
from autopar.models.common.batch import (
    Sizes,
    abstract_batch,
    batch_sizes,
    collate,
    make_batch,
    pack,
)
from autopar.models.common.checkpoints.loading import fingerprint, load, load_config
from autopar.models.common.checkpoints.saving import save
from autopar.models.common.data.conversations import Conversations
from autopar.models.common.data.processor import Processor
from autopar.models.common.decoding import decode_step, prefill, sample
from autopar.models.common.examples import Example
from autopar.models.common.model import forward, loss
from autopar.models.common.weights import init, param_specs, to_hf

__all__ = [
    "Conversations",
    "Example",
    "Processor",
    "Sizes",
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
    "pack",
    "param_specs",
    "prefill",
    "sample",
    "save",
    "to_hf",
]
