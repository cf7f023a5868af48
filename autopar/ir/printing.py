"""A Program as text, for developers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autopar.ir.program import Op, Program, Value
from autopar.ir.source import short


class Names(dict[object, str]):
    """Numbers things in the order in which they are first asked for."""

    def __missing__(self, key: object) -> str:
        self[key] = name = f"%{len(self)}"
        return name

    def of(self, things: Iterable[object]) -> str:
        return ", ".join(self[thing] for thing in things)


def place_of(op: Op) -> str:
    return f"  # {op.origin.scope} {short(op.origin.source)}".rstrip(" #")


def format_program(program: Program) -> str:
    names = Names()

    def typed(values: Iterable[Value]) -> str:
        return ", ".join(f"{names[value]}: {value}" for value in values)

    def lines(block: Program, indent: str) -> Iterator[str]:
        yield f"{indent}block({typed(block.inputs)})"
        for op in block.ops:
            call = f"{op.name}({names.of(op.operands)})"
            yield f"{indent}  {typed(op.results)} = {call}{place_of(op)}"
            for region in op.regions:
                yield from lines(region, indent + "    ")
        yield f"{indent}  return {names.of(block.outputs)}"

    return "\n".join(lines(program, ""))
