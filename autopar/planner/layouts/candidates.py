"""The choices that are open to each kind of node, and what each costs. Everything is cached."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from autopar import thresholds
from autopar.cost.objectives import Objective
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.planner.layouts.roles import Roles
from autopar.solver.problem import Costs
from autopar.spmd.graph import Graph, Node, pin_of
from autopar.spmd.placement import IDLE, Choice, Placement, every_placement, place, split_axes
from autopar.spmd.site import Site
from autopar.transforms.pipeline.schedule import pipeline_of


class Options(NamedTuple):
    placements: tuple[Placement, ...]
    costs: Costs
    layouts: tuple[tuple[Layout, ...], ...]  # for each array of the node, in each placement


class Move(NamedTuple):
    """What one round of the search may change."""

    groups: tuple[Axes, ...]  # the axes of each take one role together
    orders: tuple[Axes, ...]  # in which axes may share a dimension


class Candidates:
    """They serve every graph on one mesh, since like graphs number their kinds the same."""

    def __init__(self, objective: Objective) -> None:
        self.mesh, self.objective = objective.mesh, objective
        self._listed: dict[object, tuple[Choice, ...]] = {}
        self._options: dict[object, Options] = {}
        self._priced: dict[tuple[int, Choice], tuple[Placement, float] | None] = {}

    def choices(
        self, node: Node, roles: Roles, move: Move, current: Choice | None
    ) -> tuple[Choice, ...]:
        """The valid choices in which only the moving axes have other roles than in `current`.

        `current` is one of them, unless it leaves idle a required axis that the others use.
        """
        held = tuple(
            (axis, slot)
            for slot, axes in enumerate(current or ())
            for axis in axes
            if not any(axis in group for group in move.groups)
        )
        if (listed := self._listed.get(key := (node.kind, roles, move, held))) is None:
            found = self._pinned(node, roles) or self._valid(
                node, self._all(node, roles, move, held)
            )
            used = [_required_in_use(node, roles, choice) for choice in found]
            most = max(used, default=0)
            listed = self._listed[key] = tuple(
                c for c, n in zip(found, used, strict=True) if n == most
            )
        if current is None or current in listed:
            return listed
        least = _required_in_use(node, roles, listed[0]) if listed else 0
        return (*listed, current) if _required_in_use(node, roles, current) >= least else listed

    def options(self, node: Node, choices: tuple[Choice, ...]) -> Options:
        key = (node.kind, choices)
        if (options := self._options.get(key)) is None:
            priced = [self._price(node, choice) for choice in choices]
            chosen, costs = zip(*filter(None, priced), strict=True)
            assert len(chosen) == len(choices), (
                f"{node.op} cannot follow the ops that it shares with"
            )
            layouts = tuple(zip(*(p.operands + p.results for p in chosen), strict=True))
            self._options[key] = options = Options(chosen, np.array(costs), layouts)
        return options

    def _all(
        self, node: Node, roles: Roles, move: Move, held: Sequence[tuple[str, int]]
    ) -> Iterable[Choice]:
        factors, slots = len(node.signature.factors), _slots(node)
        allowed = dict(roles.allowed)
        free = [
            [
                [(a, role) for a in axes]
                for role in allowed[axes[0]]
                if all(role in allowed[a] for a in axes)
            ]
            for axes in move.groups
        ]
        found: dict[Choice, None] = {}
        for assigned in itertools.product(*free):
            role_of = dict(itertools.chain(held, *assigned))
            sharing: list[dict[Axes, None]] = [{(): None}] * slots
            for slot in set(role_of.values()) - {IDLE}:
                orders = move.orders if slot < factors else [self.mesh.axes]
                sharing[slot] = {
                    tuple(a for a in o if role_of.get(a) == slot): None for o in orders
                }
            found.update(dict.fromkeys(itertools.product(*sharing)))
        return found

    def _valid(self, node: Node, choices: Iterable[Choice]) -> list[Choice]:
        return [choice for choice in choices if self._price(node, choice)]

    def _pinned(self, node: Node, roles: Roles) -> list[Choice]:
        """Empty without a pin, or if the rule cannot meet it (the reshard after it then does)."""
        if not (pinned := pin_of(node)):
            return []
        pin, dims = pinned
        where = {f: axes for axes, factors in zip(pin.dims, dims, strict=True) for f in factors}
        narrowed = {
            axis: [f for f, axes in where.items() if axes and axis in axes]
            or [role for role in allowed if where.get(role) is None or axis == pin.silent_on]
            for axis, allowed in roles.allowed
        }
        admitted = (
            p.choice
            for p in every_placement(node.signature, self.mesh, narrowed)
            if pin.admits(p.operands[0] if node.op.operand_pin else p.results[0])
        )
        return self._valid(node, admitted)

    def _price(self, node: Node, choice: Choice) -> tuple[Placement, float] | None:
        key = (node.kind, choice)
        if key not in self._priced:
            # Ops that share a decision pass no sums, but differ in their slots for them.
            slots, allows = _slots(node), node.traits.allows
            placement = place(node.signature, (*choice, *[()] * slots)[:slots], self.mesh)
            site = placement and Site(node.op, node.signature, placement, self.mesh)
            self._priced[key] = None
            if site and (allows is None or allows(site)):
                self._priced[key] = site.placement, self.objective.of_node(node, site)
        return self._priced[key]


def _required_in_use(node: Node, roles: Roles, choice: Choice) -> int:
    return len({*split_axes(node.signature, choice)} & {*roles.required})


def _slots(node: Node) -> int:
    return len(node.signature.factors) + len(node.signature.linear)


def axis_orders(graph: Graph, exact: bool) -> tuple[Axes, ...]:
    """The orders in which axes may share a dimension: all, or else the mesh's and the pins'.

    The others multiply the choices, and most only mirror one of these.
    """
    axes = graph.mesh.axes
    if exact and len(axes) <= thresholds.MOST_AXES:
        return tuple(itertools.permutations(axes))
    unusual = (d for pin in graph.pins() for d in pin.layout.dims if d != graph.mesh.ordered(d))
    orders = [axes, *((*d, *(a for a in axes if a not in d)) for d in unusual)]
    if table := pipeline_of(graph.program):  # so a batch is gathered from the stages as it lies
        orders += [tuple(sorted(order, key=table.axis.__eq__)) for order in orders]
    return tuple(dict.fromkeys(orders))
