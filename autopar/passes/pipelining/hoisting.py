"""Takes the casts of weights out of the layers, where every micro-batch would repeat them."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from autopar.passes.recomputation.layers import first_stack
from autopar.program.ir import Op, Program, Value
from autopar.spmd.rule import RuleTable


def hoist_casts(block: Program, scans: Collection[Op], rules: RuleTable) -> None:
    """One narrow copy of each stack then serves both passes, and it is what FSDP gathers."""
    ops: list[Op] = []
    made: dict[Hashable, Value] = {}
    same: dict[Value, Value] = {}  # for a scan's result, the operand that it only copies

    def of_stack(cast: Op, stack: Value) -> Value:
        if (key := (stack, cast.kind())) not in made:
            made[key] = Value(stack.shape, cast.results[0].dtype)
            ops.append(cast.copy([stack], [made[key]]))
        return made[key]

    for op in block.ops:
        op.operands = [same.get(x, x) for x in op.operands]
        if op in scans:
            (body,), at = op.regions, first_stack(op)
            stacks = dict(zip(body.inputs[at:], op.operands[at:], strict=True))
            weights = {row for row, stack in stacks.items() if stack.producer not in scans}
            for cast in [x for x in body.ops if _narrows(x, rules) and x.operands[0] in weights]:
                stacks[cast.results[0]] = of_stack(cast, stacks[cast.operands[0]])
                cast.results[0].producer = None
                body.ops.remove(cast)
            same |= _keep_what_is_used(op, stacks)
        ops.append(op)
    block.ops, block.outputs = ops, [same.get(y, y) for y in block.outputs]


def _narrows(op: Op, rules: RuleTable) -> bool:
    traits = rules.meaning_of(op)
    if not (traits.pointwise and len(op.operands) == len(op.results) == 1) or op.result_pin:
        return False
    return op.results[0].itemsize < op.operands[0].itemsize


def _keep_what_is_used(scan: Op, stacks: dict[Value, Value]) -> dict[Value, Value]:
    """Gives the scan the stacks whose rows it reads. Returns the results that it need not make."""
    (body,), at, carry = scan.regions, first_stack(scan), scan.params["carry"]
    results = dict(zip(scan.results[carry:], body.outputs[carry:], strict=True))
    copies = {stack: stacks[row] for stack, row in results.items() if row in stacks}
    scan.results[carry:] = [stack for stack in results if stack not in copies]
    body.outputs[carry:] = [results[stack] for stack in scan.results[carry:]]
    read = {*body.outputs, *(x for op in body.ops for x in op.operands)}
    body.inputs[at:] = [row for row in stacks if row in read]
    scan.operands[at:] = [stacks[row] for row in body.inputs[at:]]
    return copies
