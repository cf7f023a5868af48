"""Turns every distributed value into its local dense one, inside one shard_map.

XLA's own partitioner has nothing left to decide, so the plan's collectives are the program's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from autopar.errors import AutoparError
from autopar.exchange.steps import run_step
from autopar.ir import memory
from autopar.ir.context import as_written, at_line
from autopar.ir.program import Origin, Value
from autopar.ir.promotion import standard_promotion
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.lowering.buckets import run_together
from autopar.lowering.ordering import in_order, needs_order
from autopar.lowering.rings import run_ring
from autopar.schedule.ir import (
    Barrier,
    Block,
    Bucket,
    Buffer,
    Instruction,
    Move,
    Ring,
    Run,
    Schedule,
    moves_of,
)
from autopar.spmd.placement import Placement
from autopar.spmd.rule import OpTraits
from autopar.spmd.signature import Signature
from autopar.spmd.site import Ahead, Site

_NO_FACTORS = Signature((), (), (), ())


def dist2dense(
    schedule: Schedule, mesh: AnyMesh, awaits_inputs: bool = False
) -> Callable[..., list[Array]]:
    """The scheduled program, as a function of its whole inputs. See `in_order` for the option."""
    root, finer = schedule.root, _cut(mesh, schedule.mesh)
    local = functools.partial(_run_block, schedule, root)
    mapped = jax.shard_map(
        in_order(local, awaits_inputs) if needs_order(mesh) else local,
        mesh=finer,
        in_specs=tuple(buffer.layout.spec for buffer in root.inputs),
        out_specs=[buffer.layout.spec for buffer in root.outputs],
        check_vma=False,  # the Layouts track this, partial sums included
    )

    def on_sub_axes(*inputs: Array) -> Any:
        with jax.sharding.use_abstract_mesh(finer.abstract_mesh):
            return mapped(*inputs)

    def run(*inputs: Array) -> list[Array]:
        typed = map(functools.partial(_typed, mesh=mesh), inputs, schedule.seen(root.inputs))
        if finer is mesh:
            return list(mapped(*typed))
        # No type may name an Explicit axis that the finer mesh lacks.
        specs = [_explicit(layout, mesh) for layout in schedule.seen(root.outputs)]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            untyped = jax.sharding.auto_axes(
                on_sub_axes, axes=mesh.explicit_axes, out_sharding=specs
            )
            return list((untyped if mesh.explicit_axes else on_sub_axes)(*typed))

    return run


def _typed(x: Array, layout: Layout, mesh: AnyMesh) -> Array:
    """Over Explicit axes, shard_map wants a value's type to name the layout that it asks for."""
    if not mesh.explicit_axes:
        return x
    typed: Array = jax.sharding.reshard(x, NamedSharding(mesh, _explicit(layout, mesh)))
    return typed


def _explicit(layout: Layout, mesh: AnyMesh) -> PartitionSpec:
    dims = (tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in layout.dims)
    return PartitionSpec(*(axes or None for axes in dims))


def _cut(mesh: AnyMesh, shape: MeshShape) -> AnyMesh:
    """The same devices in the same order, under the schedule's axes."""
    if shape.whole is shape:
        return mesh
    sizes, names, auto = tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape)
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices.reshape(sizes), names, auto)
    return AbstractMesh(sizes, names, auto, abstract_device=mesh.abstract_device)


@standard_promotion()
def _run_block(schedule: Schedule, block: Block, *inputs: Array) -> list[Array]:
    env: dict[Buffer, Any] = dict(zip(block.inputs, inputs, strict=True))
    rings = {id(ring.run): ring for ring in block.rings()}
    for instruction in block.body:
        if not (isinstance(instruction, Move) and instruction.in_ring):
            unit = rings.get(id(instruction), instruction)
            operands = [env[buffer] for buffer in unit.inputs]
            env.update(zip(unit.outputs, _run(schedule, unit, operands), strict=True))
    return [jnp.asarray(env[buffer]) for buffer in block.outputs]


