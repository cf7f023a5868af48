"""Follows the order of each sort through a program, and keeps those on which no result depends.

A value is *sorted* if it is some array that does not depend on the order, with its rows taken in
that order; its bounds are that array's. It is a *rank* if it holds each row's place in the order.
Whole numbers that depend on the order in any other way are *spoilt*, and must come to nothing.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jax.interpreters import batching

from autopar.ir.program import Op, Program, Value
from autopar.ir.scan import Scan
from autopar.spmd.graph import Graph
from autopar.spmd.intervals import Interval, is_whole
from autopar.spmd.routing import Groups, Rows, Sort
from autopar.spmd.rule import Port, value_at
from autopar.transforms.experts.counts import counts_keys
from autopar.transforms.experts.facts import Facts, Known, Path
from autopar.transforms.tiling.cuts import Cut, Step, cut_step
from autopar.traversal import reachable


@dataclass(eq=False)
class Order:
    sort: Op
    sizes: dict[Value, None] = field(default_factory=dict)  # that its products take
    taken: dict[Value, Value] = field(default_factory=dict)  # in this order, from these values
    groups: int = 1  # of tokens. Just one, unless the sizes are known to count the keys.
    early: list[Op] | None = None  # otherwise, the later ops that make the sizes
    token_bytes: int = 0  # of the largest array whose rows are taken in this order
    tokens: int = 0  # its rows
    expert_bytes: int = 0  # of the matrices that its products read or make

    @property
    def rows(self) -> int:
        return self.sort.results[0].size


class Tag(NamedTuple):
    kind: Literal["sorted", "rank", "spoilt"]
    order: Order
    path: Path = ()
    dim: int = 0  # of the rows, not counting stacks
    stacks: int = 0

    @property
    def run(self) -> tuple[Order, Path]:
        """Equal for values in the order that one and the same run of the sort gave."""
        return self.order, self.path


class Role(enum.Enum):
    SORT = enum.auto()
    EACH_ROW = enum.auto()  # or a reduction over the rows
    PRODUCT = enum.auto()
    UNSORT = enum.auto()  # writes sorted rows at the order
    INVERT = enum.auto()  # makes the ranks
    BY_RANK = enum.auto()  # reads or writes sorted rows at the ranks
    SAME = enum.auto()  # has the elements of an earlier value
    NUMBER = enum.auto()
    DEAD = enum.auto()


def track_orders(graph: Graph, groups: int, shares: int) -> Tracker:
    """Sorts that fail are left out in the next round, as their tags may have misled others."""
    barred: set[Op] = set()
    while (tracker := Tracker(graph, groups, shares, barred)).failed:
        barred |= {order.sort for order in tracker.failed}
    return tracker


class Tracker:
    def __init__(self, graph: Graph, groups: int, shares: int, barred: set[Op]) -> None:
        self.graph, self.shares, self._barred = graph, shares, barred
        self.facts = Facts(graph, groups)
        self.orders: dict[Op, Order] = {}
        self.failed: set[Order] = set()
        self.tags: dict[Value, Tag] = {}
        self.roles: dict[Op, Role] = {}
        self.steps: dict[Op, Step] = {}
        self._places: dict[Op | Value, tuple[Program, int]] = {}  # of ops and blocks' inputs
        self._written: dict[Value, Value] = {}  # for a spoilt value, the rows put at the order
        self._follow(graph.program)
        self._fail(graph.program.outputs)
        pending = [order for order in self.orders.values() if order not in self.failed]
        self.failed.update(order for order in pending if not self._can_split(order))

    def _tag(self, value: Value) -> Tag | None:
        tag = self.tags.get(value)
        return None if tag is None or tag.order in self.failed else tag

    def _fail(self, values: list[Value]) -> None:
        self.failed.update([tag.order for x in values if (tag := self._tag(x))])

    def _follow(self, block: Program) -> None:
        self._places.update(dict.fromkeys(block.inputs, (block, -1)))
        for at, op in enumerate(block.ops):
            self._places[op] = block, at
            if ports := self.graph.rules.rule_for(op).traits.ports:
                self._cross(op, ports(op))
                continue
            self.facts.learn(op)
            if tags := [tag for x in op.operands if (tag := self._tag(x))]:
                agree = all(tag.run == tags[0].run and not tag.stacks for tag in tags)
                if agree and not op.has_effects and (role := self._role(op, tags[0])):
                    self.roles[op] = role
                    continue
                self._fail(op.operands)
                for y in op.results:
                    self.facts.known.pop(y, None)
            is_sort = isinstance(self.facts.part(op), Sort) and op.results[0].ndim == 1
            if is_sort and op not in self._barred and not op.origin.manual:
                self._start(Order(op))

    def _start(self, order: Order) -> None:
        self.orders[order.sort], self.roles[order.sort] = order, Role.SORT
        for x, y in zip(order.sort.operands, order.sort.results, strict=True):
            self.tags[y], order.taken[y] = Tag("sorted", order), x
            if known := self.facts.of(x):
                self.facts.known[y] = self.facts.rearranged(known, order)

    def _cross(self, op: Op, ports: list[Port]) -> None:
        """Only a scan's operands and stacked results, and a barrier's, keep what they are."""
        is_plain = not op.regions or Scan.of(op)

        def cross(port: Port) -> None:
            sources = [value_at(slot) for slot in port.sources]
            if not is_plain or len(sources) != 1 or len(port.targets) != 1:
                return self._fail(sources)
            (x,), (y,) = sources, port.targets
            more, (home, path) = y.ndim - x.ndim, self.facts.home(x)
            step = (op,) if more else ()
            if y.ndim >= home.ndim:
                self.facts.homes[y] = home, path + step
            if tag := self._tag(x):
                if tag.kind == "spoilt" or tag.stacks + more < 0:
                    return self._fail(sources)
                self.tags[y] = tag._replace(path=tag.path + step, stacks=tag.stacks + more)
            return None

        leaving = [any(owner is not op for owner, _ in port.sources) for port in ports]
        for port in (port for port, late in zip(ports, leaving, strict=True) if not late):
            cross(port)
        for region in op.regions:
            self._follow(region)
        for port in (port for port, late in zip(ports, leaving, strict=True) if late):
            cross(port)

    def _role(self, op: Op, tag: Tag) -> Role | None:
        """Tags the results too. None if they depend on the order."""
        part, tag = self.facts.part(op), tag._replace(kind="sorted", dim=0)
        if isinstance(part, Groups):
            return self._product(op, part, tag)
        if isinstance(part, Sort) and op.results[0].ndim == 1:
            return self._inverse(op, tag)
        if isinstance(part, Rows) and (role := self._indexed(op, part, tag)):
            return role
        if all(own.kind == "sorted" for x in op.operands if (own := self._tag(x))):
            return self._each_row(op, tag)
        if len(op.results) != 1 or not is_whole(op.results[0].dtype) or op.result_pin:
            return None
        (y,), rank = op.results, tag._replace(kind="rank")
        if self.facts.number(y) is not None:
            return Role.NUMBER
        if y in self.facts.same and self._tag(self.facts.same[y]) == rank:
            self.tags[y] = rank
            return Role.SAME
        if y not in self.facts.known:
            return None
        self.tags[y] = tag._replace(kind="spoilt")
        return Role.DEAD

    def _has_rows(self, value: Value, tag: Tag) -> bool:
        """Whether it is sorted along `tag.dim`, as a value is that only repeats one row."""
        if value.shape[tag.dim : tag.dim + 1] != (tag.order.rows,):
            return False
        own = self._tag(value)
        return own == tag if own else self.facts.is_uniform(value, tag.dim)

    def _is_order(self, value: Value, tag: Tag) -> bool:
        return self._tag(value) == tag and self.facts.is_count(value, tag.order.rows)

    def _is_iota(self, value: Value, tag: Tag) -> bool:
        return not self._tag(value) and self.facts.is_count(value, tag.order.rows)

    def _each_row(self, op: Op, tag: Tag) -> Role | None:
        node, rules = self.graph.reader[op, 0].node, self.graph.rules
        at, dim = next((i, own.dim) for i, x in enumerate(op.operands) if (own := self._tag(x)))
        step = cut_step(node, at, Cut(dim), rules)
        if not step or step.size != tag.order.rows or node.traits.stateful:
            return None
        for x, cut in zip(op.operands, step.operands, strict=True):
            if not isinstance(cut, Cut):
                if self._tag(x):
                    return None
            elif not self._has_rows(x, tag._replace(dim=cut.dim)):
                return None
        cuts = {
            y: cut for y, cut in zip(op.results, step.results, strict=True) if isinstance(cut, Cut)
        }
        if any(y.shape[cut.dim] != tag.order.rows for y, cut in cuts.items()):
            return None
        if self.shares > 1:
            adds = all(isinstance(share, Cut) or share == "sum" for share in step.results)
            is_copy = op.primitive is None and (node.traits.aliases or node.traits.boxes)
            if not (adds and (is_copy or op.primitive in batching.fancy_primitive_batchers)):
                return None
        elif None in step.results:
            return None
        self.tags.update((y, tag._replace(dim=cut.dim)) for y, cut in cuts.items())
        self.steps[op] = step
        return Role.EACH_ROW

    def _product(self, op: Op, part: Groups, tag: Tag) -> Role | None:
        (x, y, sizes), (result,) = op.operands, op.results
        home, path = self.facts.home(sizes)
        fits = self._has_rows(y, tag) if part.contracts else not self._tag(y)
        if not (fits and self._has_rows(x, tag)) or self._tag(sizes):
            return None
        if path != tag.path or home.ndim != 1:
            return None
        tag.order.sizes[home] = None
        tag.order.expert_bytes += (result if part.contracts else y).nbytes
        if not part.contracts:
            self.tags[result] = tag
        return Role.PRODUCT

    def _inverse(self, op: Op, tag: Tag) -> Role | None:
        """`argsort(order)`"""
        keys, *others = op.operands
        if not (self._is_order(keys, tag) and len(others) == 1 and self._is_iota(others[0], tag)):
            return None
        return self._ranks(op.results[1], tag)

    def _ranks(self, value: Value, tag: Tag) -> Role:
        self.tags[value] = tag._replace(kind="rank")
        self.facts.known[value] = Known(Interval.of(0, tag.order.rows - 1))
        return Role.INVERT

    def _indexed(self, op: Op, part: Rows, tag: Tag) -> Role | None:
        """The gathers and scatters that do more than treat each row alone."""
        (table, indices, *updates), (y,), order = op.operands, op.results, tag.order
        if not self._tag(table) and table.nbytes > order.token_bytes:
            order.token_bytes, order.tokens = table.nbytes, table.shape[0]
        if self._tag(indices) == tag._replace(kind="rank"):
            if not self._has_rows(table, tag) or any(map(self._tag, updates)):
                return None
            if updates:
                self.tags[y] = tag
            return Role.BY_RANK
        if not self._is_order(indices, tag) or table.shape[0] != order.rows:
            return None
        if part.how == "get" and table in self._written:
            self.facts.same[y] = rows = self._written[table]
            self.facts.homes[y] = self.facts.home(rows)
            return Role.SAME if rows.shape == y.shape else None
        if part.how == "add" or self._tag(table):
            return None
        if part.how == "get":
            order.taken[y] = table
            if known := self.facts.of(table):
                self.facts.known[y] = self.facts.rearranged(known, order)
            return None
        (rows,) = updates
        if self._has_rows(rows, tag):
            return Role.UNSORT
        if self._is_iota(rows, tag):
            return self._ranks(y, tag)
        if self._tag(rows) or not (known := self.facts.of(rows)) or op.result_pin:
            return None
        # The derivative of a scatter numbers the rows, writes the numbers and reads them back.
        self._written[y], self.tags[y] = rows, tag._replace(kind="spoilt")
        self.facts.known[y] = Known(known.interval.overall())
        return Role.DEAD

    def _can_split(self, order: Order) -> bool:
        counts, keys = {sizes.size for sizes in order.sizes}, order.sort.operands[0]
        if len(counts) != 1 or counts.pop() % self.shares:
            return False
        if all(counts_keys(self.facts, sizes, keys, order.taken) for sizes in order.sizes):
            order.groups = 1 if order.rows % self.facts.groups else self.facts.groups
            return order.groups * self.shares > 1
        order.early = self._makers_of_sizes(order) if self.shares > 1 else None
        return order.early is not None

    def _makers_of_sizes(self, order: Order) -> list[Op] | None:
        """None unless they can run before the sort."""
        (block, start), (sizes, *others) = self._places[order.sort], order.sizes
        if others or self._places[sizes.producer or sizes][0] is not block:
            return None

        def later_makers(values: list[Value]) -> list[Op]:
            return [op for x in values if (op := x.producer) and self._places[op][1] >= start]

        makers = list(reachable(later_makers([sizes]), lambda op: later_makers(op.operands)))
        if any(op in self.roles or op.has_effects or op.regions for op in makers):
            return None
        return sorted(makers, key=lambda op: self._places[op][1])
