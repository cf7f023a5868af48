"""What a plan's file must hold. A checksum shows only that nobody changed it by accident."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from autopar.cost.hardware import Hardware
from autopar.errors import AutoparError
from autopar.layouts.mesh import part_names
from autopar.plan import configs

Test = Callable[[Any], bool]


def fault_in(content: Mapping[str, Any], version: int) -> str | None:
    """The first entry that makes no sense. Later tests rely on the entries before them."""

    def is_axis(name: Any) -> bool:
        return any(name in (axis, *part_names(axis)) for axis, _ in content["mesh"])

    def is_layout(row: Any) -> bool:
        if not isinstance(row, dict) or not isinstance(partial := row.get("partial"), dict):
            return False
        sums = all(is_axis(axis) and how in ("sum", "max", "min") for axis, how in partial.items())
        return sums and _list_of(_list_of(is_axis))(row.get("dims"))

    def is_entry(entry: Any) -> bool:
        return entry in (None, {}) or is_axis(entry) or _list_of(is_axis)(entry)

    layout_numbers = _list_of(lambda number: _is_count(number) and number < len(content["layouts"]))
    tests: dict[str, Test] = {
        "mesh": _list_of(_pair(_is_text, lambda size: _is_count(size) and size > 0)),
        "strategy": lambda name: name in ("auto", "propagate"),
        "hardware": _reads(Hardware.from_json),
        "op_specs": _list_of(_pair(_is_text, _list_of(is_entry))),
        "forecast": _is_forecast,
        "inputs": _list_of(_is_text),
        "program": _is_text,
        "layouts": _list_of(is_layout),
        "made": layout_numbers,
        "needed": layout_numbers,
    }
    if version > 1:
        tests |= {"traced": _is_text, "arguments": layout_numbers, "results": layout_numbers}
    if version > 2:
        tests["transforms"] = _list_of(_reads(configs.decode))
    else:
        tests["holds"] = lambda flag: isinstance(flag, bool)
    if version == 2:
        tests["rewrites"] = _list_of(_pair(_is_text, _list_of(_list_of(_is_count))))
    if unknown := content.keys() - tests.keys():
        return f"it has the unknown entry {min(unknown)!r}"
    wrong = (name for name, test in tests.items() if name not in content or not test(content[name]))
    return next((f"its entry {name!r} is missing or makes no sense" for name in wrong), None)


def _list_of(test: Test) -> Test:
    return lambda items: isinstance(items, list) and all(map(test, items))


def _pair(first: Test, second: Test) -> Test:
    return lambda pair: (
        isinstance(pair, list) and len(pair) == 2 and first(pair[0]) and second(pair[1])
    )


def _is_text(item: Any) -> bool:
    return isinstance(item, str)


def _is_count(item: Any) -> bool:
    return type(item) is int and item >= 0


def _is_forecast(figures: Any) -> bool:
    names = ("wire_bytes", "peak_bytes", "step_seconds")
    numbers = [figures.get(name) for name in names] if isinstance(figures, dict) else [None]
    return all(isinstance(number, int | float) and 0 <= number < math.inf for number in numbers)


def _reads(read: Callable[[Any], object]) -> Test:
    def test(entry: Any) -> bool:
        try:
            read(entry)
        except (AutoparError, TypeError, AttributeError, ValueError):
            return False
        return True

    return test
