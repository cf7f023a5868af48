"""What one op or one step of a reshard does. The search and the forecast both add these up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from autopar.cost.hardware import Hardware
from autopar.cost.machine import Machine
from autopar.exchange.reshard import Step
from autopar.exchange.transfer import Transfer
from autopar.ir.program import Op
from autopar.layouts.mesh import MeshShape
from autopar.spmd.graph import Node, local_bytes
from autopar.spmd.placement import Placement, split_axes, whole_placement
from autopar.spmd.routing import UNTOUCHED
from autopar.spmd.rule import KernelUse
from autopar.spmd.site import Site

_FULL = (lax.Precision.HIGHEST, lax.DotAlgorithmPreset.F32_F32_F32)
# A product too thin for the matrix unit runs on the vector unit, at about this share of the rate.
_VECTOR_SHARE = 1 / 64
_STACK_PASSES = 3  # over a row of a stack: XLA copies it in, and it is read again later


def copied_share(step: Step, mesh: MeshShape) -> float:
    """How much of a value is transposed in memory, since collectives want their dimension first."""
    if step.kind in ("all-gather", "reduce-scatter") and step.before.dims[0] == step.after.dims[0]:
        return 1 / min(mesh.ways(step.before.split_axes), mesh.ways(step.after.split_axes))
    return 0.0


def exchanged(node: Node, site: Site) -> list[Transfer]:
    return node.traits.exchange(site) if node.traits.exchange else []


def local_flops(node: Node, placement: Placement, mesh: MeshShape) -> float:
    return node.signature.flops / mesh.ways(split_axes(node.signature, placement.choice))


def made_bytes(node: Node, placement: Placement, mesh: MeshShape) -> int:
    results = zip(node.op.results, placement.results, strict=True)
    return sum(local_bytes(value, layout, mesh) for value, layout in results)


def host_bytes(node: Node, placement: Placement, mesh: MeshShape) -> int:
    """What it copies between a device and its host."""
    op = node.op
    crosses = node.traits.changes_memory and op.operands[0].on_host != op.results[0].on_host
    return made_bytes(node, placement, mesh) if crosses else 0


def _stack_bytes(node: Node, placement: Placement, mesh: MeshShape) -> int:
    """What a scan moves by stacking a value. A gradient is written by the kernel that casts it."""
    op = node.op
    if not op.results or op.results[0].ndim <= op.operands[0].ndim or op.results[0].on_host:
        return 0
    return (1 if op.origin.backward else _STACK_PASSES) * made_bytes(node, placement, mesh)


def stack_seconds(size: float, machine: Machine) -> float:
    """Of keeping so many bytes of a forward pass in a stack."""
    return machine.compute_seconds(0, _STACK_PASSES * size)


def compute_seconds(node: Node, placement: Placement, machine: Machine) -> float:
    mesh, traits = machine.mesh, node.traits
    if node.role == "argument":  # a copy in and a copy out, each read and written
        value, layout = node.op.results[0], placement.results[0]
        return machine.compute_seconds(
            0, 4 * machine.hardware.compiler.reordered_bytes(value, layout, mesh)
        )
    if node.role == "port":
        return machine.compute_seconds(0, _stack_bytes(node, placement, mesh))
    if copied := host_bytes(node, placement, mesh):  # which the loop that carries it copies too
        return machine.compute_seconds(0, 2 * copied)
    if traits.aliases or traits.cheap or traits.reads_row or UNTOUCHED in node.op.params:
        return 0.0
    if traits.writes_row:  # a sum is read and written
        row = local_bytes(node.op.operands[1], placement.operands[1], mesh)
        return machine.compute_seconds(0, (2 if traits.addends else _STACK_PASSES) * row)
    if traits.fuses:
        # A fused kernel reads and writes once for all its ops, of which it has about four.
        return machine.compute_seconds(0, 2 * made_bytes(node, placement, mesh) / 4)
    sizes = _local_sizes(node, placement, mesh)
    if node.in_place:
        sizes[0], sizes[-1] = 0, max(sizes[1:-1])
    elif traits.moves_data:  # a lookup reads only the rows that it gives
        sizes[0] = min(sizes[0], sizes[-1])
    return kernel_seconds(node, placement, local_flops(node, placement, mesh), sizes, machine)


def whole_seconds(node: Node, machine: Machine) -> float:
    """On one device."""
    return compute_seconds(node, whole_placement(node.signature, machine.mesh), machine)


def seconds_in_pieces(
    node: Node, placement: Placement, machine: Machine, operand: int, pieces: int
) -> float:
    """Of a matmul that runs once for each piece of one operand, and makes a piece of its result."""
    sizes = _local_sizes(node, placement, machine.mesh)
    sizes[operand] //= pieces
    sizes[-1] //= pieces
    flops = local_flops(node, placement, machine.mesh) / pieces
    return pieces * kernel_seconds(node, placement, flops, sizes, machine)


def fused_seconds(op: Op, flops: float, machine: Machine, attends: bool = True) -> float:
    """Of a fused kernel that does so much arithmetic on operands like this op's."""
    hardware = machine.hardware
    share = hardware.attention_share if attends else hardware.matmul_share
    return machine.compute_seconds(flops / (share * _speed(op, hardware)), 0)


