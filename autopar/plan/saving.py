"""Plans as versioned JSON: a fingerprint of the program, and the layout of every value and use."""

from __future__ import annotations

import enum
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from autopar.errors import AutoparError
from autopar.files import write_whole, writing
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.program.ir import Program, Value
from autopar.schedule.holds import with_holds
from autopar.schedule.ir import Schedule
from autopar.spmd.graph import Graph, Node, pin_of
from autopar.spmd.placement import IDLE, Placement, every_placement
from autopar.spmd.rule import Slot

FORMAT, VERSION = "autopar plan", 1
_LARGEST_FILE = 2**28  # bytes


@dataclass(frozen=True, repr=False)
class SavedPlan:
    """A plan apart from its function. Pass it to `parallelize(plan=...)`."""

    _content: Mapping[str, Any]

    @property
    def wire_bytes(self) -> int:
        return int(self._content["forecast"]["wire_bytes"])

    @property
    def peak_bytes(self) -> int:
        return int(self._content["forecast"]["peak_bytes"])

    @property
    def step_seconds(self) -> float:
        return float(self._content["forecast"]["step_seconds"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes beside the target and renames, so a failure leaves an older file whole."""
        header = {"format": FORMAT, "version": VERSION, "checksum": _checksum(self._content)}
        with writing(f"the plan to {path}"):
            write_whole(path, json.dumps({**header, **self._content}).encode() + b"\n")

    def __repr__(self) -> str:
        return f"<saved plan for the mesh {saved_mesh(self)}>"


def load_plan(path: str | os.PathLike[str]) -> SavedPlan:
    """Reads what `Plan.save` wrote."""
    try:
        if Path(path).stat().st_size > _LARGEST_FILE:
            raise AutoparError(f"{path} is not a plan: it is larger than 256 MiB.")
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise AutoparError(f"Cannot read the plan {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise AutoparError(f"{path} is damaged: it is not JSON ({error}). Plan again.") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise AutoparError(f"{path} is not a plan. Plan.save(path) writes one.")
    if (version := content.pop("version", None)) != VERSION:
        raise AutoparError(
            f"{path} has plan format version {version!r}, and this autopar reads version "
            f"{VERSION}. Upgrade autopar, or plan again."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise AutoparError(f"{path} is damaged: it does not match its checksum. Plan again.")
    return SavedPlan(content)


def record(schedule: Schedule, about: Mapping[str, Any]) -> SavedPlan:
    """`about` has the strategy, hardware, op_specs and forecasts."""
    graph, numbers = schedule.graph, dict[Layout, int]()
    made = [schedule.made(value) for value in _values(graph.program)]
    needed = [schedule.needed(graph.reader[slot]) for slot in _slots(graph.program)]
    content = {
        "mesh": list(graph.mesh.items()),
        **about,
        "inputs": [repr(value) for value in graph.program.inputs],
        "holds": graph.saves_memory,
        "program": fingerprint(graph.program),
        "made": [numbers.setdefault(layout, len(numbers)) for layout in made],
        "needed": [numbers.setdefault(layout, len(numbers)) for layout in needed],
        "layouts": [{"dims": layout.dims, "partial": layout.partial} for layout in numbers],
    }
    return SavedPlan(json.loads(json.dumps(content)))


def decisions_digest(saved: SavedPlan) -> str:
    """Equal on two hosts if and only if they would run the same per-device program."""
    return _digest(
        {key: saved._content[key] for key in ("mesh", "program", "made", "needed", "layouts")}
    )


def saved_mesh(saved: SavedPlan) -> MeshShape:
    return MeshShape(dict(saved._content["mesh"]))


def saved_setting(saved: SavedPlan, name: str) -> Any:
    return saved._content[name]


def encode_specs(specs: Mapping[str, Any]) -> list[Any]:
    def entries(spec: Any) -> list[Any]:
        spec = getattr(spec, "spec", spec)
        return [{} if spec[i] is PartitionSpec.UNCONSTRAINED else spec[i] for i in range(len(spec))]

    return [[pattern, entries(spec)] for pattern, spec in specs.items() if spec is not None]


def decode_specs(encoded: list[Any]) -> dict[str, PartitionSpec]:
    def entry(axes: Any) -> Any:
        if axes == {}:
            return PartitionSpec.UNCONSTRAINED
        return tuple(axes) if isinstance(axes, list) else axes

    return {pattern: PartitionSpec(*map(entry, entries)) for pattern, entries in encoded}


def restore(saved: SavedPlan, graph: Graph) -> tuple[Graph, list[Placement]]:
    content = saved._content
    if saved_mesh(saved) != graph.mesh:
        raise AutoparError(
            f"The plan is for the mesh {saved_mesh(saved)}, not {graph.mesh}. "
            "Plan again for this mesh."
        )
    for was, value in zip(content["inputs"], graph.program.inputs, strict=False):
        if was != repr(value):
            raise AutoparError(
                f"The plan is for another program: {value.name} was {was}, and is now {value}. "
                "Plan again for these arguments."
            )
    graph = with_holds(graph) if content["holds"] else graph
    if content["program"] != fingerprint(graph.program):
        raise AutoparError(
            "The plan is for another program: the function, its static arguments, the rules or the "
            "version of JAX have changed what is traced. Plan again."
        )
    layouts = [
        Layout(map(tuple, row["dims"]), row["partial"].items()) for row in content["layouts"]
    ]
    made = dict(zip(_values(graph.program), content["made"], strict=True))
    uses = (graph.reader[slot] for slot in _slots(graph.program))
    needed = dict(zip(uses, content["needed"], strict=True))
    found: dict[object, Placement] = {}
    chosen = []
    for node in graph.nodes:
        operands = tuple(layouts[needed[node, at]] for at in range(len(node.op.operands)))  # type: ignore[index]
        key = (node.kind, operands, tuple(layouts[made[value]] for value in node.op.results))
        if key not in found:
            found[key] = _placement(graph, node, *key[1:])
        chosen.append(found[key])
    return graph, chosen


def _placement(
    graph: Graph, node: Node, operands: tuple[Layout, ...], results: tuple[Layout, ...]
) -> Placement:
    """The layouts are trusted only if the op's rule, as it is today, gives exactly them."""
    signature, layouts = node.signature, (*operands, *results)
    _check_pin(graph, node, operands, results)
    passes = range(len(signature.factors), len(signature.factors) + len(signature.linear))
    roles = {axis: {IDLE, *passes} for axis in graph.mesh.axes}
    for layout, dims in zip(layouts, (*signature.operands, *signature.results), strict=True):
        for axes, factors in zip(layout.dims, dims, strict=True):
            for axis in axes:
                roles[axis] = (roles[axis] | set(factors)) - {IDLE, *passes}
    for placement in every_placement(
        signature, graph.mesh, {a: sorted(r) for a, r in roles.items()}
    ):
        if (placement.operands, placement.results) == (operands, results):
            return placement
    raise AutoparError(
        f"The plan does not fit {node.op}: its rule, or the donation of an argument, does not "
        f"allow the layouts {operands} -> {results}. Plan again."
    )


def _check_pin(
    graph: Graph, node: Node, operands: tuple[Layout, ...], results: tuple[Layout, ...]
) -> None:
    """A plan may pass over a pin only if the op's rule cannot meet it."""
    if not (pinned := pin_of(node)):
        return
    pin, allows = pinned[0], node.traits.allows

    def under_pin(operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> Layout:
        return operands[0] if node.op.operand_pin else results[0]

    if not pin.admits(layout := under_pin(operands, results)) and any(
        pin.admits(under_pin(p.operands, p.results)) and (not allows or allows(graph.site(node, p)))
        for p in every_placement(node.signature, graph.mesh)
    ):
        raise AutoparError(
            f"The plan has the layout {layout} where {pin.origin} asks for {pin.layout}. "
            "Drop that pin, or plan again."
        )


def _values(program: Program) -> Iterator[Value]:
    for block in program.blocks():
        yield from block.inputs
        yield from (value for op in block.ops for value in op.results)


def _slots(program: Program) -> Iterator[Slot]:
    for block in program.blocks():
        yield from ((op, at) for op in block.ops for at in range(len(op.operands)))
        yield from ((block, at) for at in range(len(block.outputs)))


def fingerprint(program: Program) -> str:
    """Of the ops, their types, plain parameters and wiring; not of lines, scopes or names."""
    numbers = {value: number for number, value in enumerate(_values(program))}
    rows: list[Any] = [list(map(repr, numbers))]
    for block in program.blocks():
        for op in block.ops:
            params = sorted(
                (name, plain) for name, v in op.params.items() if (plain := _plain(v)) is not None
            )
            rows.append([op.name, params, [numbers[value] for value in op.operands]])
        rows.append([numbers[value] for value in block.outputs])
    return _digest(rows)


def _plain(param: Any) -> Any:
    """A parameter as JSON, or None if it has no form that is the same in every process."""
    if isinstance(param, tuple | list):
        return [_plain(item) for item in param]
    if isinstance(param, enum.Enum):
        return param.name
    if isinstance(param, str):
        return param
    if isinstance(param, int | float | complex | np.generic) or getattr(param, "shape", None) == ():
        return (
            None
            if isinstance(param, np.dtype) or "key" in str(getattr(param, "dtype", ""))
            else repr(np.asarray(param).item())
        )
    return None


def _checksum(content: Any) -> str:
    """The same for 1.0 and 1, since other tools that format JSON write one for the other."""
    return _digest(json.loads(json.dumps(content), parse_int=float))


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
