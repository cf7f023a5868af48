"""The collectives of a compiled program, read from its optimised HLO.

Bytes are what one device sends under ring algorithms. A loop body counts once for each iteration
that XLA knows of, and a conditional as its costliest branch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple, cast, get_args

from autopar.errors import AutoparError
from autopar.exchange.transfer import Kind, transfer
from autopar.layouts.mesh import MeshShape

_STATEMENT = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][\w-]*)"
    r"\((?P<operands>[^)]*)\)(?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_RESHAPING = {"bitcast", "convert", "copy", "reshape", "transpose"}


class Statement(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: str
    rest: str

    def shapes(self) -> list[list[int]]:
        """For each array of the result."""
        return [list(map(int, re.findall(r"\d+", dims))) for _, dims in _ARRAY.findall(self.type)]

    def sizes(self) -> list[float]:
        """In bytes, for each array of the result."""
        arrays = zip(_ARRAY.findall(self.type), self.shapes(), strict=True)
        return [int(bits or 8) / 8 * math.prod(shape) for (bits, _), shape in arrays]

    def inputs(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.operands)

    def called(self, key: str) -> list[str]:
        lists = re.findall(key + r"=(\{[^}]*\}|%[^\s,]+)", self.rest)
        return re.findall(r"%([^\s,}]+)", " ".join(lists))


class CompiledCollective(NamedTuple):
    kind: Kind
    devices: int
    bytes: float
    times: int
    statement: Statement
    operands: list[tuple[Statement, float]]  # each with its share of the bytes


def compiled_collectives(hlo: str) -> list[CompiledCollective]:
    return Module(hlo).collectives()


def compiled_bytes(hlo: str) -> int:
    return round(sum(collective.bytes for collective in compiled_collectives(hlo)))


def continues_a_collective(statement: Statement) -> bool:
    """A TPU runs an asynchronous collective in steps, and each step's fusion repeats it."""
    later_step = "calls=%async_collective_fusion" in statement.rest
    ends = statement.name.startswith("async-collective-done") or statement.opcode.endswith(
        ("-done", "-update")
    )
    return later_step or ends


def _source(name: str, body: list[Statement]) -> Statement:
    """The statement of this name, or the one that it is a copy of."""
    statement = next(each for each in body if each.name == name)
    is_copy = statement.opcode in ("copy", "copy-start", "copy-done", "bitcast")
    return _source(statement.inputs()[0], body) if is_copy else statement


