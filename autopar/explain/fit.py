"""Why a plan does not fit in memory, and which changes would make it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from autopar.cost.memory import Held, Usage
from autopar.errors import AutoparError
from autopar.explain.storage import undivided
from autopar.ir.source import short
from autopar.schedule.ir import Schedule
from autopar.sizes import format_bytes
from autopar.spmd.graph import pin_of

TIGHTEST = 0  # as a limit: none can meet it, so the smallest plan is taken, without an error
_LISTED = 5


class DoesNotFit(AutoparError):
    def __init__(self, summary: str, details: str = "", limit: float = math.inf) -> None:
        super().__init__(summary + details)
        self.summary, self.limit = summary, limit


def check_fits(
    schedule: Schedule, usage: Usage, limit: float, usable: float, recomputes: bool
) -> None:
    """`usable` is the hardware's own limit, and `recomputes` the option of that name."""
    if limit == TIGHTEST or usage.peak <= limit:
        return
    largest = sorted(usage.at_peak, key=lambda held: -held.bytes)[:_LISTED]
    kinds = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in usage.by_kind().items())
    changes = list(_changes(schedule, usage, limit, usable, recomputes))
    raise DoesNotFit(
        f"No plan fits in {format_bytes(limit)} for each device. The smallest peak reached is "
        f"{format_bytes(usage.peak)} ({usage.peak} bytes): {kinds}.",
        "\n".join(
            [" Its largest values are:", *map(_line, largest), "One of these should make it fit:"]
        )
        + "".join(f"\n  - {change}" for change in changes),
        limit,
    )


def _line(held: Held) -> str:
    value, op = held.buffer.value, held.buffer.value.producer
    what = f"{op.path} at {short(op.origin.source)}" if op else value.name or "a loop's operand"
    return f"  {format_bytes(held.bytes):>10}  {value} {held.buffer.layout}  {what}"


def _changes(
    schedule: Schedule, usage: Usage, limit: float, usable: float, recomputes: bool
) -> Iterator[str]:
    """Only those that are not in use yet, and that would free enough of this peak by themselves."""
    excess, kinds, graph = usage.peak - limit, Counter(usage.by_kind()), schedule.graph
    devices, temporary = schedule.mesh.devices, usage.peak - usage.arguments - kinds["results"]
    if (spared := _spared_by_donation(schedule, usage)) >= excess:
        yield f"donate_argnums for the arguments that results replace: {format_bytes(spared)} less"
    if not recomputes and kinds["activations"] >= excess:
        yield f"recompute=True, for the {format_bytes(kinds['activations'])} of activations"
    spare: Counter[str] = Counter()
    for held in usage.at_peak:
        if pinned := pin_of(graph.made_by[held.buffer.value].node):
            spare[pinned[0].origin] += held.bytes - held.buffer.value.nbytes // devices
    if spare.total() >= excess:
        yield (
            f"pins that split over more axes, or none: they hold {format_bytes(spare.total())} "
            f"more than need be, above all {spare.most_common(1)[0][0]}"
        )
    if temporary > excess:
        yield f"inputs smaller by {excess / temporary:.0%}, such as fewer or shorter rows"
    if limit < usage.peak <= usable:
        yield f"memory_limit={usage.peak}, which the hardware has room for"
    if (stored := undivided(schedule)) and stored.spare_bytes >= excess:
        yield f"the mesh {stored.mesh}, since {stored}"
    # What is whole on every device now is taken to stay so.
    whole = sum(held.bytes for held in usage.at_peak if not held.buffer.layout.split_axes)
    if devices == 1 or whole < limit:
        times = usage.peak / limit if devices == 1 else (usage.peak - whole) / (limit - whole)
        yield f"{devices * 2 ** math.ceil(math.log2(times))} devices, if the sizes divide by them"
    elif not limit < usage.peak <= usable:
        yield f"a mesh whose axes divide the {format_bytes(whole)} that every device holds whole"


def _spared_by_donation(schedule: Schedule, usage: Usage) -> int:
    """The results at the peak for which an argument of the same type is not donated yet."""
    donated = set(schedule.graph.boundary.donated.values())
    inputs = enumerate(schedule.graph.program.inputs)
    free = Counter(repr(value) for at, value in inputs if at not in donated)
    spared = 0
    for held in usage.at_peak:
        if held.kind == "results" and free[kind := repr(held.buffer.value)] > 0:
            free[kind] -= 1
            spared += held.bytes
    return spared
