"""States a graph's choices and costs as arrays for the solver, and reads its answer back."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autopar import solver
from autopar.effort import EFFORT
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import Axes
from autopar.passes.pipelining.stacks import sent_once
from autopar.search.candidates import Candidates, Options
from autopar.search.folding import fold
from autopar.search.hiding import exposed_shares
from autopar.search.roles import Roles
from autopar.solver.problem import Costs
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import Choice, Placement

# How many of an array (numbered through operands, then results) of a node hold scarce memory.
Scarce = Mapping[tuple[Node, int], float]
# A pipeline sends weights and gradients once a step, unless memory leaves it no other way. So doing
# that in every tick counts so many times over.
_EVERY_TICK = 100.0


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
    trips: float
    exposed: float  # the share of its reshards' cost that counts


@dataclass(frozen=True)
class Answer:
    choices: tuple[Choice, ...]  # for each decision
    cost: float


class Search:
    def __init__(self, graph: Graph, roles: Sequence[Roles], candidates: Candidates) -> None:
        self.graph, self.candidates = graph, candidates
        decisions = range(len(graph.nodes)) if candidates.exact else fold(graph, roles)
        self._member = [Member(d, n.kind) for d, n in zip(decisions, graph.nodes, strict=True)]
        self._example: dict[Member, Node] = {}
        self._runs: defaultdict[Member, float] = defaultdict(float)
        self._leaders: list[Node] = []
        for member, node in zip(self._member, graph.nodes, strict=True):
            self._example.setdefault(member, node)
            self._runs[member] += node.trips
            if member.decision == len(self._leaders):
                self._leaders.append(node)
        self._roles = [roles[node.index] for node in self._leaders]
        self._links = self._count_links()
        self._most_relays = sum(len(link.sharing) for link in self._links)

    def solve(
        self, scarce: Scarce | None = None, price: float = 0.0, start: Answer | None = None
    ) -> Answer:
        """The cheapest answer when each byte of `scarce` memory costs `price`."""
        groups, exact = self._axis_groups(), self.candidates.exact
        best, energy, unimproved = start, math.inf, 0
        for axes in groups * (1 if start or len(groups) == 1 else EFFORT.sweeps):
            held = best.choices if best and len(groups) > 1 else [None] * len(self._leaders)
            domains = [
                self.candidates.choices(node, roles, axes, choice)
                for node, roles, choice in zip(self._leaders, self._roles, held, strict=True)
            ]
            if any(
                old is not None and old not in new for old, new in zip(held, domains, strict=True)
            ):
                energy = math.inf  # the last answer left a required axis idle, so it sets no bar
            problem, weights = self._problem(domains), self._weights(domains, scarce or {})
            plain = dict(problem.costs)
            problem.costs.update({d: plain[d] + price * weight for d, weight in weights.items()})
            labels = solver.minimise(problem, 0.0 if exact else EFFORT.close_enough)
            found = problem.energy(labels)
            unimproved = unimproved + 1 if found > energy * (1 - EFFORT.sweep_gain) else 0
            if found < energy:
                problem.costs.update(plain)
                best, energy = self._answer(domains, labels, problem), found
            if unimproved == len(groups) - 1:
                break
        assert best is not None
        return best

    def blend(self, a: Answer, b: Answer, scarce: Scarce, budget: float) -> Answer | None:
        """The cheapest mixture of two answers that holds at most `budget` of `scarce` memory."""
        domains = [tuple(dict.fromkeys(pair)) for pair in zip(a.choices, b.choices, strict=True)]
        problem = self._problem(domains)
        weights = {i: np.zeros_like(costs) for i, costs in problem.costs.items()}
        labels = solver.minimise_within(problem, weights | self._weights(domains, scarce), budget)
        return None if labels is None else self._answer(domains, labels, problem)

    def held(self, answer: Answer, scarce: Scarce) -> float:
        weights = self._weights([(choice,) for choice in answer.choices], scarce)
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
        return decision * (self._most_relays + 1)

    def _count_links(self) -> Counter[Link]:
        links: Counter[Link] = Counter()
        objective = self.candidates.objective
        exposed = exposed_shares(self.graph, objective.machine) if objective.hides else {}
        if not self.graph.saves_memory:
            exposed |= dict.fromkeys(sent_once(self.graph), _EVERY_TICK)
        for value, (maker, position) in self.graph.made_by.items():
            source = Terminal(self._member[maker.index], len(maker.op.operands) + position)
            sharing: set[Terminal] = set()
            alone: set[Terminal] = set()
            for user, at in self.graph.used_by[value]:
                own = user.stays_split and maker.role != "op"
                (alone if own else sharing).add(Terminal(self._member[user.index], at))
            trips = self.graph.trips_of[value]
            users = tuple(sorted(sharing)), tuple(sorted(alone))
            links[Link(source, *users, value.nbytes, trips, exposed.get(value, 1.0))] += 1
        return links

    def _axis_groups(self) -> list[Axes]:
        axes = self.graph.mesh.axes
        sizes = (math.prod(len(allowed) for _, allowed in roles.allowed) for roles in self._roles)
        entries = sum(size**2 for size in sizes)
        if len(axes) <= 2 or (len(axes) <= EFFORT.most_axes and entries <= EFFORT.all_axes_at_once):
            return [axes]
        if len(axes) > EFFORT.paired_axes:
            return [(axis,) for axis in axes]
        # Each axis moves with its two neighbours in a ring, so work grows only with their number.
        ring = sorted(axes, key=lambda axis: -self.graph.mesh[axis])
        pairs = [(ring[at - 1], axis) for at, axis in enumerate(ring)]
        return [*pairs[1::2], *pairs[2::2], pairs[0]]

    def _options(self, member: Member, domain: tuple[Choice, ...]) -> Options:
        return self.candidates.options(self._example[member], domain)

    def _weights(self, domains: Sequence[tuple[Choice, ...]], scarce: Scarce) -> dict[int, Costs]:
        counts: dict[Terminal, float] = {}
        for (node, array), count in scarce.items():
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
                chained = self.candidates.exact and len(sharing) > 3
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
                    sources, targets, link.nbytes, link.trips
                )
                problem.add_table(i, j, table * weight if weight != 1 else table)
        return problem