def _local_sizes(node: Node, placement: Placement, mesh: MeshShape) -> list[int]:
    """The elements that it touches of each operand, and then of each result."""
    values, layouts = node.op.operands + node.op.results, placement.operands + placement.results
    sizes = [x.size // mesh.ways(own.split_axes) for x, own in zip(values, layouts, strict=True)]
    if not node.traits.in_use:
        return sizes
    return [round(n * share) for n, share in zip(sizes, node.traits.in_use(node.op), strict=True)]


def kernel_use(node: Node, placement: Placement, machine: Machine) -> KernelUse:
    """For an op that has a choice of kernels, the one that this hardware gets."""
    assert node.traits.kernel
    site, hardware = Site(node.op, node.signature, placement, machine.mesh), machine.hardware
    return node.traits.kernel(site, hardware.platform, hardware.name, None)


def kernel_seconds(
    node: Node, placement: Placement, flops: float, sizes: Sequence[int], machine: Machine
) -> float:
    """Of an op, or of a piece of it that has so many FLOPs and elements."""
    values = node.op.operands + node.op.results
    touched = sum(size * value.itemsize for size, value in zip(sizes, values, strict=True))
    if not flops:
        return machine.compute_seconds(0, touched)
    hardware = machine.hardware
    share = hardware.attention_share if node.traits.attends else hardware.matmul_share
    share *= _speed(node.op, hardware) * _filled(node, sizes, flops, hardware)
    use = kernel_use(node, placement, machine) if node.traits.kernel else KernelUse("")
    steps = machine.compute_seconds(0, use.moved_bytes) + use.launches * hardware.matmul_latency
    own = machine.compute_seconds(flops * use.slowdown / share, touched) + hardware.matmul_latency
    return own + (steps and steps * flops / local_flops(node, placement, machine.mesh))


def _speed(op: Op, hardware: Hardware) -> float:
    """Of an op's arithmetic, against bfloat16's. The wider of its two factors decides."""
    dtype = max((value.dtype for value in op.operands[:2]), key=lambda dtype: dtype.itemsize)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if dtype.itemsize == 1:
        return hardware.fp8_speed if is_float else hardware.int8_speed
    if dtype.itemsize == 2 and is_float:
        return 1.0
    asked = jax.tree.leaves(op.params.get("precision"))
    is_full = dtype.itemsize > 4 or not is_float or any(precision in _FULL for precision in asked)
    return hardware.highest_speed if is_full else hardware.float32_speed


def _filled(node: Node, sizes: Sequence[int], flops: float, hardware: Hardware) -> float:
    """The share of the matrix units' work that is on data and not on padding."""
    op = node.op

    def of_tiles(side: int) -> float:
        return side / (side + -side % hardware.matmul_tile) if side else 1.0

    if node.traits.attends:  # each of its products has one side as short as a head is wide
        return of_tiles(op.operands[0].shape[-1])
    sizes = [max(size, 1) for size in (*sizes[:2], sizes[len(op.operands)])]
    # Each element of an array is used as often as the side that the array lacks is long.
    tiles = math.prod(of_tiles(round(flops / 2 / size)) for size in sizes)
    # The last wave is half empty on average. With less work than that, kernels cut it finer.
    waves = max(sizes[-1] / (sizes[-1] + hardware.matmul_wave / 2), 0.5)
    return max(tiles * waves, _VECTOR_SHARE)
