"""States a graph's choices and costs as arrays for the solver, and reads its answer back."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autopar import solver, thresholds
from autopar.cost.hidden import exposed_shares
from autopar.ir.program import Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.planner.layouts.candidates import Candidates, Move, Options, axis_orders
from autopar.planner.layouts.folding import fold
from autopar.planner.layouts.roles import Roles
from autopar.solver.problem import Costs
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import Choice, Placement
from autopar.transforms.pipeline.schedule import pipeline_of
from autopar.transforms.pipeline.stacks import sent_once

# How many of an array (numbered through operands, then results) of a node pay the price of memory.
Held = Mapping[tuple[Node, int], float]


class Member(NamedTuple):
    """The nodes of one kind that share one decision."""

    decision: int
    kind: int


class Terminal(NamedTuple):
    member: Member
    array: int


class Link(NamedTuple):
    """A value, from where it is made to where it is needed."""

    source: Terminal
    sharing: tuple[Terminal, ...]  # these may share one reshard
    alone: tuple[Terminal, ...]
    nbytes: int
    iterations: float
    exposed: float  # the share of its reshards' cost that counts


@dataclass(frozen=True)
class Answer:
    choices: tuple[Choice, ...]  # for each decision
    cost: float


class Search:
    def __init__(
        self, graph: Graph, roles: Sequence[Roles], candidates: Candidates, exact: bool
    ) -> None:
        """Unless it is `exact`, like nodes share one decision."""
        self.graph, self.candidates, self.exact = graph, candidates, exact
        self._orders = axis_orders(graph, self.exact)
        decisions = range(len(graph.nodes)) if self.exact else fold(graph, roles)
        self._member = [Member(d, n.kind) for d, n in zip(decisions, graph.nodes, strict=True)]
        self._example: dict[Member, Node] = {}
        self._runs: defaultdict[Member, float] = defaultdict(float)
        self._leaders: list[Node] = []
        for member, node in zip(self._member, graph.nodes, strict=True):
            self._example.setdefault(member, node)
            self._runs[member] += node.iterations
            if member.decision == len(self._leaders):
                self._leaders.append(node)
        self._roles = [roles[node.index] for node in self._leaders]
        self._links, self._moves = self._count_links(overlaps=False), self._moves_of(())

    def under(self, overlaps: bool, merged: tuple[Axes, ...]) -> Search:
        """The same decisions, with reshards that may hide behind compute, or with merged axes."""
        other = copy.copy(self)
        other._links = self._count_links(overlaps) if overlaps else self._links
        other._moves = self._moves_of(merged)
        return other

    @property
    def moves_all_axes(self) -> bool:
        return len(self._moves) == 1

    def cost(self, answer: Answer) -> float:
        problem = self._problem([(choice,) for choice in answer.choices])
        return problem.energy(solver.minimise(problem))

    def solve(
        self,
        priced: Held | None = None,
        price: float = 0.0,
        start: Answer | None = None,
        barred: tuple[Value, set[Layout]] | None = None,
    ) -> Answer:
        """The cheapest answer when each byte of `priced` memory costs `price`, and if possible
        one in which a `barred` value is made in none of those layouts."""
        groups, tolerance = self._moves, thresholds.CLOSE_ENOUGH
        if self.exact:  # a price is only a guide, and proving the optimum under it can take minutes
            tolerance = thresholds.SWEEP_GAIN if price else 0.0
        best, energy, unimproved = start, math.inf, 0
        for move in groups * (1 if start or len(groups) == 1 else thresholds.SWEEPS):
            held = best.choices if best and len(groups) > 1 else [None] * len(self._leaders)
            domains = [
                self.candidates.choices(node, roles, move, choice)
                for node, roles, choice in zip(self._leaders, self._roles, held, strict=True)
            ]
            if barred:
                self._bar(domains, *barred)
            if any(
                old is not None and old not in new for old, new in zip(held, domains, strict=True)
            ):
                energy = math.inf  # the last answer left a required axis idle, so it sets no bar
            problem, weights = self._problem(domains), self._weights(domains, priced or {})
            plain = dict(problem.costs)
            problem.costs.update({d: plain[d] + price * weight for d, weight in weights.items()})
            labels = solver.minimise(problem, tolerance)
            found = problem.energy(labels)
            unimproved = unimproved + 1 if found > energy * (1 - thresholds.SWEEP_GAIN) else 0
            if found < energy:
                problem.costs.update(plain)
                best, energy = self._answer(domains, labels, problem), found
            if unimproved == len(groups) - 1:
                break
        assert best is not None
        return best

    def _bar(self, domains: list[tuple[Choice, ...]], value: Value, layouts: set[Layout]) -> None:
        node, position = self.graph.made_by[value]
        member = self._member[node.index]
        choices = domains[member.decision]
        made = self._options(member, choices).layouts[len(node.op.operands) + position]
        others = tuple(
            choice for choice, own in zip(choices, made, strict=True) if own not in layouts
        )
        domains[member.decision] = others or choices

    def blend(self, a: Answer, b: Answer, priced: Held, budget: float) -> Answer | None:
        """The cheapest mixture of two answers that holds at most `budget` of `priced` memory."""
        domains = [tuple(dict.fromkeys(pair)) for pair in zip(a.choices, b.choices, strict=True)]
        problem = self._problem(domains)
        weights = {i: np.zeros_like(costs) for i, costs in problem.costs.items()}
        labels = solver.minimise_within(problem, weights | self._weights(domains, priced), budget)
        return None if labels is None else self._answer(domains, labels, problem)

    def held(self, answer: Answer, priced: Held) -> float:
        weights = self._weights([(choice,) for choice in answer.choices], priced)
        return float(sum(weight[0] for weight in weights.values()))

    def placements(self, answer: Answer) -> list[Placement]:
        chosen = {
            member: self._options(member, (answer.choices[member.decision],)).placements[0]
            for member in self._example
        }
        return [chosen[member] for member in self._member]

    def _answer(
        self,
        domains: Sequence[Sequence[Choice]],
        labels: Mapping[int, int],
        problem: solver.Problem,
    ) -> Answer:
        choices = tuple(domain[labels[self._variable(d)]] for d, domain in enumerate(domains))
        return Answer(choices, problem.energy(labels))

    def _variable(self, decision: int) -> int:
        """Numbered in program order, with room after each for the relays of its results."""
        return decision << 32

    def _count_links(self, overlaps: bool) -> Counter[Link]:
        graph, member = self.graph, self._member
        exposed = exposed_shares(graph, self.candidates.objective.machine) if overlaps else {}
        if not graph.saves_memory and pipeline_of(graph.program):
            exposed |= dict.fromkeys(sent_once(graph), thresholds.EVERY_TICK)
        # Devices that send nothing else in a vmapped loop need not agree on its end.
        batched = (op for op in graph.program.walk() if "_batched" in op.params)
        exposed = exposed | {op.regions[0].outputs[0]: 0.0 for op in batched}
        # Like values of like layers are counted first, and become one Link.
        like: Counter[tuple[Any, ...]] = Counter(
            (
                (member[maker.index], len(maker.op.operands) + position),
                frozenset(
                    [
                        (member[x.index], at, x.stays_split and maker.role != "op")
                        for x, at in graph.used_by[value]
                    ]
                ),
                (value.nbytes, graph.iterations_of[value], exposed.get(value, 1.0)),
            )
            for value, (maker, position) in graph.made_by.items()
        )
        links: Counter[Link] = Counter()
        for (source, users, sizes), count in like.items():
            sharing, alone = (
                tuple(sorted(Terminal(who, at) for who, at, own in users if own == is_alone))
                for is_alone in (False, True)
            )
            links[Link(Terminal(*source), sharing, alone, *sizes)] = count
        return links

    def _moves_of(self, merged: tuple[Axes, ...]) -> list[Move]:
        mesh = self.graph.mesh
        whole = {axis: mesh.parts(axes) for axes in merged for axis in mesh.parts(axes)}
        groups = list(dict.fromkeys(whole.get(axis, (axis,)) for axis in mesh.axes))
        sizes = (
            math.prod(len(allowed[axes[0]]) for axes in groups)
            for allowed in (dict(roles.allowed) for roles in self._roles)
        )
        is_small = len(groups) <= thresholds.MOST_AXES
        if len(groups) <= 2 or (
            is_small and sum(n**2 for n in sizes) <= thresholds.ALL_AXES_AT_ONCE
        ):
            turns = [groups]
        elif len(groups) > thresholds.PAIRED_AXES:
            turns = [[axes] for axes in groups]
        else:  # each moves with its two neighbours in a ring, so work grows only with their number
            ring = sorted(groups, key=lambda axes: -mesh.ways(axes))
            pairs = [sorted((ring[at - 1], axes), key=groups.index) for at, axes in enumerate(ring)]
            turns = [*pairs[1::2], *pairs[2::2], pairs[0]]
        return [Move(tuple(turn), self._orders) for turn in turns]

    def _options(self, member: Member, domain: tuple[Choice, ...]) -> Options:
        return self.candidates.options(self._example[member], domain)

    def _weights(self, domains: Sequence[tuple[Choice, ...]], priced: Held) -> dict[int, Costs]:
        counts: dict[Terminal, float] = {}
        for (node, array), count in priced.items():
            terminal = Terminal(self._member[node.index], array)
            counts[terminal] = counts.get(terminal, 0) + count
        weights: dict[int, Costs] = {}
        stored_bytes = self.candidates.objective.machine.hardware.compiler.stored_bytes
        for (member, array), count in counts.items():
            op, variable = self._example[member].op, self._variable(member.decision)
            value = (*op.operands, *op.results)[array]
            layouts = self._options(member, domains[member.decision]).layouts[array]
            held = np.array(
                [stored_bytes(value, layout, self.graph.mesh) for layout in layouts], float
            )
            weights[variable] = weights.get(variable, 0) + count * held
        return weights

    def _problem(self, domains: Sequence[tuple[Choice, ...]]) -> solver.Problem:
        problem, variable = solver.Problem(), self._variable
        options = {
            member: self._options(member, domains[member.decision]) for member in self._example
        }
        for decision, domain in enumerate(domains):
            problem.add_variable(variable(decision), np.zeros(len(domain)))
        for member, runs in self._runs.items():
            problem.costs[variable(member.decision)] += runs * options[member].costs

        def end(terminal: Terminal) -> tuple[int, tuple[Layout, ...]]:
            member, array = terminal
            return variable(member.decision), options[member].layouts[array]

        numbers = itertools.count(1)
        for link, count in self._links.items():
            source = end(link.source)
            if len(source[1]) == 1 and not source[1][0].used_axes:
                continue  # a whole value can be cut to any layout for nothing
            sharing = [user for user in dict.fromkeys(map(end, link.sharing)) if user != source]
            pairs = [(source, end(terminal)) for terminal in link.alone]
            if len(sharing) > 1:
                # Users that want the same layout pay for it once, by drawing on one relay. In an
                # exact search the relays form a chain, so that later users can share another.
                layouts = tuple(dict.fromkeys(itertools.chain(source[1], *(u[1] for u in sharing))))
                chained = self.exact and len(sharing) > 3
                relay = source
                for users in [[user] for user in sharing] if chained else [sharing]:
                    earlier, relay = relay, (source[0] + next(numbers), layouts)
                    problem.add_variable(relay[0], np.zeros(len(layouts)))
                    pairs += [(earlier, relay), *((relay, user) for user in users)]
            else:
                pairs += [(source, user) for user in sharing]
            weight = count * link.exposed
            for (i, sources), (j, targets) in pairs:
                table = self.candidates.objective.of_reshards(
                    sources, targets, link.nbytes, link.iterations
                )
                problem.add_table(i, j, table * weight if weight != 1 else table)
        return problem


def long_lived(graph: Graph) -> Held:
    """What is held for much of the step: arguments, scans' stacks, and residuals."""
    held = {}
    for value, (maker, position) in graph.made_by.items():
        op, users = maker.op, graph.used_by[value]
        is_stack = maker.role == "port" and value.ndim > op.operands[0].ndim
        is_early = op.origin.is_forward and value.producer is not None and not maker.traits.cheap
        is_residual = is_early and any(user.op.origin.backward for user, _ in users)
        is_read = any(user.traits.reads_row and not at for user, at in users)
        is_kept = (
            maker.traits.is_residual or is_read or (maker.traits.writes_row and op.origin.backward)
        )
        if maker.role == "argument" or is_stack or is_residual or is_kept:
            held[maker, len(op.operands) + position] = 1.0
    return held
