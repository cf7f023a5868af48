"""The model as a tree of its name scopes, with what each mesh axis does in each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from autopar.cost.prices import compute_seconds
from autopar.explain.diagnosis import scope_of
from autopar.explain.findings import Loss
from autopar.report import digest
from autopar.report.digest import PlanView
from autopar.report.markup import Content, Markup, Palette, table, tag
from autopar.report.names import merged, skeleton
from autopar.report.screen import blame
from autopar.sizes import format_bytes, format_seconds
from autopar.spmd.graph import Node
from autopar.spmd.placement import split_axes

_MOST_OPS = 300  # rows in one scope
_OPEN_ROWS = 24  # the tree starts unfolded to the depth that has no more rows than this


@dataclass
class _Scope:
    """The lists are this scope's own; the figures include all the scopes within it."""

    names: dict[str, None] = field(default_factory=dict)
    children: dict[str, _Scope] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    seconds: float = 0.0
    split_seconds: dict[str, float] = field(default_factory=dict)
    sent: int = 0
    lost: Counter[str] = field(default_factory=Counter)

    def chain(self, path: str) -> list[_Scope]:
        """This scope and each one down the path, where numbered layers share one."""
        chain = [self]
        for name in filter(None, path.split("/")):
            chain.append(chain[-1].children.setdefault(skeleton(name), _Scope()))
            chain[-1].names[name] = None
        return chain

    def rows(self, depth: int) -> int:
        return 1 + sum(child.rows(depth - 1) for child in self.children.values() if depth)


def scope_tree(view: PlanView, palette: Palette, with_ops: bool) -> Markup:
    root = _measure(view)
    depth = max((d for d in range(1, 8) if root.rows(d) <= _OPEN_ROWS), default=1)
    axes = view.schedule.mesh.axes
    heading = tag(
        "div.line.head",
        tag("span.name", "scope"),
        (tag("span.share", palette.chip(axis)) for axis in axes),
        tag("span.figure", "op time"),
        tag("span.figure", "sent"),
    )
    return tag("div.tree", heading, _Painter(view, palette, with_ops).scope(root, depth))


def _measure(view: PlanView) -> _Scope:
    schedule, root = view.schedule, _Scope({"whole step": None})
    for node in (node for node in schedule.graph.nodes if node.role == "op"):
        placement, chain = schedule.placements[node.index], root.chain(scope_of(node.op))
        seconds = node.iterations * compute_seconds(node, placement, view.machine)
        axes = {*split_axes(node.signature, placement.choice), *node.op.origin.manual}
        chain[-1].nodes.append(node)
        for scope in chain:
            scope.seconds += seconds
            for axis in axes:
                scope.split_seconds[axis] = scope.split_seconds.get(axis, 0) + seconds
    for collective in view.collectives:
        for scope in root.chain(collective.scope):
            scope.sent += collective.bytes
    for loss in digest.flagged(view):
        chain = root.chain(loss.scope)
        chain[-1].losses.append(loss)
        for scope in chain:
            scope.lost[loss.axis] += loss.bytes
    return root


@dataclass
class _Painter:
    view: PlanView
    palette: Palette
    with_ops: bool

    def scope(self, scope: _Scope, depth: int) -> Markup:
        inside = [
            *(
                tag("p.loss", _loss_text(loss, self.palette))
                for loss in digest.losses(scope.losses)
            ),
            *(self.scope(child, depth - 1) for child in scope.children.values()),
            *self._ops(scope),
        ]
        if not inside:
            return tag("div.line.leaf", self._line(scope))
        is_open = bool(scope.lost) or (depth > 0 and bool(scope.children))
        return tag("details", tag("summary.line", self._line(scope)), inside, open=is_open)

    def _line(self, scope: _Scope) -> Iterator[Markup]:
        count = tag("small", f" {len(scope.names)}x") if len(scope.names) > 1 else ""
        own = dict.fromkeys(loss.axis for loss in scope.losses)
        yield tag("span.name", merged(scope.names), count, (tag("mark", f"loses {a}") for a in own))
        for axis in self.view.schedule.mesh.axes:
            share = scope.split_seconds.get(axis, 0) / scope.seconds if scope.seconds else 0
            text = f"{share:.0%}" if scope.seconds else ""
            yield tag(f"span.share.{self.palette.of(axis)}", text, style=f"--share:{share:.0%}")
        yield tag("span.figure", format_seconds(scope.seconds))
        yield tag("span.figure", format_bytes(scope.sent) if scope.sent else "")

    def _ops(self, scope: _Scope) -> list[Markup]:
        if not (self.with_ops and scope.nodes):
            return []
        found, code = digest.ops(self.view.schedule, scope.nodes), self.palette.code
        rows = (
            tag(
                "tr.forced" if row.nodes[0].is_fallback else "tr",
                tag("td.figure", str(len(row.nodes))),
                tag("td", row.nodes[0].op.name, tag("small", " backward") if row.backward else ""),
                tag("td", row.source),
                tag("td", code(row.results)),
                tag("td", code(row.operands)),
            )
            for row in found[:_MOST_OPS]
        )
        more = f"{len(found) - _MOST_OPS} more are in plan.explain(scope=...)."
        ops = [
            table(("count", "op", "source", "results", "operands"), rows, figures=1),
            tag("p", more) if len(found) > _MOST_OPS else "",
        ]
        return [
            tag("details.ops", tag("summary", "its own ops"), ops)
            if scope.children
            else tag("div", ops)
        ]


def _loss_text(loss: Loss, palette: Palette) -> Content:
    return [palette.code(loss.value), tag("span", blame(loss))]
