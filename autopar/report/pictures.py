"""The two pictures of a report: memory over a step, and one array over the devices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from autopar.ir.program import Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.report.digest import PlanView
from autopar.report.markup import Markup, Palette, tag
from autopar.schedule.ir import Run
from autopar.sizes import format_bytes

_WIDTH, _HEIGHT, _TOP, _BOTTOM = 520, 190, 18, 18
_MOST_BLOCKS = 4  # along one side; beyond that, those in the middle are left out


def memory_timeline(view: PlanView) -> Markup:
    usage, limit = view.usage, view.figures["memory_limit"]
    held = np.array([size for _, size in usage.timeline] or [usage.peak], float)
    # The greatest of each stretch, so that the peak survives.
    steps = np.array([part.max() for part in np.array_split(held, min(len(held), _WIDTH // 2))])
    arguments = usage.by_kind().get("arguments", 0)
    # A limit far above the peak would flatten the curve, so then it is only named.
    shows_limit = limit is not None and limit <= 8 * usage.peak
    top = max(usage.peak, limit if shows_limit else 0, 1)

    def y(size: float) -> int:
        return round(_HEIGHT - _BOTTOM - size / top * (_HEIGHT - _TOP - _BOTTOM))

    def level(kind: str, size: float, at_left: bool) -> list[Markup]:
        label = f"{kind} {format_bytes(size)}"
        place = {"x": 2} if at_left else {"x": _WIDTH - 2, "text_anchor": "end"}
        line = tag(f"line.{kind}", x1=0, x2=_WIDTH, y1=y(size), y2=y(size))
        return [line, tag("text", label, y=y(size) - 5, **place)]

    edges = np.linspace(0, _WIDTH, len(steps) + 1)[1:]
    outline = "".join(f"V{y(size)}H{x:.1f}" for size, x in zip(steps, edges, strict=True))
    times = (i for i, (run, _) in enumerate(usage.timeline) if _is_backward(run))
    turn = next(times, 0) * _WIDTH // len(held)
    caption = "Bytes held after each kernel, in order. A loop is one step, at its own peak."
    return tag(
        "figure",
        tag(
            "svg",
            tag("path.held", d=f"M0 {y(0)}{outline}V{y(0)}Z"),
            tag("path.held", d=f"M0 {y(0)}V{y(arguments)}H{_WIDTH}V{y(0)}Z"),
            level("peak", usage.peak, at_left=True),
            level("limit", limit, at_left=False) if shows_limit else "",
            tag("text", f"arguments {format_bytes(arguments)}", x=2, y=y(0) - 4),
            tag("text", "| the backward pass starts", x=turn, y=_HEIGHT - 4) if turn else "",
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            role="img",
            aria_label=f"Memory over one step, with a peak of {format_bytes(usage.peak)}",
        ),
        tag(
            "figcaption",
            caption,
            f" The limit, {format_bytes(limit)}, is far above."
            if limit and not shows_limit
            else "",
        ),
    )


def _is_backward(instruction: object) -> bool:
    return isinstance(instruction, Run) and instruction.op.origin.backward


def holders(view: PlanView, axes: Axes, block: int) -> list[int]:
    """The devices that hold one block, where blocks are numbered over `axes`, major first."""
    mesh, shape = view.mesh, view.schedule.mesh
    ids = mesh.device_ids if isinstance(mesh, Mesh) else np.arange(shape.devices)
    place = dict(zip(axes, np.unravel_index(block, [shape[axis] for axis in axes]), strict=True))
    chosen = ids.reshape(tuple(shape.values()))[tuple(place.get(a, slice(None)) for a in shape)]
    return [int(device) for device in np.ravel(chosen)]


def device_map(view: PlanView, palette: Palette, value: Value, layout: Layout) -> list[Markup]:
    """The last split dimension runs across, and any others run down."""
    mesh, local = view.schedule.mesh, layout.local_shape(value.shape, view.schedule.mesh)
    split = [dim for dim, axes in enumerate(layout.dims) if axes]
    down, across = split[:-1], split[-1:]

    def counts(dims: Sequence[int]) -> list[int]:
        return [mesh.ways(layout.dims[dim]) for dim in dims]

    def label(dims: Sequence[int], block: int | None) -> Markup:
        if block is None or not dims:
            return tag("th")
        spans = zip(dims, np.unravel_index(block, counts(dims)), strict=True)
        text = ", ".join(f"{i * local[dim]}:{(i + 1) * local[dim]}" for dim, i in spans)
        return tag("th", palette.chip(layout.dims[dims[-1]][0], text))

    def cell(row: int | None, column: int | None) -> Markup:
        if row is None or column is None:
            return tag("td.gap", "…")
        ids = holders(view, layout.split_axes, row * math.prod(counts(across)) + column)
        shown = [*ids[:2], "…", ids[-1]] if len(ids) > 4 else ids
        return tag("td", ", ".join(map(str, shown)))

    rows, columns = (_some(math.prod(counts(dims))) for dims in (down, across))
    grid = tag(
        "table.blocks",
        tag("tr", tag("th"), (label(across, column) for column in columns)),
        (tag("tr", label(down, row), (cell(row, column) for column in columns)) for row in rows),
    )
    sides = [
        f"{side}: dimension {' and '.join(map(str, dims))}. "
        for side, dims in (("Down", down), ("Across", across))
        if dims
    ]
    block = Value(local, value.dtype)
    caption = f"Each block is {block}, {format_bytes(block.nbytes)}, on the devices it lists."
    return [palette.code(f"{value} {layout}"), grid, tag("figcaption", sides, caption)]


def _some(count: int) -> list[int | None]:
    if count <= _MOST_BLOCKS + 1:
        return list(range(count))
    return [*range(_MOST_BLOCKS - 1), None, count - 1]
