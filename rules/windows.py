"""Convolutions and pooling. Along a split dimension, neighbours exchange halos."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from autopar.exchange.device import neutral
from autopar.exchange.routing import Span
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op
from autopar.layouts.layout import Reduction
from autopar.rules.halos import OWN, PADS, RESULT, Halos, pads_of
from autopar.spmd.examples import Example, example
from autopar.spmd.geometry import Sliding, Window
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, SUM, Label, Signature, Split, signature
from autopar.spmd.site import Site


class Slide(NamedTuple):
    """How a window moves along one dimension, as one device sees it."""

    outputs: int
    window: int
    stride: int
    window_dilation: int
    base_dilation: int
    low: int
    splits_window: bool = False  # devices share out the window, not the outputs
    # If each block of the image adds into the rows that it reaches: the result's dimension, and
    # the block's size. The windows are then one row apart.
    spreads: tuple[int, int] | None = None

    @property
    def extent(self) -> int:
        return (self.window - 1) * self.window_dilation + 1

    @property
    def advance(self) -> int:
        """From one device's reach to the next's, in dilated positions."""
        return (
            self.window * self.window_dilation if self.splits_window else self.outputs * self.stride
        )

    def halo(self) -> tuple[Span, tuple[int, int]]:
        """The elements that a device reads, and the padding that is left to apply to them."""
        if self.spreads:
            return Span((), self.spreads[1], self.spreads[1]), (self.extent - 1, self.extent - 1)
        reach = (self.outputs - 1) * self.stride + self.extent
        first = -(self.low // self.base_dilation)
        low = first * self.base_dilation + self.low
        count = max((reach - 1 - low) // self.base_dilation + 1, 1)
        high = reach - low - (count - 1) * self.base_dilation - 1
        return Span((), count, self.advance // self.base_dilation, first), (low, high)

    def overhang(self, rows: int) -> Span:
        """The outputs to which a block of so many rows adds."""
        step = self.base_dilation
        return Span((), (rows - 1) * step + self.extent, rows * step, self.low - self.extent + 1)


Slides = Callable[[Site], Mapping[int, Slide]]  # for the split dimensions of the image


def _halos(site: Site, slides: Mapping[int, Slide], array: int) -> Halos:
    return Halos(site, array, {dim: slide.halo()[0] for dim, slide in slides.items()})


def _overhangs(site: Site, slides: Mapping[int, Slide], array: int = RESULT) -> Halos:
    spans = {s.spreads[0]: s.overhang(s.spreads[1]) for s in slides.values() if s.spreads}
    return Halos(site, array, spans)


def _exchanging(
    slides: Slides, images: Sequence[int] = (0,), written: Callable[..., Halos] = _overhangs
) -> dict[str, Any]:
    def exchange(site: Site) -> list[Transfer]:
        if not (split := slides(site)):
            return []
        halos = [*(_halos(site, split, image) for image in images), written(site, split, RESULT)]
        return [sent for each in halos for sent in each.transfers()]

    def allows(site: Site) -> bool:
        return all(s.spreads or s.advance % s.base_dilation == 0 for s in slides(site).values())

    return {"exchange": exchange, "allows": allows}


def _spreads(site: Site, dim: int, result_dim: int) -> tuple[int, int] | None:
    is_cut = any(pad.dim == result_dim for pad in pads_of(site.op.params, RESULT))
    is_split = site.placement.results[0].dims[result_dim]
    return (result_dim, site.operand_shape()[dim]) if is_cut and is_split else None


def _sliding(window: Window, op: Op) -> Sliding:
    """A result's rows can be summed from several devices' blocks if the op is linear."""
    read = {pad.dim for pad in pads_of(op.params, 0)}
    ways = list(zip(*window[:3], window.padding, strict=True))
    summed = [new for old, new, stride, _ in ways if stride == 1 and old not in read]
    padded = [old for old, _, _, widths in ways if max(widths) > 0]
    return Sliding((0,), window.operand_dims, summed if window.pads_for == "sum" else (), padded)


def _with_sides(op: Op, operands: Sequence[Sequence[Label]]) -> list[Sequence[Label]]:
    """The dimensions of the op's own operands, and then of those that its pads' margins copy."""
    sides = {
        run.source: [None if dim == pad.dim else x for dim, x in enumerate(operands[pad.array])]
        for pad in op.params.get(PADS, ())
        for run in pad.runs
    }
    extra = range(len(operands), len(op.operands))
    return [*operands, *(sides[at][: op.operands[at].ndim] for at in extra)]


def _first_with_sides(op: Op) -> list[int]:
    """The operands that together make the first."""
    sources = {run.source for pad in pads_of(op.params, 0) for run in pad.runs}
    return [0, *sorted(sources - {OWN})]


def _conv(op: Op) -> Signature:
    (x, w, *_), (y,) = op.operands, op.results
    x_dims, w_dims, y_dims = op.params["dimension_numbers"]
    groups, batch_groups = op.params["feature_group_count"], op.params["batch_group_count"]
    lhs: dict[int, Label] = {
        x_dims[0]: ["g", "b"] if batch_groups > 1 else "b",
        x_dims[1]: ["g", "c"] if groups > 1 else "c",
    }
    rhs: dict[int, Label] = {w_dims[0]: ["g", "o"], w_dims[1]: "c"}
    out: dict[int, Label] = {y_dims[0]: "b", y_dims[1]: ["g", "o"]}
    splits: dict[Hashable, Split] = {"c": SUM}
    for i, (a, b, c) in enumerate(zip(x_dims[2:], w_dims[2:], y_dims[2:], strict=True)):
        lhs[a] = f"s{i}"
        if w.shape[b] > y.shape[c]:  # a kernel's gradient: the window is the image
            rhs[b], splits[f"s{i}"] = f"s{i}", Split("sum", exchange=True)
        else:
            out[c], splits[f"s{i}"] = f"s{i}", EXCHANGE
    count = groups * batch_groups
    window = w.size / max(w.shape[w_dims[0]], 1) / math.prod(op.params["lhs_dilation"])
    return signature(
        op,
        _with_sides(op, [[*map(lhs.get, range(x.ndim))], [*map(rhs.get, range(w.ndim))]]),
        [map(out.get, range(y.ndim))],
        splits,
        sizes={"g": count, "o": w.shape[w_dims[0]] // count},
        linear=[_first_with_sides(op), [1]],
        flops=2.0 * y.size * window,
    )


def _window(
    op: Op, operand_dims: Sequence[int], result_dims: Sequence[int], dilation: str, how: Reduction
) -> Window:
    strides, dilations, padding = (op.params[n] for n in ("window_strides", dilation, "padding"))
    return Window(
        operand_dims, result_dims, strides, dilations, padding, how, lambda new: {"padding": new}
    )


def _conv_window(op: Op) -> Window:
    x_dims, _, y_dims = op.params["dimension_numbers"]
    return _window(op, x_dims[2:], y_dims[2:], "lhs_dilation", "sum")


def _conv_slides(site: Site) -> dict[int, Slide]:
    params = site.op.params
    x_dims, w_dims, y_dims = params["dimension_numbers"]
    uncut = {pad.dim: pad.size for pad in pads_of(params, RESULT)}
    return {
        x_dims[2 + i]: Slide(
            uncut.get(y_dims[2 + i], site.result_shape()[y_dims[2 + i]]),
            site.operand_shape(1)[w_dims[2 + i]],
            stride,
            params["rhs_dilation"][i],
            params["lhs_dilation"][i],
            params["padding"][i][0],
            splits_window=bool(site.placement.operands[1].dims[w_dims[2 + i]]),
            spreads=_spreads(site, x_dims[2 + i], y_dims[2 + i]),
        )
        for i, stride in enumerate(params["window_strides"])
        if site.axes(f"s{i}")
    }


def _conv_local(site: Site, *operands: Array) -> Array:
    params, slides = site.op.params, _conv_slides(site)
    spatial = zip(params["dimension_numbers"][0][2:], params["padding"], strict=True)
    counts = {
        name: max(params[name] // site.ways("g"), 1)
        for name in ("feature_group_count", "batch_group_count")
    }
    padding = tuple(slides[dim].halo()[1] if dim in slides else pad for dim, pad in spatial)
    x = _halos(site, slides, 0).fetch(operands[0], 0, operands)
    return _overhangs(site, slides).send_back(*site.bind(x, operands[1], padding=padding, **counts))


def _is_aligned(op: Op, dim: int) -> bool:
    """Whether equal blocks of the outputs read only the matching blocks of the input."""
    params, ones = op.params, (1,) * (dim + 1)
    if any(pad.dim == dim for pad in params.get(PADS, ())):
        return False
    sizes = [value.shape[dim] for value in (*op.operands, *op.results) if value.ndim]
    stride = params["window_strides"][dim]
    reach = (params["window_dimensions"][dim] - 1) * params.get("window_dilation", ones)[dim] + 1
    plain = params.get("base_dilation", ones)[dim] == 1 and not any(params["padding"][dim])
    return bool(plain and reach <= stride and max(sizes) == min(sizes) * stride)


def _pool(op: Op, *, halos: bool, linear: bool = False) -> Signature:
    sides = {run.source for pad in op.params.get(PADS, ()) for run in pad.runs} - {OWN}
    own = op.operands[: len(op.operands) - len(sides)]
    rank = op.results[0].ndim
    unaligned = [dim for dim in range(rank) if not _is_aligned(op, dim)]
    dims = [None if dim in unaligned and not halos else dim for dim in range(rank)]
    return signature(
        op,
        _with_sides(op, [dims[: value.ndim] for value in own]),
        [dims] * len(op.results),
        dict.fromkeys(unaligned, EXCHANGE),
        linear=[_first_with_sides(op)] if linear else [],
    )


def _pool_slides(site: Site) -> dict[int, Slide]:
    op, params = site.op, site.op.params
    is_gradient = op.name == "select_and_scatter_add"
    windows = site.operand_shape(0) if is_gradient else site.result_shape()
    ones = (1,) * len(windows)
    return {
        dim: Slide(
            count,
            params["window_dimensions"][dim],
            params["window_strides"][dim],
            params.get("window_dilation", ones)[dim],
            params.get("base_dilation", ones)[dim],
            params["padding"][dim][0],
            spreads=None if is_gradient else _spreads(site, dim, dim),
        )
        for dim, count in enumerate(windows)
        if site.axes(dim) and not _is_aligned(op, dim)
    }


def _padding_left(site: Site, slides: Mapping[int, Slide]) -> tuple[tuple[int, int], ...]:
    padding = enumerate(site.op.params["padding"])
    return tuple(slides[dim].halo()[1] if dim in slides else pad for dim, pad in padding)


def _overlapping(shapes: str) -> Example:
    """Windows of two rows that overlap, in the last of two dimensions."""
    return example(
        shapes, window_dimensions=(1, 2), window_strides=(1, 1), padding=((0, 0), (0, 1))
    )


def _pooling(how: Reduction) -> Rule:
    def local(site: Site, *operands: Array) -> Array:
        slides = _pool_slides(site)
        x = _halos(site, slides, 0).fetch(operands[0], neutral(how, operands[0].dtype), operands)
        return _overhangs(site, slides).send_back(*pooled(site, slides, x))

    def pooled(site: Site, slides: Mapping[int, Slide], x: Array) -> list[Array]:
        # XLA aborts on a window of one element with negative padding, so crop beforehand.
        crops, padding = [], []
        for pad, step in zip(
            _padding_left(site, slides), site.op.params["base_dilation"], strict=True
        ):
            low, high = (min(width, 0) if step == 1 else 0 for width in pad)
            crops.append((low, high, 0))
            padding.append((pad[0] - low, pad[1] - high))
        if any(map(any, crops)) and all(
            n + a + b > 0 for n, (a, b, _) in zip(x.shape, crops, strict=True)
        ):
            return site.bind(lax.pad(x, jnp.zeros((), x.dtype), crops), padding=tuple(padding))
        return site.bind(x, padding=_padding_left(site, slides))

    def window(op: Op) -> Window:
        dims = range(op.results[0].ndim)
        return _window(op, dims, dims, "base_dilation", how)

    return builtin(
        _overlapping("4 8 -> 4 8"),
        lambda op: _pool(op, halos=True, linear=how == "sum"),
        local=local,
        window=window,
        sliding=lambda op: _sliding(window(op), op),
        pieces=Padding(),
        **_exchanging(_pool_slides),
    )


def _pooled_with_halos(site: Site, slides: Mapping[int, Slide], operands: Sequence[Array]) -> Array:
    """The operand of a max or min pooling, for its derivatives."""
    how: Reduction = "max" if site.op.params["select_prim"] is lax.ge_p else "min"
    return _halos(site, slides, 1).fetch(operands[1], neutral(how, operands[1].dtype), operands)


def _pool_tangent_local(site: Site, *operands: Array) -> list[Array]:
    slides = _pool_slides(site)
    tangent = _halos(site, slides, 0).fetch(operands[0], 0, operands)
    x = _pooled_with_halos(site, slides, operands)
    return site.bind(tangent, x, padding=_padding_left(site, slides))


def _pool_gradient_local(site: Site, *operands: Array) -> Array:
    """What lands in a halo goes back to its owner."""
    slides = _pool_slides(site)
    x = _pooled_with_halos(site, slides, operands)
    (wide,) = site.bind(operands[0], x, padding=_padding_left(site, slides))
    return _halos(site, slides, RESULT).send_back(wide)


def _pool_derivative(local: Callable[..., Any], *, is_gradient: bool) -> Rule:
    images = (1,) if is_gradient else (0, 1)

    def sliding(op: Op) -> Sliding:
        dims = range(op.results[0].ndim)
        padded = [dim for dim in dims if max(op.params["padding"][dim]) > 0]
        return Sliding(images, dims, dims if is_gradient else (), padded)

    return builtin(
        _overlapping("4 8, 4 8 -> 4 8"),
        lambda op: _pool(op, halos=True, linear=True),
        local=local,
        sliding=sliding,
        pieces=Padding(),
        **_exchanging(_pool_slides, images, _halos if is_gradient else _overhangs),
    )


def _without_halos(shapes: str) -> Rule:
    """A user's own reduction has no known neutral value with which to pad the outermost halos."""
    return builtin(_overlapping(shapes), lambda op: _pool(op, halos=False))


RULES = {
    "conv_general_dilated": builtin(
        example(
            "2 8 8, 12 4 3 -> 2 12 6",
            dimension_numbers=lax.ConvDimensionNumbers(*[(0, 1, 2)] * 3),
            lhs_dilation=(1,),
            feature_group_count=2,
            batch_group_count=1,
        ),
        _conv,
        local=_conv_local,
        window=_conv_window,
        sliding=lambda op: _sliding(_conv_window(op), op),
        pieces=Padding(allows=lambda op, factor: factor != "g"),
        **_exchanging(_conv_slides),
    ),
    "reduce_window_sum": _pooling("sum"),
    "reduce_window_max": _pooling("max"),
    "reduce_window_min": _pooling("min"),
    "select_and_gather_add": _pool_derivative(_pool_tangent_local, is_gradient=False),
    "select_and_scatter_add": _pool_derivative(_pool_gradient_local, is_gradient=True),
    "reduce_window": _without_halos("4 8, () -> 4 8"),
    "select_and_scatter": _without_halos("4 8, 4 8, () -> 4 8"),
}
