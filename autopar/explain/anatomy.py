"""Tells a step's weights from its batch and its optimizer's state, by how it uses them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from autopar.analysis.dimensions import Dim, ends_of, factors_at, flood, places_of
from autopar.cost.memory import Held, Usage
from autopar.explain.pieces import micro_batch_loops
from autopar.ir.program import Value
from autopar.spmd.graph import End, Graph
from autopar.spmd.routing import COLLECT, DISPATCH
from autopar.traversal import reachable

Role = Literal["weights", "optimizer state", "batch", "K/V cache", "inputs"]

_MORE_WORK = 1.5  # for a dimension that no argument has to be the batch
_ALWAYS_LISTED = ("weights", "optimizer state", "gradients", "activations")


class Anatomy:
    """Dimensions that ops tie together are one *extent*, such as the batch or the MLP's width."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._extents = graph, dict[Dim, Dim]()
        # Not a loop's ports: one over micro-batches has the forward pass in it too.
        backward = [n.op for n in graph.nodes if n.role == "op" and n.op.origin.backward]
        self.trains = bool(backward)
        needed = [x for op in backward for x in op.operands] or graph.program.outputs
        self._used = set(reachable(needed, self._sources))
        # Not the count of a loop that has both passes in it.
        made = (y for op in backward if op.operands for y in op.results if y.ndim)
        self._late = set(reachable(made, self._sequels))
        heavy = (node for node in graph.nodes if node.signature.flops and node.op.origin.is_forward)
        self.matmuls = [node for node in heavy if self._late.isdisjoint(node.op.operands)]

    def extent(self, value: Value, dim: int) -> Dim:
        if (value, dim) not in self._extents:
            tied = flood(self.graph, [(value, dim)], _keeps_its_meaning)
            self._extents.update(dict.fromkeys(tied, (value, dim)))
        return self._extents[value, dim]

    def extents(self, value: Value) -> list[Dim]:
        return [self.extent(value, dim) for dim in range(value.ndim)]

    @functools.cached_property
    def batch(self) -> Dim | None:
        """The dimension that most of the work carries through to its results. It is one of the
        arguments', unless the function makes its own batch, as a sampler does."""
        work: Counter[Dim] = Counter()
        # A table of rotary angles is no work on the arguments, and would tip a tie to the sequence.
        of_arguments = set(reachable(self.graph.program.inputs, self._sequels))
        dense = [n for n in self.matmuls if not n.traits.routing] or self.matmuls
        for node in (n for n in dense if n.op.results[0] in of_arguments):
            factors, flops = node.signature.factors, round(node.signature.flops * node.iterations)
            summed = {
                self.extent(value, dim)
                for at, factor in enumerate(factors)
                for end, value, dim in (places_of(node, at) if factor.split.reduction else ())
                if factors_at(end, dim)[0] == at
            }
            work.update(dict.fromkeys(set(self.extents(node.op.results[0])) - summed, flops))
        made = next(iter(work.most_common(1)), None)
        # In micro-batches of one row, no matmul has the batch: the loop runs through it.
        loops = micro_batch_loops(self.graph.program)
        stacks = (x for loop in loops for x in loop.operands.xs)
        work.update({self.extent(x, 0): work.total() for x in stacks})
        dims = [(x, dim) for x in self.graph.program.inputs for dim in range(x.ndim)]
        best = max(dims, key=lambda at: (work[self.extent(*at)], -at[1]), default=None)
        carried = work[self.extent(*best)] if best else 0
        if made and made[1] > _MORE_WORK * carried:
            return made[0]
        return best if carried else None

    @functools.cached_property
    def roles(self) -> dict[Value, Role]:
        """Of the arguments."""
        inputs = self.graph.program.inputs
        return {x: "K/V cache" if x in self._cache else self._role(x) for x in inputs}

    def _role(self, x: Value) -> Role:
        """Whatever the gradients do not need belongs to the optimizer."""
        if not self.matmuls:
            return "inputs"
        if self.has_batch(x):
            return "batch"
        if self.trains and x not in self._used:
            return "optimizer state"
        is_number = getattr(x.dtype, "kind", "u") in "fVc" or x.itemsize == 1
        return "weights" if is_number else "batch"

    @property
    def has_one_row(self) -> bool:
        """Then what looks like the batch is that row's sequence."""
        return self.batch is not None and self.batch[0].shape[: self.batch[1]] == (1,)

    def has_batch(self, value: Value) -> bool:
        return self.batch is not None and self.extent(*self.batch) in self.extents(value)

    def arguments(self, role: Role) -> list[Value]:
        return [x for x, own in self.roles.items() if own == role]

    @functools.cached_property
    def tokens(self) -> tuple[int, int] | None:
        """Rows and tokens in a row, if the batch has the look of token ids."""
        ids = (x for x in self.arguments("batch") if getattr(x.dtype, "kind", "") in "iu")
        shapes = Counter(x.shape for x in ids if x.ndim == 2 and self.has_batch(x))
        return next(((rows, length) for (rows, length), _ in shapes.most_common(1)), None)

    def is_weight(self, value: Value) -> bool:
        """A weight, or a cast or a slice of one."""
        return value in self._of_weights

    def is_gradient(self, value: Value) -> bool:
        """Of a weight, or what an optimizer makes of it."""
        is_late = value in self._late and value in self._of_data
        return is_late and self.data_extents.isdisjoint(self.extents(value))

    def memory(self, usage: Usage) -> dict[str, int]:
        """The peak, by what it is for."""
        sizes: Counter[str] = Counter(dict.fromkeys(_ALWAYS_LISTED, 0))
        for held in usage.at_peak:
            sizes[self._held_as(held)] += held.bytes
        return dict(sizes)

    def _held_as(self, held: Held) -> str:
        value = held.buffer.value
        if held.kind == "arguments":
            return self.roles[value]
        if value in self._cache:
            return "K/V cache"
        if held.kind in ("results", "compiler's copies"):
            return "gradients" if self.is_gradient(value) and held.kind == "results" else held.kind
        if self.is_weight(value):
            return "copies of weights"
        return "gradients" if self.is_gradient(value) else "activations"

    @functools.cached_property
    def _cache(self) -> set[Value]:
        """Arrays that get a few rows written into them, and that attention then reads."""
        graph = self.graph

        def alike(x: Value) -> Iterator[Value]:
            """Across the edges of loops, and as it is sliced, turned or written into."""
            for node, _ in ends_of(graph, x):
                moves = node.traits.moves_data or node.role == "port" or node.traits.overwrites
                ends = (*node.op.operands[: None if node.role == "port" else 1], *node.op.results)
                if moves and x in ends and not node.traits.pointwise:
                    yield from (y for y in ends if y.ndim >= 3)

        def is_attended(x: Value) -> bool:
            readers = (node for y in reachable([x], self._copies) for node, _ in graph.used_by[y])
            heavy = [node for node in readers if node.signature.flops]
            return bool(heavy) and not any(self.is_weight(y) for n in heavy for y in n.op.operands)

        writes = (n.op for n in graph.nodes if n.traits.overwrites and n.op.origin.is_forward)
        written = (op.results[0] for op in writes if op.results[0].ndim >= 3)
        return set(reachable(filter(is_attended, written), alike))

    def _copies(self, value: Value) -> Iterator[Value]:
        users = (node for node, _ in self.graph.used_by[value] if node.role != "argument")
        return (y for n in users if n.traits.moves_data or n.traits.aliases for y in n.op.results)

    @functools.cached_property
    def _of_data(self) -> set[Value]:
        return set(reachable(self._data, self._sequels))

    @functools.cached_property
    def _data(self) -> list[Value]:
        given = list(filter(self.has_batch, self.graph.program.inputs))
        return given or ([self.batch[0]] if self.batch else [])

    @functools.cached_property
    def _of_weights(self) -> set[Value]:
        weights = (x for x in self.graph.program.inputs if self._role(x) == "weights")
        found = set(reachable(weights, self._sequels)) - self._of_data
        return {x for x in found if not self.has_batch(x)}

    @functools.cached_property
    def data_extents(self) -> set[Dim]:
        """The batch and the sequence: those of the data that no matmul's weight has."""
        weights = (x for node in self.matmuls for x in node.op.operands if self.is_weight(x))
        own = {extent for x in weights for extent in self.extents(x)}
        return {extent for x in self._data for extent in self.extents(x)} - own

    def _sources(self, value: Value) -> Iterable[Value]:
        maker = self.graph.made_by[value].node
        return () if maker.role == "argument" else maker.op.operands

    def _sequels(self, value: Value) -> Iterable[Value]:
        users = (user for user, _ in self.graph.used_by[value] if user.role != "argument")
        return (y for user in users for y in user.op.results)


def _keeps_its_meaning(end: End, dim: int, factor: int) -> bool:
    """Where rows go to their experts, the tokens' devices become the experts'."""
    is_exchange = end.node.op.name in (DISPATCH, COLLECT)
    return not (is_exchange and end.node.signature.factors[factor].split.exchange)
