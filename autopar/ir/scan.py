"""A typed view of a scan, the ways to build one, and edits of what any op passes to its regions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from jax.extend.core.primitives import scan_p

from autopar.ir.program import Op, Origin, Program, Value

T = TypeVar("T")
Pair = tuple[Value, Value]  # a value outside the loop, and what it is inside
Tiling = Literal["micro-batches", "chunks"]


class Inputs(NamedTuple, Generic[T]):
    consts: list[T]
    carries: list[T]
    xs: list[T]  # stacks outside the loop, and their rows inside


class Outputs(NamedTuple, Generic[T]):
    carries: list[T]
    ys: list[T]  # likewise


class Scan(NamedTuple):
    """`operands` and `results` are outside the loop, and `inputs` and `outputs` are the body's."""

    op: Op

    @staticmethod
    def of(op: object) -> Scan | None:
        return Scan(op) if isinstance(op, Op) and op.name == "scan" else None

    @staticmethod
    def build(
        operands: Inputs[Value],
        body: Program,
        length: int,
        origin: Origin,
        reverse: bool = False,
        **made_by: Any,
    ) -> Scan:
        """`made_by` is `pieces`, `pipeline` or `rolled`, for a loop that the user did not write."""
        consts, carries, xs = operands
        params = {"length": length, "reverse": reverse, "unroll": 1, **made_by}
        params |= {"consts": len(consts), "carry": len(carries)}
        ys = (Value((length, *y.shape), y.dtype) for y in body.outputs[len(carries) :])
        results = [*(x.like() for x in carries), *ys]
        return Scan(Op("scan", [*consts, *carries, *xs], results, params, origin, scan_p, (body,)))

    @property
    def body(self) -> Program:
        return self.op.regions[0]

    @property
    def length(self) -> int:
        return int(self.op.params["length"])

    @property
    def start(self) -> int:
        """The first row that it reads of a stack which is longer than itself."""
        return int(self.op.params.get("start", 0))

    @property
    def reverse(self) -> bool:
        return bool(self.op.params["reverse"])

    @property
    def tiling(self) -> Tiling | None:
        """What it runs, if the planner made it to save memory."""
        return self.op.params.get("pieces")

    @property
    def pipeline(self) -> Any:
        """The PipelineSchedule whose ticks it runs, or None."""
        return self.op.params.get("pipeline")

    @property
    def is_rolled(self) -> bool:
        """Whether it was made of unrolled layers."""
        return "rolled" in self.op.params

    @property
    def operands(self) -> Inputs[Value]:
        return self.split_inputs(self.op.operands)

    @property
    def inputs(self) -> Inputs[Value]:
        return self.split_inputs(self.body.inputs)

    @property
    def results(self) -> Outputs[Value]:
        return self.split_outputs(self.op.results)

    @property
    def outputs(self) -> Outputs[Value]:
        return self.split_outputs(self.body.outputs)

    @property
    def given(self) -> Inputs[Pair]:
        return self.split_inputs(zip(self.op.operands, self.body.inputs, strict=True))

    @property
    def made(self) -> Outputs[Pair]:
        return self.split_outputs(zip(self.op.results, self.body.outputs, strict=True))

    def split_inputs(self, items: Iterable[T]) -> Inputs[T]:
        """For items that each go with one operand."""
        row, consts = list(items), self.op.params["consts"]
        xs = consts + self.op.params["carry"]
        return Inputs(row[:consts], row[consts:xs], row[xs:])

    def split_outputs(self, items: Iterable[T]) -> Outputs[T]:
        row, ys = list(items), self.op.params["carry"]
        return Outputs(row[:ys], row[ys:])

    def rewire(self, given: Inputs[Pair], ys: Sequence[Pair]) -> None:
        """Gives it other consts, xs and ys, in place."""
        op, body = self.op, self.body
        inputs, outputs = [x for part in given for x in part], [*self.made.carries, *ys]
        op.operands, body.inputs = [x for x, _ in inputs], [x for _, x in inputs]
        op.results, body.outputs = [y for y, _ in outputs], [y for _, y in outputs]
        op.params = op.params | {"consts": len(given.consts)}

    def add_carry(self, start: Value, following: Value) -> Pair:
        """Adds a carry, whose next value the body makes. Gives its input, and its last value."""
        op, body, count = self.op, self.body, self.op.params["carry"]
        inside, last = start.like(), Value(start.shape, start.dtype, op)
        op.operands.insert(op.params["consts"] + count, start)
        body.inputs.insert(op.params["consts"] + count, inside)
        op.results.insert(count, last)
        body.outputs.insert(count, following)
        op.params = op.params | {"carry": count + 1}
        return inside, last


