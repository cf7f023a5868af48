"""Qwen2-VL's record."""

from autopar.models.common.config import VisionConfig
from autopar.models.common.family import ModelFamily, Tower, register
from autopar.models.qwen2_vl import vision

_TOWER = Tower(
    VisionConfig,
    activation="quick_gelu",
    width_keys=("embed_dim", "hidden_size"),
    prefix="visual.",
    weights=vision.WEIGHTS,
    encode=vision.encode_patches,
    boxes="tokens",
)
register(ModelFamily("qwen2_vl", "Qwen2VLForConditionalGeneration", {}, tower=_TOWER))
