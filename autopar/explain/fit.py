"""Why a plan does not fit in memory."""

from __future__ import annotations

from autopar.cost.memory import Usage
from autopar.errors import AutoparError
from autopar.program.source import short
from autopar.sizes import format_bytes

TIGHTEST = 0  # as a limit: none can meet it, so the smallest plan is taken, without an error


class DoesNotFit(AutoparError):
    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary + details)
        self.summary = summary


def check_fits(usage: Usage, limit: float, strategy: str) -> None:
    if limit == TIGHTEST or usage.peak <= limit:
        return
    largest = sorted(usage.at_peak, key=lambda held: -held.bytes)[:5]
    lines = []
    for held in largest:
        value, op = held.buffer.value, held.buffer.value.producer
        what = f"{op.path} at {short(op.origin.source)}" if op else value.name or "a loop's operand"
        lines.append(f"  {format_bytes(held.bytes):>10}  {value} {held.buffer.layout}  {what}")
    kinds = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in usage.by_kind().items())
    advice = "more devices, a higher memory_limit, donate_argnums for the state, jax.checkpoint on "
    advice += "each layer, a smaller batch or ap.ops.grad_merge, a narrower dtype, or fewer pins"
    raise DoesNotFit(
        f"No plan fits in {format_bytes(limit)} for each device. The smallest peak reached is "
        f"{format_bytes(usage.peak)} ({usage.peak} bytes): {kinds}.",
        " Its largest values are:\n"
        + "\n".join(lines)
        + f"\nTry {advice}{', or strategy=auto' if strategy != 'auto' else ''}.",
    )
