"""Takes the casts of weights out of the layers, where every micro-batch would repeat them.

scan(lambda x, w: x @ w.astype(bf16), x, ws)  ->  scan(lambda x, w: x @ w, x, ws.astype(bf16))
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.ir.transform import Replacements, edit
from autopar.spmd.rewriter import Rewriter


def hoist_casts(block: Program, scans: Collection[Scan], out: Rewriter) -> None:
    """One narrow copy of each stack then serves both passes, and it is what FSDP gathers."""
    made: dict[Hashable, Value] = {}
    same = Replacements()  # for a scan's result, the operand that it only copies

    def of_stack(cast: Op, stack: Value) -> Value:
        if (key := (stack, cast.kind())) not in made:
            (made[key],) = out.add(cast.copy([stack], [Value(stack.shape, cast.results[0].dtype)]))
        return made[key]

    def visit(op: Op, operands: list[Value]) -> list[Value]:
        op.operands, scan = operands, Scan(op)
        if scan in scans:
            stacks = {row: stack for stack, row in scan.given.xs}
            weights = {row for row, x in stacks.items() if Scan.of(x.producer) not in scans}
            for cast in [x for x in scan.body.ops if _narrows(x, out) and x.operands[0] in weights]:
                stacks[cast.results[0]] = of_stack(cast, stacks[cast.operands[0]])
                cast.results[0].producer = None
                scan.body.ops.remove(cast)
            same.update((stack, stacks[row]) for stack, row in scan.made.ys if row in stacks)
            ys = [(stack, row) for stack, row in scan.made.ys if row not in stacks]
            read = {*scan.outputs.carries, *(x for inner in scan.body.ops for x in inner.operands)}
            xs = [(stack, row) for row, stack in stacks.items() if row in read]
            scan.rewire(scan.given._replace(xs=xs), ys)
        return out.add(op)

    edit(block, visit, out, same)


def _narrows(op: Op, out: Rewriter) -> bool:
    if (
        not (out.meaning(op).pointwise and len(op.operands) == len(op.results) == 1)
        or op.result_pin
    ):
        return False
    return op.results[0].itemsize < op.operands[0].itemsize
