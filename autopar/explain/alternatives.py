"""What a slow plan would gain without its pins, or on another mesh. Each answer takes a search."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.sharding import AbstractMesh

from autopar.cost.hardware import Hardware
from autopar.cost.machine import Machine
from autopar.explain import timing
from autopar.explain.findings import Collective
from autopar.explain.strategy import Strategy
from autopar.explain.timing import Timing
from autopar.explain.waste import LEAST_STEP, Finding
from autopar.layouts.mesh import Axes, MeshShape
from autopar.layouts.specs import Pin
from autopar.planner.evaluation import Solution
from autopar.planner.plan import Goal, find_plan
from autopar.progress import planning_progress
from autopar.sizes import format_seconds
from autopar.spmd.graph import Graph, pin_of

_CLEAR_GAIN = 0.25  # of the step: well beyond the forecast's error
_LONG_WAIT = 0.3  # of the step
_MESHES = 2


class Problem(NamedTuple):
    """What was searched."""

    graph: Graph
    goal: Goal
    hardware: Hardware


def alternatives(
    problem: Problem,
    times: Timing,
    parts: dict[str, float],
    collectives: Sequence[Collective],
    known: Sequence[Finding],
) -> list[Finding]:
    """Only for a plan that wastes much, and that the `known` findings do not account for."""
    step = sum(parts.values())
    wasted = sum(parts.get(kind, 0.0) for kind in (timing.WAITING, timing.REPEATED, timing.PADDING))
    blamed = sum(each.seconds for each in known if each.kind in ("fallback", "pin"))
    is_real = problem.hardware.platform != "cpu" and step >= LEAST_STEP
    if not is_real or wasted - blamed < _CLEAR_GAIN * step:
        return []
    tried = [*_unpinned(problem, step), *_remeshed(problem, _costliest(times, collectives), step)]
    found = [each for each in tried if each.seconds >= _CLEAR_GAIN * step]
    if not found and (waiting := parts.get(timing.WAITING, 0.0)) >= _LONG_WAIT * step:
        found.append(_waiting(waiting, step, collectives))
    return found


def _waiting(waiting: float, step: float, collectives: Sequence[Collective]) -> Finding:
    """The collectives that keep the links the busiest are to blame."""
    groups = defaultdict[tuple[str, str, Axes], list[Collective]](list)
    for each in collectives:
        groups[each.purpose, each.kind, each.axes].append(each)
    text = f"the step waits for {waiting / step:.0%} of its time"
    if not groups:
        fix = "Give it more devices, so that less is offloaded."
        return Finding("communication", f"{text}, for copies to and from the host", fix, waiting)
    group = max(groups.values(), key=lambda group: sum(each.seconds for each in group))
    worst, seconds = max(group, key=lambda each: each.seconds), sum(each.seconds for each in group)
    text += (
        f", above all for {format_seconds(seconds)} of {worst.kind} over {'+'.join(worst.axes)} "
        f"({worst.purpose}), which a device has too little work to hide"
    )
    fix = "Use a larger batch, fewer devices or quicker links."
    return Finding("communication", text, fix, waiting, worst.source)


def _unpinned(problem: Problem, step: float) -> Iterator[Finding]:
    graph = problem.graph
    if not graph.pins() and problem.goal.strategy == "auto":
        return
    program = graph.program.copy()
    for op in (op for op in program.walk() if "manual" not in op.params):
        op.result_pin = None
    boundary = dataclasses.replace(graph.boundary, inputs={}, outputs={})
    free = Graph(program, boundary, graph.rules, graph.mesh)
    if solution := _searched(
        Problem(free, problem.goal._replace(strategy="auto"), problem.hardware)
    ):
        seconds = solution.totals.seconds
        text = f"the pins rule out {Strategy(solution.schedule).name}, at {format_seconds(seconds)}"
        yield Finding("pin", text, "Drop them, and use strategy='auto'.", step - seconds)


def _costliest(times: Timing, collectives: Sequence[Collective]) -> dict[str, float]:
    """For each axis, the time that is sent over it alone or repeated along it."""
    mesh, cost = times.schedule.mesh, defaultdict[str, float](float)
    for each in collectives:
        for axis in each.axes:
            cost[axis] += each.seconds / len(each.axes)
    for node in times.seconds:
        parts = times.parts_of(node)
        for axis in mesh.wholes(times.idle_axes(node)):
            cost[axis] += parts[timing.REPEATED]
    return cost


def _remeshed(problem: Problem, cost: dict[str, float], step: float) -> Iterator[Finding]:
    """The costliest axis hands its devices to another: all but one host's, or all."""
    graph, mesh = problem.graph, problem.graph.mesh
    if len(mesh) < 2 or any(node.op.origin.manual for node in graph.nodes):
        return
    worst, *_, taker = sorted(mesh, key=lambda axis: -cost[axis])
    sizes = (math.gcd(mesh[worst], problem.hardware.island_size), math.gcd(mesh[worst], 2), 1)
    tried = []
    for size in [size for size in dict.fromkeys(sizes) if size < mesh[worst]][:_MESHES]:
        shape = MeshShape({**mesh, worst: size, taker: mesh[taker] * mesh[worst] // size})
        if (other := _on(graph, shape)) and (solution := _searched(problem._replace(graph=other))):
            tried.append((solution.totals.seconds, str(shape)))
    if tried:
        seconds, better = min(tried)
        text = f"{worst}={mesh[worst]} is too large for this step, or for the links that it spans"
        yield Finding("mesh", text, f"Use the mesh {better}.", step - seconds)


def _on(graph: Graph, shape: MeshShape) -> Graph | None:
    """None if a pin does not divide its array there."""

    def moved(pin: Pin) -> Pin:
        dims = (axes and tuple(axis for axis in axes if shape[axis] > 1) for axes in pin.dims)
        return dataclasses.replace(pin, dims=tuple(dims))

    new = graph.with_pins(moved, shape)
    for node in new.nodes:
        value = (node.op.operands if node.op.operand_pin else node.op.results)[:1]
        if (pinned := pin_of(node)) and pinned[0].layout.fault(value[0].shape, shape):
            return None
    return new


def _searched(problem: Problem) -> Solution | None:
    """None if it does not fit."""
    graph, goal, hardware = problem
    machine = Machine(hardware, AbstractMesh(tuple(graph.mesh.values()), tuple(graph.mesh)))
    with planning_progress() as progress:
        solution = find_plan(graph, machine, goal, progress)
    return solution if solution.usage.peak <= goal.budget.limit else None
