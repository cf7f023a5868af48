"""Host memory: which shardings ask for it, and the op that moves a value there and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from autopar.ir.program import Op, Origin, Program, Value

HOST = "pinned_host"


def asks_for_host(place: Any) -> bool | None:
    """None for a spec, a device or anything else that says nothing of memory."""
    if isinstance(place, jax.memory.Space):
        return bool(place == jax.memory.Space.Host)
    kind = getattr(place, "memory_kind", None)
    return None if kind is None else bool(kind == HOST)


def space(on_host: bool) -> Any:
    return jax.memory.Space.Host if on_host else jax.memory.Space.Device


def is_on_host(x: jax.Array) -> bool:
    return bool(asks_for_host(jax.typeof(x).memory_space))


def moved(x: jax.Array, on_host: bool) -> jax.Array:
    return x if is_on_host(x) == on_host else jax.device_put(x, space(on_host))


def transfer(value: Value, on_host: bool, origin: Origin) -> Op:
    return Op(
        "device_put", [value], [dataclasses.replace(value.like(), on_host=on_host)], {}, origin
    )


def places_its_values(program: Program) -> bool:
    """Whether the function was written with host memory in mind."""
    return any(
        op.name in ("device_put", "compute_on")
        or getattr(op.origin.context.settings, "compute_type", None)
        for op in program.walk()
    )


def place_results(program: Program, on_host: Mapping[int, bool]) -> None:
    """Ends the program with the transfers that put these results in, or out of, host memory."""
    for index, wanted in on_host.items():
        if program.outputs[index].on_host != wanted:
            program.ops.append(transfer(program.outputs[index], wanted, Origin()))
            program.outputs[index] = program.ops[-1].results[0]
