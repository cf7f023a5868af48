"""An attention op on one device, as far as its shapes tell: what a kernel is chosen by."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

SAVED = 3  # a gradient op also takes out, lse and dout
OPEN = (None, None)

Window = tuple[int | None, int | None]  # keys seen before and after a query's position
_T = TypeVar("_T")


class Call(NamedTuple):
    op: str  # the forward op's name
    gradient: bool
    causal: bool
    plain: bool  # no segments and no padding
    segments: int | None  # the most that a row can have, if that is known
    kernel: str | None  # the one that the user asks for
    dtype: np.dtype[Any]
    batch: int
    tq: int
    tk: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    window: Window = OPEN
    softcap: float | None = None
    padded: bool = False  # a mask hides some keys from all queries, and the Mask says so
    mask: tuple[int, ...] | None = None  # the shape of any other: batch, heads, queries, keys
    bias: tuple[int, ...] | None = None
    dbias: bool = False  # the bias's gradient is a result too

    @property
    def features(self) -> set[str]:
        """What it needs of a kernel beyond causality, segments and padding."""
        has = {
            "window": self.window != OPEN,
            "soft cap": self.softcap,
            "mask array": self.mask,
            "bias": self.bias,
            "gradient of a bias": self.dbias,
            "narrower or wider v": self.v_dim != self.dim,
        }
        return {name for name, given in has.items() if given}


def parts(
    name: str, operands: Sequence[_T], params: Mapping[str, Any]
) -> tuple[Sequence[_T], dict[str, _T], Sequence[_T]]:
    """What follows q, k and v: the segments' operands, the mask and bias by name, and the saved."""
    names = params.get("arrays", ())
    end = len(operands) - SAVED * name.endswith("_grad")
    start = end - len(names)
    return operands[3:start], dict(zip(names, operands[start:end], strict=True)), operands[end:]


def call_of(name: str, operands: Sequence[Any], params: Mapping[str, Any]) -> Call:
    """The Call of the op of this name, from its operands' shapes and types."""
    op, gradient = name.removesuffix("_grad"), name.endswith("_grad")
    (*batch, tq, heads, dim), (tk, kv_heads, v_dim) = operands[0].shape, operands[2].shape[-3:]
    given, arrays, _ = parts(name, operands, params)
    shapes: dict[str, Any] = {
        key: (math.prod(batch) if math.prod(x.shape[:-3]) != 1 else 1, *x.shape[-3:])
        for key, x in arrays.items()
    }
    if padded := "mask" in shapes and shapes["mask"][1:3] == (1, 1):
        del shapes["mask"]
    whole = op == "flash_attention" and not given
    segments = 1 if whole else params.get("max_segments")
    if op == "flash_attn_unpadded":
        segments = given[0].shape[-1] - 1
    asked = params["causal"], whole and not padded, segments, params.get("kernel")
    sizes = np.dtype(operands[0].dtype), math.prod(batch), tq, tk, heads, kv_heads, dim, v_dim
    logits = params.get("window", OPEN), params.get("softcap")
    more: Any = padded, shapes.get("mask"), shapes.get("bias"), params.get("dbias", False)
    return Call(op, gradient, *asked, *sizes, *logits, *more)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
