"""Which mesh shape suits a function: plans it on each, and ranks the forecasts."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh, AxisType

from autopar.api.function import Parallelized, hardware_of, has_pins
from autopar.api.parallel import parallelize
from autopar.errors import AutoparError
from autopar.explain.fit import DoesNotFit
from autopar.layouts.mesh import MeshShape
from autopar.plan.plan import Plan
from autopar.planner.plan import may_gain_by_pipeline
from autopar.sizes import divisors, format_bytes, format_seconds
from autopar.transforms.pipeline import Pipeline
from autopar.transforms.pipeline.batches import NoPipeline
from autopar.transforms.pipeline.proposals import needs_rolling
from autopar.transforms.pipeline.schedule import pipeline_of

MOST_DEVICES = 2**20
STAGE_AXIS = "stage"
_MOST_SHAPES = 1000


@dataclass(frozen=True, repr=False)
class Suggestion:
    """A mesh shape with its plan, or with the reason why it has none."""

    shape: dict[str, int]
    plan: Plan | None
    reason: str = ""
    _summary: str = ""  # the reason in one line

    @property
    def mesh(self) -> AbstractMesh:
        return abstract_mesh(self.shape)

    def __repr__(self) -> str:
        if self.plan is None:
            return f"{MeshShape(self.shape)}: {self._summary}"
        seconds, peak = format_seconds(self.plan.step_seconds), format_bytes(self.plan.peak_bytes)
        return f"{MeshShape(self.shape)}: a forecast of {seconds} a step, in {peak}"


class Job(NamedTuple):
    step: Parallelized
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def abstract_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def suggest_mesh(
    fn: Callable[..., Any],
    args: Sequence[Any],
    devices: int,
    *,
    axes: Sequence[str] = ("data", "model"),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Suggestion]:
    """Every way to arrange so many devices on these axes, quickest forecast first.

    Shapes without a plan come last, each with its reason. A shape is left out if it is another with
    its axes swapped, and neither a pin nor the hardware's links tell the two apart. If a pipeline
    may pay, a "stage" axis is also cut from the first axis of the best shapes, and each such shape
    is listed if its plan is a pipeline.

    Args:
        args: the function's positional arguments, as arrays or ShapeDtypeStructs.
        kwargs: and its keyword arguments.
        options: for `parallelize`, such as `hardware`, `memory_limit` and `donate_argnums`.
    """
    if not isinstance(args, tuple | list):
        raise AutoparError(f"args must be a tuple of arguments, not a {type(args).__name__}.")
    if taken := {"mesh", "plan"} & options.keys():
        raise AutoparError(f"suggest_mesh chooses the {taken.pop()}, so it takes none.")
    axes = (axes,) if isinstance(axes, str) else axes
    if isinstance(pipeline := options.get("pipeline"), Pipeline) and pipeline.axis not in axes:
        axes = (pipeline.axis, *axes)
    return rank_meshes(
        lambda mesh: Job(parallelize(fn, mesh, **options), args, kwargs or {}), devices, axes
    )


def rank_meshes(
    job_on: Callable[[AbstractMesh], Job], devices: int, axes: Sequence[str]
) -> list[Suggestion]:
    shapes = _shapes(devices, tuple(axes))
    found: dict[tuple[int, ...], Suggestion] = {}
    mistakes, pinned = [], None
    for number, shape in enumerate(shapes, 1):
        try:
            step, args, kwargs = job_on(abstract_mesh(shape))
            if pinned is None:
                pinned = has_pins(step, args, kwargs)
            key = tuple(shape.values())
            if not pinned:
                key = _up_to_mirrors(key, hardware_of(step).island_size)
            if key in found:
                continue
            logging.getLogger("autopar").info(
                "Mesh %d of %d: %s", number, len(shapes), MeshShape(shape)
            )
            found[key] = Suggestion(shape, step.plan(*args, **kwargs))
        except DoesNotFit as error:
            found[key] = Suggestion(shape, None, str(error), error.summary)
        except AutoparError as error:  # such as a pin that does not divide on this shape
            found[tuple(shape.values())] = Suggestion(shape, None, str(error), str(error))
            mistakes.append(error)
    if len(mistakes) == len(found):
        raise mistakes[0]
    ranking = sorted(found.values(), key=_seconds)
    return sorted([*_with_stages(job_on, ranking), *ranking], key=_seconds)


def _seconds(suggestion: Suggestion) -> float:
    return suggestion.plan.step_seconds if suggestion.plan else math.inf


def _with_stages(
    job_on: Callable[[AbstractMesh], Job], ranking: Sequence[Suggestion]
) -> Iterator[Suggestion]:
    """At most half as many shapes as there were, since each is planned with and without one."""
    plan = ranking[0].plan
    if plan is None or STAGE_AXIS in ranking[0].shape or not _may_gain(plan):
        return
    shapes = [
        {STAGE_AXIS: stages, **each.shape, first: rest}
        for each in ranking
        for first, size in list(each.shape.items())[:1]
        for stages, rest in _factorings(size, 2)
        if stages > 1
    ]
    # With a stage for each host or slice, nothing but the micro-batches crosses the network.
    islands = plan.mesh.size / plan.hardware.island_size
    shapes.sort(key=lambda shape: abs(math.log(shape[STAGE_AXIS] / islands)))
    for shape in shapes[: max(len(ranking) // 2, 1)]:
        logging.getLogger("autopar").info("Mesh with stages: %s", MeshShape(shape))
        with contextlib.suppress(AutoparError):
            step, args, kwargs = job_on(abstract_mesh(shape))
            plan = step.plan(*args, **kwargs)
            if (table := pipeline_of(plan._schedule.graph.program)) and table.axis == STAGE_AXIS:
                yield Suggestion(shape, plan)


def _may_gain(plan: Plan) -> bool:
    settings, graph = plan._settings, plan._schedule.graph
    if settings.pipeline is not None or settings.strategy != "auto":
        return False
    if pipeline_of(graph.program):
        return True
    try:
        needs_rolling(graph)
    except NoPipeline:
        return False
    return may_gain_by_pipeline(plan._totals.compute_seconds, plan.step_seconds)


def _up_to_mirrors(sizes: tuple[int, ...], island_size: int) -> tuple[int, ...]:
    """The order of the axes matters only in that the last ones lie on the fast links."""
    splitting = tuple(size for size in sizes if size > 1)
    all_alike = island_size == 1 or math.prod(sizes) <= island_size
    return tuple(sorted(splitting)) if all_alike else splitting


def _shapes(devices: int, axes: tuple[str, ...]) -> list[dict[str, int]]:
    if isinstance(devices, bool) or not isinstance(devices, int) or devices < 1:
        raise AutoparError(f"devices must be a count, such as 256, not {devices!r}.")
    if devices > MOST_DEVICES:
        raise AutoparError(f"{devices} devices are too many. The most is {MOST_DEVICES}.")
    if not axes or len(set(axes)) < len(axes) or not all(isinstance(a, str) and a for a in axes):
        raise AutoparError(f"axes must be different names, such as ('data', 'model'), not {axes}.")
    shapes = []
    for sizes in _factorings(devices, len(axes)):
        shapes.append(dict(zip(axes, sizes, strict=True)))
        if len(shapes) > _MOST_SHAPES:
            raise AutoparError(
                f"{devices} devices on {len(axes)} axes make over {_MOST_SHAPES} shapes. "
                "Use fewer axes."
            )
    return shapes


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for first in reversed(divisors(count)):
        yield from ((first, *rest) for rest in _factorings(count // first, parts - 1))
