"""What XLA sends for a function under stock `jax.jit`, beside what autopar would send."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autopar import compat
from autopar.api.parallel import parallelize
from autopar.compiled.hlo import compiled_bytes
from autopar.compiled.inserted import Inserted, inserted
from autopar.errors import AutoparError
from autopar.explain.findings import Collective
from autopar.ir import jax_errors
from autopar.ir.source import short
from autopar.layouts.mesh import MeshShape
from autopar.plan.plan import Plan
from autopar.report import digest
from autopar.report.text import columns, wrapped
from autopar.sizes import format_bytes

_ROWS = 12


@dataclass(frozen=True, repr=False)
class Audit:
    """Bytes are for one device and one call, counted alike in the two compiled programs."""

    collectives: tuple[Inserted, ...]  # XLA's, the largest first
    xla_bytes: int
    autopar_bytes: int
    plan: Plan

    def summary(self) -> dict[str, Any]:
        """Every figure, ready for `json.dumps`."""
        fields = ("kind", "axes", "bytes", "times", "source", "value", "reason")
        planned = digest.collectives(self.plan.collectives)
        return {
            "version": 1,
            "mesh": dict(self.plan.mesh.shape),
            "xla_bytes": self.xla_bytes,
            "autopar_bytes": self.autopar_bytes,
            "xla_collectives": [row._asdict() for row in self.collectives],
            "planned_collectives": [{name: getattr(c, name) for name in fields} for c in planned],
        }

    def __repr__(self) -> str:
        totals = [
            (format_bytes(self.xla_bytes), "under jax.jit"),
            (format_bytes(self.autopar_bytes), "under autopar, with the same shardings"),
        ]
        planned = sorted(digest.collectives(self.plan.collectives), key=lambda row: -row.bytes)
        lines = [
            f"On {MeshShape.of(self.plan.mesh)}, each device sends in one call, as compiled:",
            *columns(totals, right=1),
            *_table("XLA's collectives, with one device's operand", self.collectives),
            *_table("autopar's, as forecast, with the whole value", planned),
        ]
        if self.plan.hardware.platform == "cpu" and _has_narrow_floats(self.plan):
            lines += ["", "XLA for CPU may send 16-bit floats as float32, in both programs."]
        return "\n".join(wrapped(lines))


def _table(title: str, rows: Sequence[Inserted | Collective]) -> list[str]:
    cells = (
        (
            format_bytes(row.bytes),
            f"{row.times}x",
            f"{row.kind}({'+'.join(row.axes)})",
            row.value if isinstance(row, Inserted) else row._parts.type,
            short(row.source) or "?",
            row.op if isinstance(row, Inserted) else f"{row.scope}/{row.op}".lstrip("/"),
        )
        for row in rows[:_ROWS]
    )
    shown = f" (the largest {_ROWS} of {len(rows)})" if rows[_ROWS:] else "" if rows else ": none"
    return ["", title + shown, *columns(cells, right=2)]


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """Compiles a call twice, under `jax.jit` and under autopar's `propagate`. It runs neither.

    `fn` is jitted with its shardings, or else the arguments (arrays or ShapeDtypeStructs) carry
    them. autopar is held to the same shardings for the arguments and the results.
    """
    if not callable(fn) or hasattr(fn, "plan"):
        raise AutoparError(f"audit takes a plain or a jitted function, not a {type(fn).__name__}.")
    traced = (fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)).trace(*args, **kwargs)
    try:
        lowered = traced.lower()
        compiled = lowered.compile()
    except (RuntimeError, ValueError) as error:
        if not jax_errors.lacks_devices(error):
            raise
        raise AutoparError(
            "An audit compiles, so it needs a Mesh of real or fake devices, not an AbstractMesh."
        ) from error
    mesh = _mesh_of((compiled.input_shardings, compiled.output_shardings))
    in_specs, kwarg_specs = _specs(compiled.input_shardings, mesh)
    replay = _replay(traced)
    if len(in_specs) == len(args):  # with no static argument, the names still fit
        functools.update_wrapper(replay, fn, updated=())
    out_specs = _specs(compiled.output_shardings, mesh)
    step = parallelize(replay, mesh, in_specs, kwarg_specs, out_specs, strategy="propagate")
    args, kwargs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lowered.args_info)
    theirs, ours = compiled.as_text(), step.lower(*args, **kwargs).compile().as_text()
    rows = tuple(inserted(theirs, MeshShape.of(mesh)))
    return Audit(rows, compiled_bytes(theirs), compiled_bytes(ours), step.plan(*args, **kwargs))


def _replay(traced: jax.stages.Traced) -> Callable[..., Any]:
    """The traced function, less its static arguments and its jit. It keeps its source lines."""
    jaxpr, constants = compat.open_jaxpr(traced.jaxpr)
    tree = jax.tree.structure(traced.out_info)

    def replay(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs))
        return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, constants, *leaves))

    return replay


def _mesh_of(shardings: Any) -> Mesh:
    for sharding in jax.tree.leaves(shardings):
        if isinstance(mesh := getattr(sharding, "mesh", None), Mesh) and mesh.size > 1:
            return mesh
    raise AutoparError(
        "Nothing in this call lies on a mesh of several devices, so nothing is sent. Give jax.jit "
        "in_shardings, or give the arguments a NamedSharding."
    )


def _specs(shardings: Any, mesh: Mesh) -> Any:
    """A sharding that XLA chose and that has no spec on this mesh is left to autopar."""

    def spec(sharding: Any) -> PartitionSpec | None:
        if isinstance(sharding, NamedSharding) and sharding.mesh.shape == mesh.shape:
            return sharding.spec
        return PartitionSpec() if sharding.is_fully_replicated else None

    return jax.tree.map(spec, shardings)


def _has_narrow_floats(plan: Plan) -> bool:
    values = plan._schedule.graph.made_by
    return any(v.itemsize < 4 and jnp.issubdtype(v.dtype, jnp.floating) for v in values)
