"""JAX functions that autopar knows as single ops. They also work without it."""

from autopar.ops.attention import flash_attention, flash_attn_unpadded
from autopar.ops.expansion import expand

__all__ = ["expand", "flash_attention", "flash_attn_unpadded"]
