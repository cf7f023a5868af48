"""JAX functions that autopar knows as single ops. They also work without it."""

from autopar.ops.accumulation import grad_merge
from autopar.ops.attention import flash_attention, flash_attn_unpadded
from autopar.ops.cumulative import cummax, cummin
from autopar.ops.expansion import expand
from autopar.ops.softmax import log_softmax
from autopar.ops.top import topk

__all__ = [
    "cummax",
    "cummin",
    "expand",
    "flash_attention",
    "flash_attn_unpadded",
    "grad_merge",
    "log_softmax",
    "topk",
]
