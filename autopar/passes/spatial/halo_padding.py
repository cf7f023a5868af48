"""Fuses any other pad, or its gradient, into the halo exchange of a convolution or a pooling.

    conv(pad(x, 1, "reflect"), w)  ->  conv(x, w), whose halo has the reflected rows

No array of n + 2 rows then has to be split.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.exchange.routing import Copy
from autopar.ir.program import Op, Program, Value
from autopar.ir.transform import edit
from autopar.layouts.layout import Shape
from autopar.passes.spatial.row_links import Rows, is_sum
from autopar.passes.spatial.window_padding import splits_as_well
from autopar.rules.boxes import Splice
from autopar.rules.halos import OWN, PADS, RESULT, Pad, RowRun, is_fine_float
from autopar.spmd.geometry import Sliding
from autopar.spmd.rewriter import Rewriter

_MOST_RUNS = 16  # in one pad
_MOST_OPS = 64  # that make one pad's gradient
_MOST_STEPS = 8  # back from a margin to what it copies, and from a window to its pad
_MOST_SIDE = 1 / 4  # of the padded array: margins from other arrays, which every device must hold


class _PadRows(NamedTuple):
    """A pad along one dimension. Its row i copies row `rows[i]` of `sources[which[i]]`, or none if
    that row is negative. The first source is the array that is padded, or stands for it."""

    dim: int
    sources: list[Value]
    which: np.ndarray
    rows: np.ndarray

    def runs(self, positions: Sequence[int]) -> tuple[RowRun, ...]:
        """At most one more than `_MOST_RUNS`. `positions` has a RowRun's source for each source."""
        same = (np.diff(self.which) == 0) & (self.rows[1:] >= 0)
        steps = np.append(np.where(same, np.diff(self.rows), 2), 2)
        runs: list[RowRun] = []
        at = 0
        while len(runs) <= _MOST_RUNS and (self.rows[at:] >= 0).any():
            at += int(np.argmax(self.rows[at:] >= 0))
            step = int(steps[at]) if abs(steps[at]) <= 1 else 1
            count = int(np.argmax(steps[at:] != step)) + 1
            count -= int(step != 1 and steps[at + count - 1] == 1)  # that row starts a longer run
            source, start = positions[self.which[at]], int(self.rows[at])
            runs.append(RowRun(source, start, step if count > 1 else 1, at, count))
            at += count
        return tuple(runs)

    def is_simple(self) -> bool:
        is_longer = 1 < len(self.rows) / self.sources[0].shape[self.dim] <= 3
        return is_longer and 0 < len(self.runs(range(len(self.sources)))) <= _MOST_RUNS

    def pays(self, rewriter: Rewriter) -> bool:
        own, size = self.sources[0].shape[self.dim], len(self.rows)
        if side := sum(x.shape[self.dim] for x in self.sources[1:] if x.ndim):
            return side <= own * _MOST_SIDE and rewriter.divides_better(own, size)
        return splits_as_well(own, size, rewriter)


def fuse_pads_into_halos(block: Program, rewriter: Rewriter) -> None:
    if not any(_sliding(op, rewriter) for op in block.ops):
        return
    made: dict[Hashable, Value] = {}

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        if sliding := _sliding(op, rewriter):
            for image in sliding.images:
                _read_through(op, image, sliding, made, rewriter)
        return rewriter.add(op)

    edit(block, visit, rewriter)
    block.drop_dead_ops()
    _Gradients(block, rewriter).fold()


def _sliding(op: Op, rewriter: Rewriter) -> Sliding | None:
    describe = rewriter.meaning(op).sliding
    fits = describe and all(x.size for x in (*op.operands, *op.results))
    return describe(op) if describe and fits and rewriter.may_restate(op) else None


def _worthwhile(found: list[_PadRows], rewriter: Rewriter) -> list[_PadRows]:
    """Those nearest to the window, up to the last that pays and the others of its op."""
    paying = {pad.sources[0] for pad in found if pad.pays(rewriter)}
    while found and found[-1].sources[0] not in paying:
        found.pop()
    return found