class Module:
    """Each computation's statements, in the order in which they are scheduled."""

    def __init__(self, hlo: str) -> None:
        self.computations: dict[str, list[Statement]] = {}
        self.entry = ""
        current: list[Statement] = []
        for line in hlo.splitlines():
            if start := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
                current = self.computations.setdefault(start[2], [])
                self.entry = start[2] if start[1] else self.entry
            elif statement := _STATEMENT.match(line):
                current.append(Statement(**statement.groupdict()))
        if not self.entry:
            raise AutoparError(
                "This is not compiled HLO. Pass jit(f).lower(...).compile().as_text()."
            )
        partitions = re.search(r"num_partitions=(\d+)", hlo)
        self.devices = int(partitions[1]) if partitions else 1

    def collectives(self, name: str = "", times: int = 1) -> list[CompiledCollective]:
        found: list[CompiledCollective] = []
        body = self.computations[name or self.entry]
        for statement in body:
            if statement.opcode.removesuffix("-start") in get_args(Kind):
                found += self._read(statement, body, times)
            elif statement.opcode.removesuffix("-start") == "ragged-all-to-all":
                found.append(self._ragged(statement, body, times))
            elif statement.opcode == "while":
                iterations = self.iterations(statement, body)
                for callee in statement.called("(?:body|condition)"):
                    found += self.collectives(
                        callee, times * (1 if iterations is None else iterations)
                    )
            elif statement.opcode == "conditional":
                branches = (self.collectives(c, times) for c in statement.called("computations?"))
                found += max(branches, key=lambda branch: sum(c.bytes for c in branch))
            elif not continues_a_collective(statement):
                for callee in statement.called("(?:to_apply|calls|called_computations)"):
                    found += self.collectives(callee, times)
        return found

    def iterations(self, loop: Statement, body: list[Statement]) -> int | None:
        """The TPU compiler states no count, so it is read from the counter. None if unknown."""
        if known := re.search(r"known_trip_count\W+n\W+(\d+)", loop.rest):
            return int(known[1])
        test, step = (self.computations[loop.called(key)[0]] for key in ("condition", "body"))
        if test[-1].opcode != "compare" or "direction=LT" not in test[-1].rest:
            return None
        counter, end = (_source(name, test) for name in test[-1].inputs())
        start, carried = _source(loop.inputs()[0], body), step[-1]
        slot = re.search(r"\bindex=(\d+)", counter.rest)
        if not slot or not start.opcode == carried.opcode == "tuple":
            return None
        added = _source(carried.inputs()[int(slot[1])], step)
        addends = [_source(name, step) for name in added.inputs() if added.opcode == "add"]
        stride = next((each for each in addends if each.opcode == "constant"), None)
        numbers = (_source(start.inputs()[int(slot[1])], body), end, stride)
        if not all(
            each and each.opcode == "constant" and each.operands.isdecimal() for each in numbers
        ):
            return None
        first, last, increment = (int(each.operands) for each in numbers if each)
        return len(range(first, last, increment or 1))

    def _read(
        self, statement: Statement, body: list[Statement], times: int
    ) -> Iterator[CompiledCollective]:
        kind = cast(Kind, statement.opcode.removesuffix("-start"))
        n = self._group_size(statement.rest)
        by_name = {other.name: other for other in body}
        shares: dict[Kind, list[tuple[Statement, float]]] = {}
        for slot, operand in enumerate(statement.inputs()):
            size, charged = sum(by_name[operand].sizes()), kind
            # XLA for CPU spells a reduce-scatter as an all-reduce that is then sliced.
            if (
                kind == "all-reduce"
                and self._kept(self._part(statement, slot, body), body) * n <= size
            ):
                charged = "reduce-scatter"
            sent = transfer(charged, ("group",), size, MeshShape({"group": n})).bytes
            shares.setdefault(charged, []).append((by_name[operand], sent * times))
        for charged, operands in shares.items():
            total = sum(share for _, share in operands)
            yield CompiledCollective(charged, n, total, times, statement, operands)

    def _ragged(
        self, statement: Statement, body: list[Statement], times: int
    ) -> CompiledCollective:
        """As for even routing, where the smaller of its two arrays is full."""
        arrays, n = statement.inputs()[:2], self._group_size(statement.rest)
        full = min((x for x in body if x.name in arrays), key=lambda x: sum(x.sizes()))
        size = times * sum(full.sizes()) * (n - 1) / n
        return CompiledCollective("all-to-all", n, size, times, statement, [(full, size)])

    def _group_size(self, attributes: str) -> int:
        if named := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", attributes):
            sizes = dict(re.findall(r"'(.+?)'=(\d+)", named[1]))
            members = re.findall(r"'(.+?)'(?::\(\d+\)(\d+))?", named[2])
            return math.prod(int(sub_axis or sizes[axis]) for axis, sub_axis in members)
        if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
            return int(iota[1])
        listed = re.search(r"replica_groups=\{\{([^}]+)\}", attributes)
        return listed[1].count(",") + 1 if listed else self.devices

    @staticmethod
    def _part(statement: Statement, slot: int, body: list[Statement]) -> str:
        """The name under which one result of a collective is used."""
        picks = (
            user.name
            for user in body
            if user.opcode == "get-tuple-element"
            and user.inputs() == [statement.name]
            and re.search(rf"index={slot}\b", user.rest)
        )
        return next(picks, statement.name)

    def _kept(self, name: str, body: list[Statement]) -> float:
        """The most bytes that any user slices out of a value; infinite if one needs it all."""
        kept = []
        for user in (s for s in body if name in s.operands and name in s.inputs()):
            if user.opcode == "dynamic-slice" and user.inputs()[0] == name:
                kept.append(user.sizes()[0])
            elif user.opcode in _RESHAPING:
                kept.append(self._kept(user.name, body))
            elif user.opcode == "fusion":
                fused = self.computations[user.called("calls")[0]]
                parameters = (s for s in fused if s.opcode == "parameter")
                ours = (p for p in parameters if user.inputs()[int(p.operands)] == name)
                kept += [self._kept(parameter.name, fused) for parameter in ours]
            else:
                return math.inf
        return max(kept, default=math.inf)
