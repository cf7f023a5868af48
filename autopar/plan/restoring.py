"""Lays a saved plan on a program that has been traced again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from autopar.errors import AutoparError
from autopar.layouts.layout import Layout
from autopar.layouts.specs import Pin
from autopar.passes.variants import rewritten
from autopar.plan.fingerprint import fingerprint, slots_of, values_of
from autopar.plan.saving import SavedPlan, saved_mesh
from autopar.program.ir import Value
from autopar.schedule.holds import with_holds
from autopar.spmd.graph import End, Graph, Node, pin_of
from autopar.spmd.placement import IDLE, Placement, every_placement

Decisions = tuple[Graph, list[Placement]]


class OutOfDate(AutoparError):
    """The function may be the same, but the program or its rules are not those of the plan."""


def restore(saved: SavedPlan, graph: Graph, traced: str) -> Decisions:
    """`traced` is the fingerprint of the program before any pass."""
    content = saved._content
    _check_same_call(saved, graph, traced)
    try:
        for rewrite in content.get("rewrites", ()):
            graph = rewritten(graph, *rewrite)
    except AutoparError as error:
        raise OutOfDate(f"The plan's rewrites do not fit the program: {error}") from error
    graph = with_holds(graph) if content["holds"] else graph
    if content["program"] != fingerprint(graph.program):
        raise OutOfDate(
            "The plan is for another program: the rules or the version of autopar rewrite it "
            "otherwise. Plan again."
        )
    values, slots = list(values_of(graph.program)), list(slots_of(graph.program))
    if (len(values), len(slots)) != (len(content["made"]), len(content["needed"])):
        raise AutoparError("The plan is damaged: it has not one layout for each value. Plan again.")
    layouts = _layouts(content)
    made = dict(zip(values, content["made"], strict=True))
    needed = dict(zip((graph.reader[slot] for slot in slots), content["needed"], strict=True))
    found: dict[object, Placement] = {}
    chosen = []
    for node in graph.nodes:
        operands = tuple(layouts[needed[End(node, at)]] for at in range(len(node.op.operands)))
        key = (node.kind, operands, tuple(layouts[made[value]] for value in node.op.results))
        if key not in found:
            found[key] = _placement(graph, node, *key[1:])
        chosen.append(found[key])
    return graph, chosen


def _check_same_call(saved: SavedPlan, graph: Graph, traced: str) -> None:
    content = saved._content
    if saved_mesh(saved) != graph.mesh:
        raise AutoparError(
            f"The plan is for the mesh {saved_mesh(saved)}, not {graph.mesh}. "
            "Plan again for this mesh."
        )
    for was, value in zip(content["inputs"], graph.program.inputs, strict=False):
        if was != repr(value):
            raise AutoparError(
                f"The plan is for another program: {value.name} was {was}, and is now {value}. "
                "Plan again for these arguments."
            )
    if content.get("traced", traced) != traced or len(content["inputs"]) != len(
        graph.program.inputs
    ):
        raise AutoparError(
            "The plan is for another program: the function, its static arguments or the version "
            "of JAX have changed what is traced. Plan again."
        )


def with_saved_boundary(saved: SavedPlan, graph: Graph) -> Graph:
    """The graph with its arguments and results pinned as in the plan, to be searched again."""
    content, program, boundary = saved._content, graph.program, graph.boundary
    layouts = _layouts(content)
    arguments = [
        layouts[number]
        for number in content.get("arguments", content["made"][: len(program.inputs)])
    ]
    numbers = content.get("results")
    results = (
        _version_1_results(content, graph, arguments)
        if numbers is None
        else [layouts[n] for n in numbers]
    )
    if not (
        _can_lie(program.inputs, arguments, graph) and _can_lie(program.outputs, results, graph)
    ):
        raise AutoparError(
            "The plan is for another program: its layouts do not fit these arguments and results. "
            "Plan again."
        )
    inputs, outputs = _pinned(arguments, boundary.inputs), _pinned(results, boundary.outputs)
    pinned = dataclasses.replace(boundary, inputs=inputs, outputs=outputs)
    return Graph(program, pinned, graph.rules, graph.mesh, graph)


def _version_1_results(
    content: Mapping[str, Any], graph: Graph, arguments: Sequence[Layout]
) -> list[Layout]:
    """Version 1 lists the results' layouts after the operands of all top-level ops, and before
    those within regions, with no count of either. So take the run of layouts that fits the results
    and lies nearest to where today's program would have it, counted from either end."""
    program = (with_holds(graph) if content["holds"] else graph).program
    layouts, count = _layouts(content), len(program.outputs)
    needed = [layouts[number] for number in content["needed"]]
    from_start = sum(len(op.operands) for op in program.ops)
    from_end = len(needed) - (len(list(slots_of(program))) - from_start)
    exact = not any(op.regions for op in program.ops)

    def fits(start: int) -> bool:
        found, boundary = needed[start : start + count], graph.boundary
        return (
            _can_lie(program.outputs, found, graph)
            and all(pin.admits(found[at]) for at, pin in boundary.outputs.items())
            and all(
                found[y] is arguments[x]
                for y, x in boundary.donated.items()
                if y not in boundary.outputs
            )
        )

    starts = sorted(
        range(len(needed) - count + 1),
        key=lambda start: min((abs(start - from_end), 0), (abs(start - from_start), 1)),
    )
    start = from_end if exact else next(filter(fits, starts), from_end)
    return needed[start : start + count]