def _read_through(
    op: Op, image: int, sliding: Sliding, made: dict[Hashable, Value], rewriter: Rewriter
) -> None:
    """What comes between the pad and the window, such as a cast, goes before the pad. `made` has
    the values that this gave for other windows."""
    padded, between = op.operands[image], list[Op]()
    for _ in range(_MOST_STEPS):
        maker = padded.producer
        if not maker or not (_is_unary(maker, rewriter) or _is_view(maker, rewriter)):
            break
        between[:0] = [maker] if _is_unary(maker, rewriter) else []
        (padded,) = maker.operands
    view = _View(padded, op.operands[image])

    def moved(x: Value) -> Value:
        if (key := (x, view.outer)) not in made:
            for each in between:
                (x,) = rewriter.add(each.copy([x], [Value(x.shape, each.results[0].dtype)]))
            made[key] = _reshaped(x, view.shape(x), op, rewriter) if x.ndim else x
        return made[key]

    found, x = list[_PadRows](), padded
    while more := _pads_making(x, rewriter):
        dims = {view.dim(pad.dim) for pad in more}
        sides = [side for pad in (*found, *more[:-1]) for side in pad.sources[1:]]
        # A later pad's margins would lack these rows, or overwrite the window's own padding.
        clash = any(side.ndim or dims & {*sliding.padded_dims} for side in sides)
        if clash or not dims <= {*sliding.image_dims} - {view.dim(pad.dim) for pad in found}:
            break
        found, x = found + more, more[0].sources[0]
    for pad in reversed(found := _worthwhile(found, rewriter)):
        positions = [OWN, *range(len(op.operands), len(op.operands) + len(pad.sources) - 1)]
        op.operands = op.operands + [moved(side) for side in pad.sources[1:]]
        new = Pad(image, view.dim(pad.dim), len(pad.rows), pad.runs(positions))
        op.params = op.params | {PADS: (*op.params.get(PADS, ()), new)}
    if found:
        op.operands[image] = moved(found[-1].sources[0])


class _View(NamedTuple):
    """A padded array, and the same as a window sees it, with other dimensions of size 1."""

    inner: Value
    outer: Value

    def dim(self, dim: int) -> int:
        """Negative for one that the window does not have."""
        return dict(zip(_long_dims(self.inner), _long_dims(self.outer), strict=True)).get(dim, -1)

    def shape(self, x: Value) -> Shape:
        """For an array like `inner`, but for its margins."""
        sizes = {self.dim(dim): size for dim, size in enumerate(x.shape)}
        return tuple(sizes.get(dim, 1) for dim in range(self.outer.ndim))


def _long_dims(x: Value) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if size != 1]


def _reshaped(x: Value, shape: Shape, reader: Op, rewriter: Rewriter) -> Value:
    return rewriter.call(lambda x: x.reshape(shape), [x], reader.origin)[0]


def _is_view(op: Op, rewriter: Rewriter) -> bool:
    """Whether an op only adds or drops dimensions of size 1."""
    traits = rewriter.meaning(op)
    keeps_order = traits.sums or (traits.repeats and traits.repeats(op) is not None)
    if not keeps_order or not rewriter.may_restate(op):
        return False
    old, new = ([x.shape[dim] for dim in _long_dims(x)] for x in (*op.operands, *op.results))
    return old == new


def _is_unary(op: Op, rewriter: Rewriter) -> bool:
    is_alone = len(op.operands) == len(op.results) == 1 and rewriter.meaning(op).pointwise
    return is_alone and rewriter.may_restate(op)


def _pads_making(padded: Value, rewriter: Rewriter) -> list[_PadRows]:
    """One pad, or one for each dimension that a single constant pad widens."""
    op = padded.producer
    if op is None or len(op.results) > 1 or not (splice := Splice.of(op, rewriter)):
        return []
    x, copy = max(splice.parts, key=lambda part: np.prod(part[1].size))
    dims = [d for d, size in enumerate(padded.shape) if not size == copy.size[d] == x.shape[d]]
    if len(splice.parts) == 1 and splice.fill:
        found = [_around(x, copy, dim, padded.shape[dim], splice.fill) for dim in dims[::-1]]
    elif len(dims) == 1 and (traced := _traced(padded, x, Rows(padded.shape, *dims), rewriter)):
        sources = list(dict.fromkeys([x, *(source for source, _, _ in traced)]))
        which, rows = np.zeros((2, padded.shape[dims[0]]), int)
        for source, old, new in traced:
            which[new], rows[new] = sources.index(source), old
        found = [_PadRows(dims[0], sources, which, rows)]
    else:
        return []
    return found if all(pad.is_simple() for pad in found) else []


