"""What one op or one step of a reshard does. The search and the forecast both add these up."""

from __future__ import annotations

from autopar.cost.machine import Machine
from autopar.exchange.reshard import Step
from autopar.exchange.transfer import Transfer
from autopar.layouts.mesh import MeshShape
from autopar.spmd.graph import Node, local_bytes
from autopar.spmd.placement import Placement, split_axes
from autopar.spmd.site import Site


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


def compute_seconds(node: Node, placement: Placement, machine: Machine) -> float:
    mesh, traits = machine.mesh, node.traits
    if node.role == "argument":  # a copy in and a copy out, each read and written
        value, layout = node.op.results[0], placement.results[0]
        return machine.compute_seconds(
            0, 4 * machine.hardware.compiler.reordered_bytes(value, layout, mesh)
        )
    if traits.aliases or traits.cheap:
        return 0.0
    touched: float = made_bytes(node, placement, mesh)
    if traits.fuses:
        # A fused kernel reads and writes once for all its ops, of which it has about four.
        return machine.compute_seconds(0, 2 * touched / 4)
    operands = zip(node.op.operands, placement.operands, strict=True)
    touched += sum(local_bytes(*pair, mesh) for pair in operands)
    return machine.compute_seconds(local_flops(node, placement, mesh), touched)
