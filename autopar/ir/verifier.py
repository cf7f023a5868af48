"""Checks that a Program is well formed."""

from __future__ import annotations

import os
from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.ir.program import Op, Program, Value


def verifies_every_step() -> bool:
    """Tests verify after each pass, and every plan that is tried. Users pay only for the winner."""
    return bool(os.environ.get("AUTOPAR_VERIFY_ALL"))


def verify(program: Program, stage: str) -> None:
    """Every value is made once, knows its producer, and is read only later in its own block."""
    home: dict[Value, Program] = {}

    def invalid(what: str) -> AutoparError:
        return AutoparError(
            f"The program is invalid after the pass {stage!r}: {what}. This is a fault in autopar."
        )

    def define(values: Sequence[Value], producer: Op | None, block: Program) -> None:
        for value in values:
            if value in home:
                raise invalid(f"{value} from {producer or 'the inputs'} is made twice")
            if value.producer is not producer:
                raise invalid(f"{value} from {producer or 'the inputs'} has another producer")
            home[value] = block

    def read(values: Sequence[Value], reader: Op | str, block: Program) -> None:
        for value in values:
            if home.get(value) is not block:
                why = "from another block" if value in home else "before it is made"
                raise invalid(f"{reader} reads {value} {why}")

    for block in program.blocks():
        define(block.inputs, None, block)
        for op in block.ops:
            read(op.operands, op, block)
            define(op.results, op, block)
        read(block.outputs, "an output", block)