def _around(x: Value, copy: Copy, dim: int, size: int, fill: Value | None) -> _PadRows:
    """One dimension of a box of `x` within `size` rows of `fill`."""
    rows = np.arange(size) - copy.target_start[dim]
    inside = (rows >= 0) & (rows < copy.size[dim])
    rows = np.where(inside, rows + copy.source_start[dim], 0 if fill else -1)
    return _PadRows(dim, [x, fill] if fill else [x], ~inside * int(bool(fill)), rows)


def _traced(
    value: Value, x: Value, rows: Rows, rewriter: Rewriter, steps: int = _MOST_STEPS
) -> list[tuple[Value, np.ndarray, np.ndarray]] | None:
    """Whose rows all the rows of a value copy, followed back as far as `x` or a scalar. A later
    entry overrides an earlier one."""
    every, op = np.arange(rows.count(value)), value.producer
    itself = [(value, every, every)] if rows.is_plain(value) else None
    if value is x or op is None or not steps or not rewriter.may_restate(op):
        return itself
    traits, boxes = rewriter.meaning(op), rewriter.boxes(op)
    if traits.repeats and not op.operands[0].ndim:
        return [(op.operands[0], 0 * every, every)]
    if not (boxes or traits.repeats) or (links := rows.links(op, rewriter)) is None:
        return itself
    found = [(op.operands[-1], 0 * every, every)] if boxes and boxes.fills else []
    for link in (link for link in links if link.result is value and len(link.new)):
        if (inner := _traced(link.operand, x, rows, rewriter, steps - 1)) is None:
            return itself
        for source, old, new in inner:
            copied = np.full(rows.count(link.operand), -1)
            copied[new] = old
            if (kept := copied[link.old] >= 0).any():
                found.append((source, copied[link.old][kept], link.new[kept]))
    is_covered = found and len(np.unique(np.concatenate([new for *_, new in found]))) == len(every)
    return found if is_covered and len(found) <= 4 * _MOST_RUNS else itself


