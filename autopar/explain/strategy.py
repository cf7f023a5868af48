"""Names what each mesh axis does, and what each collective is for, in the field's words."""

from __future__ import annotations

import functools
from collections import defaultdict

from autopar.explain.anatomy import Anatomy, Role
from autopar.explain.pieces import pieces
from autopar.schedule.ir import Move, Run, Schedule
from autopar.spmd.graph import Node
from autopar.spmd.placement import IDLE
from autopar.spmd.routing import COLLECT, DISPATCH
from autopar.transforms.pipeline.schedule import pipeline_of

DATA, ZERO, FSDP = "data-parallel", "ZeRO-1 data-parallel", "FSDP"
TENSOR, EXPERT = "tensor-parallel", "expert-parallel"
# The sequence is split through the layers, or as in Megatron only between them.
CONTEXT, SEQUENCE = "context-parallel", "sequence-parallel"
PIPELINE, MANUAL, SPLIT, REPLICATED = "pipeline", "a shard_map", "split", "replicated"
RESHARD = "a change of layout"

_OF_EXPERTS = {DISPATCH: "sends tokens to their experts", COLLECT: "brings the results back"}
_WORTH_NAMING = 0.25  # of the work, for an axis's second use


class Strategy:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.anatomy = schedule, Anatomy(schedule.graph)
        self.table = pipeline_of(schedule.graph.program)

    @functools.cached_property
    def uses(self) -> dict[str, list[str]]:
        """For each axis, its main use first."""
        return {axis: self._uses_of(axis) for axis in self.schedule.mesh.axes}

    @functools.cached_property
    def name(self) -> str:
        mesh, alike = self.schedule.mesh, dict[str, list[str]]()
        for axis, uses in self.uses.items():
            both = " and ".join(uses).replace("-parallel and", "- and", uses[-1].count("-parallel"))
            alike.setdefault(both, []).append(axis)
        parts = []
        for use, axes in alike.items():
            is_whole = set(mesh.parts(mesh.wholes(axes))) == set(axes)
            names = "+".join(map(str, mesh.wholes(axes) if is_whole else axes))
            parts.append(f"{use} over {names} ({mesh.ways(tuple(axes))})")
        count = pieces(self.schedule).micro_batches * (self.table.microbatches if self.table else 1)
        parts += [f"{count} micro-batches"] * (count > 1)
        return ", ".join(parts if mesh.axes else ["one device", *parts])

    def purpose(self, sender: Move | Run, axes: tuple[str, ...]) -> str:
        uses = {use for axis in axes for use in self.uses.get(axis, ())}
        value = sender.inputs[0].value if sender.inputs else None
        kind = sender.step.kind if isinstance(sender, Move) else None
        if value is None or not value.ndim:
            return "a total over devices, such as the loss"
        if isinstance(sender, Run) and sender.op.name in _OF_EXPERTS:
            return f"expert parallelism: {_OF_EXPERTS[sender.op.name]}"
        is_sum = kind in ("all-reduce", "reduce-scatter")
        if self.anatomy.is_weight(value) and not is_sum:
            if PIPELINE in uses and kind != "all-gather":
                return "pipeline: deals the layers to their stages"
            return "FSDP: gathers weights" if kind == "all-gather" else "moves weights to their use"
        if self.anatomy.is_gradient(value) and self.anatomy.batch:
            if is_sum:
                return f"{'FSDP' if FSDP in uses else 'data parallelism'}: sums gradients"
            if kind == "all-gather" and uses & {ZERO, DATA, FSDP}:
                return "ZeRO: gathers the updated weights"
            return "moves gradients to their weights"
        if PIPELINE in uses:
            return "pipeline: passes micro-batches on"
        if EXPERT in uses and not (TENSOR in uses and is_sum):
            return "expert parallelism: exchanges tokens"
        if TENSOR in uses:
            does = "sums partial products" if is_sum else "exchanges activations"
            return f"tensor parallelism: {does}"
        if CONTEXT in uses:
            return "context parallelism: exchanges activations"
        if isinstance(sender, Run):
            return f"{sender.op.name} works across devices"
        return "sums partial results" if is_sum else RESHARD

    def _uses_of(self, axis: str) -> list[str]:
        if self.table and axis == self.table.axis:
            return [PIPELINE]
        work: dict[str, float] = defaultdict(float)
        with_weights: dict[str, float] = defaultdict(float)
        for node in self.anatomy.matmuls:
            flops = node.signature.flops * node.iterations
            work[use := self._use_at(node, axis)] += flops
            with_weights[use] += flops * any(map(self.anatomy.is_weight, node.op.operands))
        if with_weights[TENSOR] < _WORTH_NAMING * sum(with_weights.values()):
            work.pop(TENSOR, None)  # attention may be split by heads under any strategy
        if not work:
            placed = (x for p in self.schedule.placements for x in p.results)
            return [SPLIT if any(axis in layout.split_axes for layout in placed) else REPLICATED]
        first, *others = sorted(work, key=lambda use: -work[use])
        uses = [first, *(use for use in others if work[use] >= _WORTH_NAMING * sum(work.values()))]
        if uses == [TENSOR] and self._scatters_the_sequence(axis):
            uses.append(SEQUENCE)
        kind = self._kind_of_data_parallel(axis)
        if uses == [CONTEXT] and kind == FSDP:
            uses.append(DATA)
        return [kind if use == DATA else use for use in uses[:2]]

    def _use_at(self, node: Node, axis: str) -> str:
        anatomy, placement = self.anatomy, self.schedule.placements[node.index]
        if axis in node.op.origin.manual:
            return MANUAL
        if not IDLE < (factor := placement.role(axis)) < len(node.signature.factors):
            return REPLICATED
        arrays = zip(node.op.operands, node.signature.operands, strict=True)
        dims = [(x, d) for x, own in arrays for d, factors in enumerate(own) if factor in factors]
        if any(anatomy.is_weight(x) for x, _ in dims):
            in_result = any(factor in factors for factors in node.signature.results[0])
            return EXPERT if len(dims) > 1 and in_result else TENSOR
        extents = {anatomy.extent(*dim) for dim in dims}
        if anatomy.batch and anatomy.extent(*anatomy.batch) in extents:
            # A pipeline's micro-batch of one row has no other dimension than its sequence.
            is_sequence = anatomy.has_one_row or (
                self.table and anatomy.tokens and anatomy.batch[1]
            )
            return CONTEXT if is_sequence else DATA
        has_weight = any(map(anatomy.is_weight, node.op.operands))
        if extents & anatomy.data_extents:
            return CONTEXT
        return DATA if has_weight else TENSOR  # tokens that were sorted, or attention's heads

    def _kind_of_data_parallel(self, axis: str) -> str:
        def is_split(role: Role) -> bool:
            own = self.anatomy.arguments(role)
            split = (x.nbytes for x in own if axis in self.schedule.made(x).split_axes)
            return 2 * sum(split) > sum(x.nbytes for x in own)

        return FSDP if is_split("weights") else ZERO if is_split("optimizer state") else DATA

    def _scatters_the_sequence(self, axis: str) -> bool:
        """As Megatron does between its layers."""
        anatomy = self.anatomy
        steps = ((move.step, move.inputs[0].value) for move, _ in self.schedule.moves())
        sequence = anatomy.data_extents - {anatomy.batch and anatomy.extent(*anatomy.batch)}
        return any(
            step.kind == "reduce-scatter" and anatomy.extent(x, dim) in sequence
            for step, x in steps
            if axis in step.axes and (dim := step.after.dim_of(axis)) is not None
        )
