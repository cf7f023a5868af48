"""The counts that a user gives for while loops, by `while_iterations`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from autopar.errors import AutoparError
from autopar.ir.loops import Iterations
from autopar.ir.program import Op, Program
from autopar.ir.source import short
from autopar.paths import matches_end

Counts = int | Mapping[str, int] | None


def check_counts(given: object) -> None:
    named = given if isinstance(given, Mapping) else {} if given is None else {"": given}
    if not all(isinstance(key, str) and type(n) is int and n > 0 for key, n in named.items()):
        raise AutoparError(
            "while_iterations must be a positive int, or a dict of them by line or scope, as in "
            f"{{'model.py:42': 500}}, not {given!r}."
        )


def count_loops(program: Program, given: Counts) -> None:
    """One count is for all the outermost loops."""
    if given is None:
        return
    counts = dict.fromkeys(_outermost(program), given) if isinstance(given, int) else {}
    loops = [op for op in program.walk() if op.name == "while"]
    for pattern, count in {}.items() if isinstance(given, int) else given.items():
        names = ((op, (op.origin.source, op.origin.scope, op.path)) for op in loops)
        if not (found := [op for op, own in names if any(matches_end(x, pattern) for x in own)]):
            known = ", ".join(dict.fromkeys(short(op.origin.source) for op in loops)) or "none"
            raise AutoparError(
                f"while_iterations: {pattern!r} matches no while_loop. The loops are: {known}."
            )
        counts = dict.fromkeys(found, count) | counts
    for op, count in counts.items():
        op.params = op.params | {"_iterations": Iterations(count, "given")}


def _outermost(block: Program) -> Iterator[Op]:
    for op in block.ops:
        if op.name == "while":
            yield op
        else:
            yield from (inner for region in op.regions for inner in _outermost(region))
