"""Plans as versioned JSON: a fingerprint of the program, and the layout of every value and use."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.sharding import PartitionSpec

from autopar.cost.hardware import Hardware
from autopar.cost.migrations import upgraded_hardware
from autopar.errors import AutoparError
from autopar.files import write_whole, writing
from autopar.ir.numbering import constant_ops, numbered_values
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.plan import configs
from autopar.plan.fingerprint import digest, fingerprint, slots_of
from autopar.plan.schema import fault_in
from autopar.schedule.ir import Schedule
from autopar.transforms.base import Transform
from autopar.transforms.offload import OffloadState

FORMAT, VERSION = "autopar plan", 3
_LARGEST_FILE = 2**28  # bytes


@dataclass(frozen=True, repr=False)
class SavedPlan:
    """A plan apart from its function. Pass it to `parallelize(plan=...)`."""

    _content: Mapping[str, Any]

    @property
    def _version(self) -> int:
        return VERSION if "transforms" in self._content else 2 if "traced" in self._content else 1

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
        with writing(f"the plan to {path}"):
            write_whole(path, to_bytes(self))

    def __repr__(self) -> str:
        return f"<saved plan for the mesh {saved_mesh(self)}>"


def load_plan(path: str | os.PathLike[str]) -> SavedPlan:
    """Reads what `Plan.save` wrote."""
    try:
        if Path(path).stat().st_size > _LARGEST_FILE:
            raise AutoparError(f"{path} is not a plan: it is larger than 256 MiB.")
        return from_bytes(Path(path).read_bytes(), path)
    except OSError as error:
        raise AutoparError(f"Cannot read the plan {path}: {error.strerror}.") from error


def to_bytes(saved: SavedPlan) -> bytes:
    header = {"format": FORMAT, "version": saved._version, "checksum": _checksum(saved._content)}
    return json.dumps({**header, **saved._content}).encode() + b"\n"


def from_bytes(text: bytes, path: object) -> SavedPlan:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AutoparError(f"{path} is damaged: it is not JSON ({error}). Plan again.") from error
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise AutoparError(f"{path} is not a plan. Plan.save(path) writes one.")
    if (version := content.pop("version", None)) not in range(1, VERSION + 1):
        raise AutoparError(
            f"{path} has plan format version {version!r}, and this autopar reads up to "
            f"version {VERSION}. Upgrade autopar, or plan again."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise AutoparError(f"{path} is damaged: it does not match its checksum. Plan again.")
    if fault := fault_in(content, version):
        raise AutoparError(f"{path} is damaged: {fault}. Plan again.")
    return SavedPlan(content)


def record(
    schedule: Schedule, transforms: Sequence[Transform], about: Mapping[str, Any]
) -> SavedPlan:
    """`about` has the strategy, hardware, op_specs, forecasts and traced fingerprint."""
    graph, root, numbers = schedule.graph, schedule.root, dict[Layout, int]()
    constants = constant_ops(graph.program)
    made = [schedule.made(value) for value in numbered_values(graph.program, constants)]
    needed = [schedule.needed(graph.reader[slot]) for slot in slots_of(graph.program, constants)]
    content = {
        "mesh": list(graph.mesh.whole.items()),
        **about,
        "inputs": [repr(value) for value in graph.program.inputs],
        "transforms": list(map(configs.encode, transforms)),
        "program": fingerprint(graph.program),
        "made": [numbers.setdefault(layout, len(numbers)) for layout in made],
        "needed": [numbers.setdefault(layout, len(numbers)) for layout in needed],
        "arguments": [numbers.setdefault(x, len(numbers)) for x in schedule.seen(root.inputs)],
        "results": [numbers.setdefault(x, len(numbers)) for x in schedule.seen(root.outputs)],
        "layouts": [{"dims": layout.dims, "partial": layout.partial} for layout in numbers],
    }
    return SavedPlan(json.loads(json.dumps(content)))


def saved_mesh(saved: SavedPlan) -> MeshShape:
    return MeshShape(dict(saved._content["mesh"]))


def saved_hardware(saved: SavedPlan) -> Hardware:
    return Hardware.from_json(upgraded_hardware(saved._content["hardware"], saved._version))


def offloaded_arguments(saved: SavedPlan) -> tuple[int, ...]:
    transforms = map(configs.decode, saved._content.get("transforms", ()))
    return next((x.arguments for x in transforms if isinstance(x, OffloadState)), ())


def decisions_of(saved: SavedPlan) -> list[Any]:
    """All that decides the program, without the forecasts and the settings that led to it."""
    return [saved._content[x] for x in ("mesh", "program", "made", "needed", "layouts")]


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


def _checksum(content: Any) -> str:
    """The same for 1.0 and 1, since other tools that format JSON write one for the other."""
    return digest(json.loads(json.dumps(content), parse_int=float))