def _run(
    schedule: Schedule, instruction: Instruction | Ring, operands: Sequence[Any]
) -> Sequence[Array]:
    if isinstance(instruction, Ring):
        assert instruction.run.node is not None
        with as_written(instruction.run.op.origin):
            return run_ring(instruction, schedule.site(instruction.run.node), operands)
    if isinstance(instruction, Run):
        with as_written(instruction.op.origin):
            return _run_op(schedule, instruction, operands)
    blocks = [jnp.asarray(operand) for operand in operands]
    if isinstance(instruction, Barrier):
        return list(lax.optimization_barrier(blocks))
    moves = moves_of(instruction)
    first, value = moves[0], moves[0].inputs[0].value
    cause = value.producer if first.step.before.pending else first.wanted_by.node.op
    with at_line(cause.origin if cause else Origin()):
        sent = [memory.moved(block, on_host=False) for block in blocks]  # hosts have no collectives
        if isinstance(instruction, Bucket):
            sent = run_together([move.step for move in moves], sent, schedule.mesh)
        else:
            sent = [run_step(first.step, sent[0], value.shape, schedule.mesh, first.bitwise)]
        return [memory.moved(y, memory.is_on_host(x)) for x, y in zip(blocks, sent, strict=True)]


def _run_op(schedule: Schedule, run: Run, operands: Sequence[Array]) -> Sequence[Array]:
    if run.node:
        site = schedule.site(run.node)
    else:
        layouts = (tuple(buffer.layout for buffer in side) for side in (run.inputs, run.outputs))
        regions = [functools.partial(_run_block, schedule, _rest(r)) for r in run.regions]
        ahead = next((_ahead(schedule, region) for region in run.regions if region.ahead), None)
        site = Site(run.op, _NO_FACTORS, Placement((), *layouts), schedule.mesh, regions, ahead)
    if not (_needs_other_blocks(site) and any(map(memory.is_on_host, operands))):
        return run_locally(site, run.traits, operands)
    results = run_locally(site, run.traits, [memory.moved(x, on_host=False) for x in operands])
    return [memory.moved(y, on_host=True) for y in results]


def _ahead(schedule: Schedule, block: Block) -> Ahead:
    body = block.body[: block.ahead]
    read = {buffer for instruction in body for buffer in instruction.inputs}
    inputs = {at: buffer for at, buffer in enumerate(block.inputs) if buffer in read}
    early = Block(tuple(inputs.values()), body, tuple(block.prefetched))
    return Ahead(list(inputs), functools.partial(_run_block, schedule, early))


def _rest(block: Block) -> Block:
    """What is left of a block that has an early part, with the ends that `Ahead` describes."""
    if not block.ahead:
        return block
    row, body = Buffer(Value((), np.dtype("int32")), Layout(())), []
    for instruction in block.body[block.ahead :]:
        body.append(instruction)
        if (awaited := block.ahead_after) and awaited in instruction.outputs:
            body.append(Barrier((awaited, row), (awaited, row)))
    return Block((*block.inputs, row, *block.prefetched), body, (*block.outputs, row))


def _needs_other_blocks(site: Site) -> bool:
    """Then its code masks or sends, which it cannot do in host memory."""
    splits = (f.split for f in site.signature.factors if site.axes(f.name))
    return any(split.exchange or split.reduction for split in splits)


def run_locally(site: Site, traits: OpTraits, operands: Sequence[Array]) -> Sequence[Array]:
    """One op on one device's blocks. shard_map checks no shapes, and a wrong rule shows there."""
    made = traits.local(site, *operands) if traits.local else site.bind(*operands)
    results = made if isinstance(made, list | tuple) else [made]
    for index, (value, result) in enumerate(zip(site.op.results, results, strict=True)):
        if getattr(result, "shape", ()) != site.result_shape(index):
            raise AutoparError(
                f"{site.op} gives one device a result of shape {result.shape}, but in the layout "
                f"{site.placement.results[index]} its share of {value} is "
                f"{site.result_shape(index)}. The op must take its sizes from its operands, or its "
                "rule must keep that dimension whole."
            )
    return results
