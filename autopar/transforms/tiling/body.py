"""Writes one Loop as a scan: its ops at the size of a piece, and what cuts, joins and adds up."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.errors import AutoparError
from autopar.exchange.device import neutral
from autopar.ir.program import Context, Op, Origin, Program, Value
from autopar.ir.scan import Inputs, Scan, pass_in
from autopar.ir.source import short
from autopar.layouts.layout import Reduction
from autopar.layouts.mesh import MeshShape
from autopar.ops.primitive import widened
from autopar.spmd.graph import Graph
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.tiling import rows
from autopar.transforms.tiling.cuts import Cut, Share, cut_step, resizing
from autopar.transforms.tiling.loops import Loop
from autopar.transforms.tiling.propagation import Index

_COMBINE: dict[Reduction, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all the loops of one run of the pass share."""

    index: Index
    mesh: MeshShape
    in_loops: Container[Op]


class PieceWriter:
    """Writes one block as one piece runs it."""

    def __init__(self, loop: Loop, pieces: int, setting: Setting) -> None:
        self.loop, self.pieces, self.setting, self.index = loop, pieces, setting, setting.index
        self.out = Rewriter(setting.mesh, self.index.rules)
        self.values: dict[Value, Value] = {}  # the share that is made of each original
        self.number: Value | None = None  # of the piece, once some op has asked for it

    def numbered(self) -> Value:
        self.number = self.number or Value((), np.dtype(np.int32))
        return self.number

    def typed(self, value: Value, share: Share) -> Value:
        shape = share.shape(value.shape, self.pieces) if isinstance(share, Cut) else value.shape
        return Value(shape, value.dtype)

    def add(self, op: Op) -> None:
        loop = self.loop
        operands = [self.read(x, loop.wanted[op, i], op.origin) for i, x in enumerate(op.operands)]
        shares = [loop.made.get(y) for y in op.results]
        results = self._run(op, operands, shares, op in loop.by_position)
        self.values.update(zip(op.results, results, strict=True))

    def read(self, value: Value, share: Share, origin: Origin) -> Value:
        if value in self.values and self.loop.made.get(value) == share:
            return self.values[value]
        if remade := self._remade(value, share):
            return remade
        if isinstance(share, Cut):
            return self.rows_of(value, share, origin)
        whole = self.whole(value, origin)
        if share is None or self._is_zero(value):
            return whole
        return self.out.call(_in_first_only, [self.numbered(), whole], _plain(origin))[0]

    def whole(self, value: Value, origin: Origin) -> Value:
        return self.values[value]

    def rows_of(self, value: Value, cut: Cut, origin: Origin) -> Value:
        take = functools.partial(rows.one_piece, cut=cut, pieces=self.pieces)
        return self.out.call(take, [self.numbered(), self.values[value]], _plain(origin))[0]

    def _remade(self, value: Value, share: Share) -> Value | None:
        """A light value is made again for each reader, in its share."""
        op = self.index.light_maker(value)
        if value in self.values:  # made here, and whole
            op = op if op is value.producer and isinstance(share, Cut) else None
        elif op in self.setting.in_loops:  # whose operands do not outlast that other loop's pieces
            return None
        if op is None:
            return None
        if not isinstance(share, Cut):
            if share and not self._is_zero(value):
                return None
            operands = [self.read(x, None, op.origin) for x in op.operands]
            return self._run(op, operands, [None], False)[0]
        node = self.index.graph.made_by[op.results[0]].node
        step = cut_step(node, len(op.operands), share, self.index.rules)
        if step is None or step.size % self.pieces:
            return None
        pairs = zip(op.operands, step.operands, strict=True)
        operands = [self.read(x, own, op.origin) for x, own in pairs]
        return self._run(op, operands, [share], step.by_position)[0]

    def _is_zero(self, value: Value) -> bool:
        while (op := value.producer) and op.operands and self.out.traits(op).cheap:
            value = op.operands[0]
        return bool(self.out.scalar(value) == 0)

    def _run(
        self, op: Op, operands: list[Value], shares: list[Share], by_position: bool
    ) -> list[Value]:
        results = [self.typed(y, share) for y, share in zip(op.results, shares, strict=True)]
        if op.regions:
            return self._run_regions(op, operands, results)
        if by_position:
            new = self._at_rows(op, operands, shares[0])
        else:
            new = op.copy(operands, results)
            pairs = zip((*op.operands, *op.results), (*operands, *results), strict=True)
            how = resizing(op, self.index.rules) if not self.out.traits(op).ports else None
            if how and any(old.shape != now.shape for old, now in pairs):
                new.params = op.params | how.params(new)
            self.out.add(new)
        self._check_pins(new)
        return new.results

    def _at_rows(self, op: Op, operands: list[Value], cut: Share) -> Op:
        """The last of the ops that make this piece's rows from their numbers."""
        at_rows, pieces = self.out.meaning(op).at_rows, self.pieces
        assert at_rows is not None
        assert isinstance(cut, Cut)

        def make(number: Array, *operands: Array) -> Any:
            own = rows.numbers(number, op.results[0].shape[cut.dim], cut, pieces)
            return at_rows(op, cut.dim, own, *operands)

        self.out.call(make, [self.numbered(), *operands], op.origin)
        self.out.ops[-1].result_pin = op.result_pin
        return self.out.ops[-1]

    def _run_regions(self, op: Op, operands: list[Value], results: list[Value]) -> list[Value]:
        writers = [PieceWriter(self.loop, self.pieces, self.setting) for _ in op.regions]
        regions = tuple(w.region(r, op.origin) for w, r in zip(writers, op.regions, strict=True))
        new = op.copy(operands, results, regions)
        if any(writer.number for writer in writers):
            pass_in(new, self.numbered(), [writer.numbered() for writer in writers])
        return self.out.add(new)

    def region(self, region: Program, origin: Origin) -> Program:
        self.values = {x: self.typed(x, self.loop.made.get(x)) for x in region.inputs}
        for op in region.ops:
            self.add(op)
        wanted = self.loop.wanted
        outputs = [self.read(y, wanted[region, i], origin) for i, y in enumerate(region.outputs)]
        return Program([self.values[x] for x in region.inputs], self.out.ops, outputs)

    def _check_pins(self, op: Op) -> None:
        for pin, values in ((op.operand_pin, op.operands), (op.result_pin, op.results)):
            for dim, axes in enumerate(pin.dims if pin else ()):
                size, ways = values[0].shape[dim], self.out.mesh.ways(axes or ())
                if pin and size % ways:
                    raise AutoparError(
                        f"The work at {short(self.loop.origin.source)} cannot run in {self.pieces} "
                        f"pieces: {pin.origin} splits dimension {dim} {ways} ways, and a piece has "
                        f"{size} rows of it. Use fewer pieces."
                    )


