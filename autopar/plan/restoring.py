"""Lays a saved plan on a program that has been traced again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autopar.errors import AutoparError
from autopar.ir.numbering import constant_ops, numbered_values
from autopar.ir.program import Program, Value
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.layouts.specs import Pin
from autopar.plan import configs, migrations
from autopar.plan.fingerprint import fingerprint, slots_of
from autopar.plan.saving import SavedPlan, saved_mesh
from autopar.spmd.graph import End, Graph, Node, pin_of
from autopar.spmd.placement import IDLE, Placement, every_placement
from autopar.transforms.base import Transform


class Decisions(NamedTuple):
    transforms: tuple[Transform, ...]
    graph: Graph  # that they lead to
    placements: Sequence[Placement]


class OutOfDate(AutoparError):
    """The function may be the same, but the program or its rules are not those of the plan."""


def restore(saved: SavedPlan, graph: Graph) -> Decisions:
    content, transforms, is_old = saved._content, [], saved._version < 3
    try:
        for entry in migrations.old_transforms(content) if is_old else content["transforms"]:
            transforms.append(entry(graph) if is_old else configs.decode(entry))
            graph = transforms[-1].apply(graph)
    except AutoparError as error:
        raise OutOfDate(f"The plan's transforms do not fit the program: {error}") from error
    program = graph.program
    if content["program"] != (migrations.old_fingerprint if is_old else fingerprint)(program):
        raise OutOfDate(
            "The plan is for another program: the rules or the version of autopar rewrite it "
            "otherwise. Plan again."
        )
    skipped = () if is_old else constant_ops(program)
    values, slots = numbered_values(program, skipped), list(slots_of(program, skipped))
    if (len(values), len(slots)) != (len(content["made"]), len(content["needed"])):
        raise AutoparError("The plan is damaged: it has not one layout for each value. Plan again.")
    layouts, scalar = _layouts(content), Layout(())
    made = {x: layouts[number] for x, number in zip(values, content["made"], strict=True)}
    needed = {graph.reader[x]: layouts[n] for x, n in zip(slots, content["needed"], strict=True)}
    found: dict[object, Placement] = {}
    chosen = []
    for node in graph.nodes:
        operands = tuple(needed.get(End(node, at), scalar) for at in range(len(node.op.operands)))
        key = (node.kind, operands, tuple(made.get(value, scalar) for value in node.op.results))
        if key not in found:
            found[key] = _placement(graph, node, *key[1:])
        chosen.append(found[key])
    return Decisions(tuple(transforms), graph, chosen)


def check_same_call(saved: SavedPlan, program: Program, mesh: MeshShape, traced: str) -> None:
    """Of the program before any pass, whose fingerprint is `traced`."""
    content = saved._content
    traced = migrations.old_fingerprint(program) if saved._version == 2 else traced
    if saved_mesh(saved) != mesh:
        raise AutoparError(
            f"The plan is for the mesh {saved_mesh(saved)}, not {mesh}. Plan again for this mesh."
        )
    for was, value in zip(content["inputs"], program.inputs, strict=False):
        if was != repr(value):
            raise AutoparError(
                f"The plan is for another program: {value.name} was {was}, and is now {value}. "
                "Plan again for these arguments."
            )
    if content.get("traced", traced) != traced or len(content["inputs"]) != len(program.inputs):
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
        migrations.version_1_results(
            content, graph, layouts, lambda found: _can_lie(program.outputs, found, graph)
        )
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
