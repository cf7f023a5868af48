"""How an op's results lie against its operands, in terms that passes can use for any op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autopar.exchange.routing import Copy
from autopar.layouts.layout import Reduction

Margins = tuple[tuple[int, int], ...]  # before and after, for each of some dimensions


class Boxes(NamedTuple):
    """An op as copies from its operands to its results.

    If it `fills`, a last, 0-D operand fills what no copy writes. Else zeros do.
    """

    copies: tuple[Copy, ...]
    fills: bool = False
    mirrored: tuple[int, ...] = ()  # dimensions in which the operands are read backwards


class Window(NamedTuple):
    """How a window slides over an op's first operand. Each list has one entry for each way."""

    operand_dims: Sequence[int]
    result_dims: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]  # of the operand
    padding: Margins
    pads_for: Reduction  # the padding holds this reduction's neutral value
    params: Callable[[Margins], dict[str, Any]]  # the op's parameters for another padding


class Sliding(NamedTuple):
    """Where an op with a sliding window can read through a pad, and write through its transpose."""

    images: Sequence[int]  # the operands that it slides over
    image_dims: Sequence[int]
    result_dims: Sequence[int] = ()
    padded_dims: Sequence[int] = ()  # of the images: those that it also pads itself
