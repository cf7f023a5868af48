"""Flash attention. Users get the two functions; the rest serves the engine's attention rule."""

from autopar.ops.attention.choice import KERNELS
from autopar.ops.attention.functions import flash_attention, flash_attn_unpadded
from autopar.ops.attention.mask import Mask, mask_of
from autopar.ops.attention.primitives import backward, forward

__all__ = [
    "KERNELS",
    "Mask",
    "backward",
    "flash_attention",
    "flash_attn_unpadded",
    "forward",
    "mask_of",
]