class _Body(PieceWriter):
    """The loop's own block, which takes what it lacks from the one around it."""

    def __init__(
        self,
        loop: Loop,
        pieces: int,
        setting: Setting,
        around: Rewriter,
        outer: Mapping[Value, Value],
    ) -> None:
        super().__init__(loop, pieces, setting)
        self.around, self.outer = around, outer
        self.consts: dict[Value, Value] = {}  # by their originals, the body's inputs
        self.slices: dict[tuple[Value, Cut], tuple[Value, Value]] = {}  # the stack, and one slice
        self._turns = {op: turn for turn, op in enumerate(loop.ops)}

    def whole(self, value: Value, origin: Origin) -> Value:
        if value in self.values:
            return self.values[value]
        if value in self.consts or not (casts := self._brief_casts(value)):
            return self.consts.setdefault(value, value.like())
        made = self.whole(casts[0].operands[0], origin)
        for op in casts:
            (made,) = self._run(op, [made], [None], False)
        return self.values.setdefault(value, made)

    def rows_of(self, value: Value, cut: Cut, origin: Origin) -> Value:
        if value in self.values:
            return super().rows_of(value, cut, origin)
        if (value, cut) not in self.slices:
            stack = functools.partial(rows.stacked, cut=cut, pieces=self.pieces)
            (stacked,) = self.around.call(stack, [self.outer[value]], _plain(origin))
            self.slices[value, cut] = stacked, self.typed(value, cut)
        return self.slices[value, cut][1]

    def _brief_casts(self, value: Value) -> list[Op]:
        """The slices and casts that make a value from a weight, if each piece should repeat them.

        Before the loop it would be held all through it, which is no loss only if its readers hold
        it for most of that time anyway.
        """
        users = self.index.users(value, self.loop.block)
        turns = [self._turns[user] for user in users if user in self._turns]
        if (
            not turns
            or len(turns) < len(users)
            or 2 * (max(turns) - min(turns)) >= len(self._turns)
        ):
            return []
        casts: list[Op] = []
        while op := value.producer:
            traits = self.out.traits(op)
            is_copy = (traits.fuses and traits.moves_data) or traits.aliases
            if not (
                is_copy and len(op.operands) == len(op.results) == 1 and self.index.may_repeat(op)
            ):
                return []
            casts.append(op)
            (value,) = op.operands
        return casts[::-1]