def scans_in(ops: Iterable[Op]) -> Iterator[Scan]:
    return filter(None, map(Scan.of, ops))


def pass_in(op: Op, operand: Value, inside: Sequence[Value]) -> None:
    """Adds an operand that all regions see unchanged. `inside` has the new input of each.

    Such operands come first: all of a branch's or a call's, and the `consts` of a loop.
    """
    op.operands.insert(_selectors(op), operand)
    for region, value in zip(op.regions, inside, strict=True):
        region.inputs.insert(0, value)
    _recount(op, 1)


def drop_unread(op: Op) -> None:
    """Drops such operands, if no region reads them."""
    read = {x for r in op.regions for inner in r.ops for x in inner.operands}
    read.update(y for region in op.regions for y in region.outputs)
    for i in reversed(range(op.params.get("consts", len(op.regions[0].inputs)))):
        if read.isdisjoint(region.inputs[i] for region in op.regions):
            del op.operands[_selectors(op) + i]
            for region in op.regions:
                del region.inputs[i]
            _recount(op, -1)


def _selectors(op: Op) -> int:
    """How many operands come before those that the regions take."""
    return len(op.operands) - len(op.regions[0].inputs)


def _recount(op: Op, change: int) -> None:
    if "consts" in op.params:
        op.params = op.params | {"consts": op.params["consts"] + change}


def bring(
    value: Value, source: Program, target: Program, parents: Mapping[Program, tuple[Program, Op]]
) -> Value:
    """Makes a value of one block available in another: as a const, or as a residual in a stack."""

    def depth(block: Program) -> int:
        return 1 + depth(parents[block][0]) if block in parents else 0

    def passed(x: Value, part: str) -> Value:
        reader, given = Scan(parents[target][1]), Scan(parents[target][1]).given
        pairs: list[Pair] = getattr(given, part)
        if x not in dict(pairs):
            pairs.append((x, Value(x.shape[part == "xs" :], x.dtype)))
            reader.rewire(given, reader.made.ys)
        return dict(pairs)[x]

    if source is target:
        return value
    if depth(target) > depth(source):
        return passed(bring(value, source, parents[target][0], parents), "consts")
    around, writer = parents[source][0], Scan(parents[source][1])
    if const := next((x for x, inside in writer.given.consts if inside is value), None):
        return bring(const, around, target, parents)
    stack = next((x for x, row in (*writer.given.xs, *writer.made.ys) if row is value), None)
    if stack is None:
        stack = Value((writer.length, *value.shape), value.dtype, writer.op)
        writer.rewire(writer.given, [*writer.made.ys, (stack, value)])
    return passed(bring(stack, around, parents[target][0], parents), "xs")


def prune(block: Program) -> None:
    """Drops dead ops, and all that scans and barriers hand on for nothing."""
    live, kept = set(block.outputs), []
    for op in reversed(block.ops):
        if not op.has_effects and live.isdisjoint(op.results):
            continue
        if scan := Scan.of(op):
            scan.rewire(scan.given, [pair for pair in scan.made.ys if pair[0] in live])
        elif op.name == "optimization_barrier":
            pairs = [(x, y) for x, y in zip(op.operands, op.results, strict=True) if y in live]
            op.operands, op.results = [x for x, _ in pairs], [y for _, y in pairs]
        for region in op.regions:
            prune(region)
        if scan:
            read = {*scan.body.outputs, *(x for inner in scan.body.ops for x in inner.operands)}
            consts, xs = ([x for x in part if x[1] in read] for part in scan.given[::2])
            scan.rewire(Inputs(consts, scan.given.carries, xs), scan.made.ys)
        live.update(op.operands)
        kept.append(op)
    block.ops = kept[::-1]