def _can_lie(values: Sequence[Value], layouts: Sequence[Layout], graph: Graph) -> bool:
    pairs = zip(values, layouts, strict=False)
    sound = (not x.pending and not x.fault(value.shape, graph.mesh) for value, x in pairs)
    return len(values) == len(layouts) and all(sound)


def _pinned(layouts: Sequence[Layout], own: Mapping[int, Pin]) -> dict[int, Pin]:
    for at, pin in own.items():
        if not pin.admits(layouts[at]):
            raise _breaks(pin, layouts[at])
    return {at: Pin(layout.dims, "the saved plan") for at, layout in enumerate(layouts)}


def _breaks(pin: Pin, layout: Layout) -> AutoparError:
    return AutoparError(
        f"The plan has the layout {layout} where {pin.origin} asks for {pin.layout}. "
        "Drop that pin, or plan again."
    )


def _layouts(content: Mapping[str, Any]) -> list[Layout]:
    return [Layout(map(tuple, row["dims"]), row["partial"].items()) for row in content["layouts"]]


def _placement(
    graph: Graph, node: Node, operands: tuple[Layout, ...], results: tuple[Layout, ...]
) -> Placement:
    """The layouts are trusted only if the op's rule, as it is today, gives exactly them."""
    signature, layouts = node.signature, (*operands, *results)
    for layout, shape in zip(layouts, signature.shapes, strict=True):
        if fault := layout.fault(shape, graph.mesh):
            raise AutoparError(
                f"The plan is damaged: at {node.op}, {layout} is no layout, as {fault}."
            )
    _check_pin(graph, node, operands, results)
    passes = range(len(signature.factors), len(signature.factors) + len(signature.linear))
    roles = {axis: {IDLE, *passes} for axis in graph.mesh.axes}
    for layout, dims in zip(layouts, (*signature.operands, *signature.results), strict=True):
        for axes, factors in zip(layout.dims, dims, strict=True):
            for axis in axes:
                roles[axis] = (roles[axis] | set(factors)) - {IDLE, *passes}
    for placement in every_placement(
        signature, graph.mesh, {a: sorted(r) for a, r in roles.items()}
    ):
        if (placement.operands, placement.results) == (operands, results):
            return placement
    raise (OutOfDate if node.role == "op" else AutoparError)(
        f"The plan does not fit {node.op}: its rule, or the donation of an argument, does not "
        f"allow the layouts {operands} -> {results}. Plan again."
    )


def _check_pin(
    graph: Graph, node: Node, operands: tuple[Layout, ...], results: tuple[Layout, ...]
) -> None:
    """A plan may pass over a pin only if the op's rule cannot meet it."""
    if not (pinned := pin_of(node)):
        return
    pin, allows = pinned[0], node.traits.allows

    def under_pin(operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> Layout:
        return operands[0] if node.op.operand_pin else results[0]

    if not pin.admits(layout := under_pin(operands, results)) and any(
        pin.admits(under_pin(p.operands, p.results)) and (not allows or allows(graph.site(node, p)))
        for p in every_placement(node.signature, graph.mesh)
    ):
        raise _breaks(pin, layout)