class Piece(NamedTuple):
    """The body of a scan, as one piece runs it."""

    body: Program
    number: Value | None  # of the piece, which the body reads though it is not among its inputs
    operands: list[Share]  # of the body's inputs
    results: list[Share]  # and of its outputs


def write_piece(loop: Loop, pieces: int, graph: Graph) -> Piece:
    """For a loop around one scan."""
    (body,) = loop.ops[0].regions
    writer = PieceWriter(loop, pieces, Setting(Index(graph.of_block(loop.block)), graph.mesh, ()))
    written = writer.region(body, loop.ops[0].origin)
    results = [loop.wanted[body, at] for at in range(len(body.outputs))]
    return Piece(written, writer.number, [loop.made.get(x) for x in body.inputs], results)


def write_loop(
    loop: Loop, pieces: int, setting: Setting, around: Rewriter, outer: dict[Value, Value]
) -> None:
    """Adds the scan to the block `around` it. `outer` maps originals to that block's values."""
    body = _Body(loop, pieces, setting, around, outer)
    carried: list[tuple[Value, Value, Value]] = []  # its original, the body's input and output
    leaving = set(loop.leaving)
    for op in loop.ops:
        body.add(op)
        # At once, so that a piece's share of a gradient is held no longer than it must be.
        for y in filter(leaving.__contains__, op.results):
            if not isinstance(share := loop.made.get(y), Cut):
                carried.append((y, *accumulate(body.out, body.values[y], share, op.origin)))
    cut = {y: share for y in loop.leaving if isinstance(share := loop.made.get(y), Cut)}
    origin = _origin_of_scan(loop)
    starts = [start_of(around, old, loop.made.get(y), origin) for y, old, _ in carried]
    slices = list(body.slices.values())
    if body.number:
        slices.append((around.call(lambda: lax.iota(np.int32, pieces), [], origin)[0], body.number))
    region = Program(
        [*body.consts.values(), *(old for _, old, _ in carried), *(x for _, x in slices)],
        body.out.ops,
        [*(new for _, _, new in carried), *(body.values[y] for y in cut)],
    )
    given = Inputs([outer[x] for x in body.consts], starts, [stack for stack, _ in slices])
    scan = Scan.build(given, region, pieces, origin, pieces=loop.tiling)
    totals, stacks = scan.split_outputs(around.add(scan.op))
    for (y, _, _), total in zip(carried, totals, strict=True):
        cast = functools.partial(lax.convert_element_type, new_dtype=y.dtype)
        outer[y] = total if total.dtype == y.dtype else around.call(cast, [total], _of(y))[0]
    for (y, share), stack in zip(cut.items(), stacks, strict=True):
        (outer[y],) = around.call(functools.partial(rows.joined, cut=share), [stack], _of(y))


def accumulate(
    out: Rewriter, part: Value, share: Share, origin: Origin, old: Value | None = None
) -> tuple[Value, Value]:
    """A carry before and after this piece. What every piece makes alike just replaces it."""
    if not isinstance(share, str):
        return part.like(), part
    is_inexact = share == "sum" and jnp.issubdtype(part.dtype, jnp.inexact)
    old = old or Value(part.shape, np.dtype(widened(part.dtype)) if is_inexact else part.dtype)
    combine = _COMBINE[share]
    return old, out.call(lambda a, b: combine(a, b.astype(a.dtype)), [old, part], _plain(origin))[0]


def start_of(out: Rewriter, like: Value, share: Share, origin: Origin) -> Value:
    """The first value of such a carry."""
    fill = neutral(share, like.dtype) if isinstance(share, str) else 0
    return out.call(lambda: lax.full(like.shape, fill, like.dtype), [], origin)[0]


def _in_first_only(number: Array, x: Array) -> Array:
    """A whole value as a partial sum."""
    return lax.select(number == 0, x, jnp.zeros_like(x))


def _plain(origin: Origin) -> Origin:
    """The same place, for an op that the user did not write, and so gave no compiler settings."""
    return dataclasses.replace(origin, context=Context())


def _of(value: Value) -> Origin:
    return _plain(value.producer.origin) if value.producer else Origin()


def _origin_of_scan(loop: Loop) -> Origin:
    """Without a name stack, since each op within carries all of its own."""
    backward, recomputed = (
        loop.ops[-1].origin.backward,
        all(op.origin.recomputed for op in loop.ops),
    )
    return Origin(loop.origin.source, loop.origin.scope, backward, recomputed=recomputed)