class _Gradients:
    """Finds what cuts the margins off a window's result and adds them to the rows inside."""

    def __init__(self, block: Program, rewriter: Rewriter) -> None:
        self._block, self._rewriter = block, rewriter
        self._position = {op: at for at, op in enumerate(block.ops)}
        self._outputs = set(block.outputs)
        self._users: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in block.ops:
            for x in op.operands:
                self._users[x].append(op)

    def fold(self) -> None:
        rewriter, replaced = self._rewriter, dict[Op | None, list[Op]]()
        for wide, windows in self._sums_of_windows().items():
            views = [_View(wide, op.results[0]) for op in windows]
            slidings = filter(None, (_sliding(op, rewriter) for op in windows))
            dims = set(range(wide.ndim))
            for view, sliding in zip(views, slidings, strict=True):
                dims = {dim for dim in dims if view.dim(dim) in sliding.result_dims}
            found, y = list[_PadRows](), wide
            while more := self._pads_under(y, sorted(dims - {pad.dim for pad in found})):
                found, y = found + more, more[0].sources[0]
            if not (found := _worthwhile(found, rewriter)):
                continue
            y, rewriter.ops, total = found[-1].sources[0], [], list[Value]()
            for op, view in zip(windows, views, strict=True):
                pads = (Pad(RESULT, view.dim(p.dim), len(p.rows), p.runs([OWN])) for p in found)
                new = op.copy(list(op.operands), [Value(view.shape(y), y.dtype)])
                new.params = op.params | {PADS: (*op.params.get(PADS, ()), *[*pads][::-1])}
                total.append(_reshaped(rewriter.add(new)[0], y.shape, op, rewriter))
                total = rewriter.call(operator.add, total, op.origin) if total[1:] else total
            replaced[y.producer], last = rewriter.ops, rewriter.ops.pop()
            rewriter.ops.append(last.copy(last.operands, [y]))
        self._block.ops = [new for op in self._block.ops for new in replaced.get(op, [op])]

    def _sums_of_windows(self) -> dict[Value, list[Op]]:
        """Values that are one window's result, or a sum of a few, perhaps in a wider float."""
        rewriter, terms = self._rewriter, dict[Value, list[Op]]()
        for op in self._block.ops:
            if _sliding(op, rewriter) and is_fine_float(op.results[0]):
                terms[op.results[0]] = [op]
            elif op.operands and all(x in terms and self._is_read_once(x) for x in op.operands):
                joined = [window for x in op.operands for window in terms[x]]
                adds = is_sum(op, rewriter) and len(joined) <= _MOST_STEPS
                if (
                    (adds and rewriter.may_restate(op))
                    or _widens(op, rewriter)
                    or _is_view(op, rewriter)
                ):
                    terms[op.results[0]] = joined
                    for x in op.operands:
                        del terms[x]
        return terms

    def _is_read_once(self, value: Value) -> bool:
        return len(self._users[value]) == 1 and value not in self._outputs

    def _pads_under(self, wide: Value, dims: Sequence[int]) -> list[_PadRows]:
        """The pad whose transpose is all that is done with a value, or those of one crop."""
        for dim in dims:
            if pad := self._folded(wide, Rows(wide.shape, dim)):
                return [pad]
        crop = self._users[wide][0] if self._is_read_once(wide) else None
        splice = Splice.of(crop, self._rewriter)
        if not crop or not splice or [c.size for _, c in splice.parts] != [crop.results[0].shape]:
            return []
        (y,), ((_, copy),) = crop.results, splice.parts
        back = copy._replace(source_start=copy.target_start, target_start=copy.source_start)
        cut = [dim for dim, size in enumerate(wide.shape) if size != y.shape[dim]]
        found = [_around(y, back, dim, wide.shape[dim], None) for dim in cut[::-1]]
        return found if all(pad.dim in dims and pad.is_simple() for pad in found) else []

    def _folded(self, wide: Value, rows: Rows) -> _PadRows | None:
        """Follows a value's rows through the ops that read them, to the last point at which they
        have all come together in one array again."""
        rewriter, count, best = self._rewriter, rows.count(wide), None
        places = {wide: np.arange(count)}  # where each row of `wide` is in a value, or -1
        unread = {wide: set(self._users[wide])}
        for _ in range(_MOST_OPS):
            if not any(unread.values()) or not self._outputs.isdisjoint(places):
                break
            op = min(set().union(*unread.values()), key=self._position.__getitem__)
            links, boxes = rows.links(op, rewriter), rewriter.boxes(op)
            if links is None or (boxes and boxes.fills and rewriter.scalar(op.operands[-1]) != 0):
                break
            places.update((y, np.full(count, -1)) for y in op.results)
            for x, y, old, new in links:
                if x not in places or len(np.unique(old)) < len(old):
                    return best
                moved = np.full(rows.count(x) + 1, -1)  # the last entry keeps -1 as it is
                moved[old] = new
                if ((places[y] >= 0) & (moved[places[x]] >= 0)).any():
                    return best
                places[y] = np.maximum(places[y], moved[places[x]])
            unread = {x: users - {op} for x, users in unread.items() if users - {op}}
            needed = (y for y in op.results if self._users[y] or y in self._outputs)
            unread.update((y, set(self._users[y])) for y in needed)
            if len(unread) == 1 and (y := next(iter(unread))).size and rows.is_plain(y):
                pad = _PadRows(rows.dim, [y], np.zeros(count, int), places[y])
                best = pad if pad.is_simple() else best
        return best


def _widens(op: Op, rewriter: Rewriter) -> bool:
    if not (_is_unary(op, rewriter) and rewriter.meaning(op).moves_data):
        return False
    (y,) = op.results
    return is_fine_float(y) and y.itemsize > op.operands[0].itemsize
