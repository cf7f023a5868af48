"""Keeps plans beside JAX's persistent compilation cache, so that a restart does not search again.

An entry's name is a digest of all that the search reads, and the search is deterministic. So a host
that has the entry gets the very plan that the others find.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import warnings
from pathlib import Path
from typing import Any

import jax

from autopar import rules
from autopar.analysis.structure import structure
from autopar.cost.machine import Machine
from autopar.errors import AutoparError, AutoparWarning
from autopar.files import write_whole
from autopar.ir.program import Op
from autopar.plan import saving
from autopar.plan.fingerprint import digest, plain_params
from autopar.planner.plan import Goal
from autopar.spmd.graph import Graph, pin_of

FOLDER = "autopar-plans"


class Entry:
    """Where the plan for one problem is kept."""

    def __init__(self, folder: str, key: str) -> None:
        self._is_remote = "://" in folder
        # JAX reaches a bucket through etils too, so it is installed wherever one is in use.
        place = importlib.import_module("etils.epath").Path if self._is_remote else Path
        self._path = place(folder) / FOLDER / f"{key}.json"

    @classmethod
    def of(cls, graph: Graph, machine: Machine, goal: Goal) -> Entry | None:
        """None unless JAX's cache is on."""
        folder = jax.config.values["jax_compilation_cache_dir"]
        is_on = folder and jax.config.values["jax_enable_compilation_cache"]
        return cls(str(folder), _key(graph, machine, goal)) if is_on else None

    def read(self) -> saving.SavedPlan | None:
        """None if it is missing or damaged."""
        with contextlib.suppress(OSError, AutoparError):
            return saving.from_bytes(self._path.read_bytes(), self._path)
        return None

    def write(self, saved: saving.SavedPlan) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_remote:  # where an object appears whole or not at all
                self._path.write_bytes(saving.to_bytes(saved))
            else:
                write_whole(self._path, saving.to_bytes(saved))
        except OSError as error:
            warnings.warn(
                f"Cannot keep the plan in {self._path.parent}: {error.strerror or error}. A "
                "restart will search again. Make jax_compilation_cache_dir writable.",
                AutoparWarning,
                stacklevel=2,
            )


def _key(graph: Graph, machine: Machine, goal: Goal) -> str:
    def of_op(op: Op) -> Any:
        at = op.origin
        place = at.source, at.helper, at.scope, at.backward, at.recomputed, at.divergent
        return op.name, plain_params(op), place, sorted(at.manual), op.has_effects

    kinds = {node.kind: node for node in graph.nodes}.values()
    return digest(
        [
            structure(graph.program, of_op, lambda x: (repr(x), x.on_host)),
            [(repr(node.signature), node.is_fallback) for node in kinds],
            [(node.index, repr(pin[0].dims)) for node in graph.nodes if (pin := pin_of(node))],
            [sorted(graph.boundary.donated.items()), sorted(graph.boundary.updated.items())],
            [sorted(graph.boundary.movable), [node.iterations for node in graph.nodes]],
            [machine.hardware.to_json(), repr(machine.compiler), machine.islands.tolist()],
            [str(graph.mesh), repr(goal), _software()],
        ]
    )


@functools.cache
def _software() -> list[str]:
    """The source itself, since an editable install keeps its version while it changes."""
    folders = Path(__file__).parents[1], Path(rules.__file__).parent
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    own = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return [own, *map(importlib.metadata.version, ("jax", "jaxlib", "numpy", "scipy", "highspy"))]
