"""Traces the collectives of compiled HLO back to mesh axes and to the user's lines."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

import numpy as np

from autopar.compiled.hlo import CompiledCollective, Statement, compiled_collectives
from autopar.ir.source import is_users
from autopar.layouts.mesh import Axes, MeshShape
from autopar.report.names import grouped

_ORDER = r"\(?\[([\d,]+)\](?:T\(([\d,]+)\))?"  # an iota, reshaped and perhaps transposed
_PLUMBING = re.compile(r"while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_\w+")


class Inserted(NamedTuple):
    """Collectives of one kind from one line. `bytes` is what one device sends in all `times`."""

    kind: str
    axes: Axes
    bytes: int
    times: int
    value: str
    source: str  # empty if XLA kept none
    op: str


def inserted(hlo: str, mesh: MeshShape) -> list[Inserted]:
    """The largest first."""
    sources, rows = _Sources(hlo), []
    for collective in compiled_collectives(hlo):
        statement, axes = collective.statement, _axes(collective, mesh)
        # XLA combines collectives from many lines, and keeps the line of only one.
        combined = len(collective.operands) > 1 and collective.kind != "all-to-all"
        for operand, size in collective.operands:
            candidates = (operand, statement) if combined else (statement, operand)
            origin = next(filter(sources.line, candidates), statement)
            value = operand.type.partition("{")[0]
            place = (sources.line(origin), _op_name(origin))
            row = Inserted(collective.kind, axes, round(size), collective.times, value, *place)
            rows.append((row, statement.name))
    folded = [
        group[0][0]._replace(
            bytes=sum(row.bytes for row, _ in group),
            times=sum({name: row.times for row, name in group}.values()),
        )
        for group in grouped(rows, lambda pair: pair[0]._replace(bytes=0, times=0))
    ]
    return sorted(folded, key=lambda row: -row.bytes)


class _Sources:
    """The tables of files and stack frames that head an HLO module."""

    def __init__(self, hlo: str) -> None:
        table = hlo.partition("\nFileNames\n")[2].partition("\n\n")[0]
        self.files = {i: _unescaped(name) for i, name in re.findall(r'(?m)^(\d+) "(.*)"$', table)}
        places = re.findall(r"(?m)^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", hlo)
        self.places = {i: (self.files[file], line) for i, file, line in places}
        frames = re.findall(r"(?m)^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", hlo)
        # XLA prints a parent's number one too high.
        self.frames = {int(i): (place, int(parent) - 1) for i, place, parent in frames}

    def line(self, statement: Statement) -> str:
        found = re.search(r"stack_frame_id=(\d+)", statement.rest)
        frame = int(found[1]) if found else 0
        while frame in self.frames:
            place, parent = self.frames[frame]
            file, line = self.places[place]
            if is_users(file):
                return f"{file}:{line}"
            frame = parent if parent < frame else 0
        return ""


def _unescaped(text: str) -> str:
    """HLO writes the bytes of a string with C's escapes."""
    return codecs.decode(text.encode(), "unicode_escape").encode("latin-1").decode(errors="replace")


def _op_name(statement: Statement) -> str:
    """With the user's scopes, but not those that JAX adds."""
    found = re.search(r'op_name="((?:[^"\\]|\\.)*)"', statement.rest)
    path = _unescaped(found[1]) if found else ""
    parts = re.sub(r"jit\([^()]*\)|\w+\(|\)", "", path).split("/")
    kept = (part for part in parts if part and "->" not in part and not _PLUMBING.fullmatch(part))
    return "/".join(kept) + (" (bwd)" if "transpose(" in path else "")


def _axes(collective: CompiledCollective, mesh: MeshShape) -> Axes:
    """The mesh axes along which the devices that talk to each other differ."""
    groups = device_groups(collective.statement, mesh.devices)
    places = np.unravel_index(groups, tuple(mesh.values()))
    return tuple(axis for axis, at in zip(mesh, places, strict=True) if np.ptp(at, axis=1).any())


def device_groups(collective: Statement, devices: int) -> np.ndarray:
    """One row of device numbers for each group, from any of the ways in which XLA spells them."""
    text = collective.rest
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]+\})\}", text):
        return np.array([_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])])
    if iota := re.search(rf"replica_groups=\[\d+,(\d+)\]<={_ORDER}", text):
        return _ordered(iota[2], iota[3]).reshape(-1, int(iota[1]))
    if named := re.search(r"replica_groups=mesh\[([^\]]*)\]([^{]*)\{([^}]*)\}", text):
        sizes = {name: int(size) for name, size in re.findall(r"'(.+?)'=(\d+)", named[1])}
        order = re.search(_ORDER, named[2])
        ids = _ordered(*order.groups()) if order else np.array(_numbers(named[2]) or range(devices))
        members = re.findall(r"'(.+?)'(?::\((\d+)\)(\d+))?", named[3])
        spans = {
            name: (int(before or 1), int(size or sizes[name])) for name, before, size in members
        }
        # Each axis as three: what lies before the member, the member, and the rest.
        shape = [
            n for a in sizes for b, s in [spans.get(a, (1, 1))] for n in (b, s, sizes[a] // b // s)
        ]
        middles = range(1, len(shape), 3)
        return np.moveaxis(ids.reshape(shape), middles, range(-len(sizes), 0)).reshape(
            -1, int(np.prod(shape[1::3]))
        )
    return np.arange(devices)[None]


def _ordered(shape: str, transposed: str | None) -> np.ndarray:
    ids = np.arange(np.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(transposed)) if transposed else ids).ravel()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
