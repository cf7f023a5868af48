"""Checks that a plan stays as cheap as it was. They need no devices."""

from __future__ import annotations

from autopar.errors import AutoparError
from autopar.explain.diagnosis import ADVICE
from autopar.plan.plan import Plan, checked
from autopar.report import digest, screen
from autopar.sizes import format_bytes, parse_bytes


def assert_budget(
    plan: Plan, *, wire_bytes: float | str | None = None, peak_bytes: float | str | None = None
) -> None:
    """Passes if one device is forecast to send, and to hold, no more than this in one step.

    A size is a number of bytes, or text such as "80GiB".
    """
    __tracebackhide__ = True
    if wire_bytes is None and peak_bytes is None:
        raise AutoparError("assert_budget needs a budget: give wire_bytes, peak_bytes or both.")
    view, lines = checked(plan)._view, []
    if wire_bytes is not None and (excess := _excess("wire_bytes", plan.wire_bytes, wire_bytes)):
        lines += [excess, *screen.collectives(view)]
    if peak_bytes is not None and (excess := _excess("peak_bytes", plan.peak_bytes, peak_bytes)):
        lines += [excess, screen.memory(view), *screen.arguments(view)]
    if lines:
        raise AssertionError("\n".join(lines))


def _excess(name: str, forecast: int, budget: float | str) -> str:
    try:
        most = 0 if budget in (0, "0") else parse_bytes(budget)
    except AutoparError as error:
        raise AutoparError(f"{name}: {error}") from None
    if forecast <= most:
        return ""
    return (
        f"{name} is {format_bytes(forecast)} ({forecast:,} bytes), over its budget of "
        f"{format_bytes(most)} by {format_bytes(forecast - most)}."
    )


def assert_no_fallbacks(plan: Plan) -> None:
    """Passes if every op has a rule."""
    __tracebackhide__ = True
    if rows := digest.fallbacks(checked(plan).fallbacks):
        lines = (f"  {fallback} ({count}x)" for fallback, count in rows)
        heading = "These ops have no rule, so every device runs all of each:"
        raise AssertionError("\n".join([heading, *lines, ADVICE["missing rule"]]))
