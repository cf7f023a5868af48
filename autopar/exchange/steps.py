"""The per-device code for each step of a reshard."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from autopar.exchange import device
from autopar.exchange.delivery import deliver
from autopar.exchange.reshard import Step, permute_route
from autopar.layouts.layout import Shape
from autopar.layouts.mesh import MeshShape


def run_step(step: Step, x: Array, shape: Shape, mesh: MeshShape, bitwise: bool = False) -> Array:
    """`x` is this device's block of a value whose whole shape is `shape`.

    A `bitwise` step completes a sum in which each element has one term, and keeps that term's bits.
    """
    if not x.size:
        return jnp.zeros(step.after.local_shape(shape, mesh), x.dtype)
    changed = [d for d, axes in enumerate(step.before.dims) if axes != step.after.dims[d]]
    match step.kind:
        case "slice":
            return device.own_part(x, step.axes, changed[0])
        case "own":
            return x
        case "mask":
            return device.keep_where(device.is_first(step.axes), x)
        case "all-reduce" | "reduce-scatter" if bitwise:
            return device.pool(x, step.axes, *changed)
        case "all-reduce":
            return device.all_reduce(x, step.axes, step.before.partial[step.axes[0]])
        case "reduce-scatter":
            return device.reduce_scatter(x, step.axes, changed[0])
        case "all-gather":
            return device.all_gather(x, step.axes, changed[0])
        case "all-to-all":
            return device.on_data(lambda data: _all_to_all(step, data, mesh), x)
        case "collective-permute":
            background = jnp.zeros(step.after.local_shape(shape, mesh), x.dtype)
            return deliver(permute_route(step, shape, mesh), [x], [background])[0]


def _all_to_all(step: Step, x: Array, mesh: MeshShape) -> Array:
    """Cuts a dimension off for each arriving axis, swaps those, and glues them where they left."""
    extra = ((),) * (x.ndim - len(step.before.dims))  # a key's own integers

    def labels(dims: tuple[tuple[str, ...], ...]) -> list[str | int]:
        found: list[str | int] = []
        for dim, axes in enumerate(dims + extra):
            found += [*(axis for axis in axes if axis in step.axes), dim]
        return found

    def ways(axes: tuple[str, ...]) -> int:
        return mesh.ways(tuple(axis for axis in axes if axis in step.axes))

    rest = [size // ways(axes) for size, axes in zip(x.shape, step.after.dims + extra, strict=True)]
    cut, glued = labels(step.after.dims), labels(step.before.dims)
    leading: list[str | int] = [*step.axes, *range(x.ndim)]
    x = x.reshape([rest[label] if isinstance(label, int) else mesh[label] for label in cut])
    x = x.transpose([cut.index(label) for label in leading])
    x = device.all_to_all(x.reshape(-1, *rest), step.axes, 0, 0).reshape(x.shape)
    x = x.transpose([leading.index(label) for label in glued])
    return x.reshape([n * ways(a) for n, a in zip(rest, step.before.dims + extra, strict=True)])
