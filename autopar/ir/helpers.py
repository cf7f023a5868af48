"""Moves source lines out of helpers such as `linear`, to the line of the model that calls them."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from pathlib import Path
from types import CodeType

from autopar.ir.program import Program
from autopar.ir.source import short, user_frames

_DEPTH = 5  # frames of the user's, from the innermost
_MOST_LINES = 2  # that make ops, in a helper
_OUR_HELPERS = Path("models", "common", "layers.py").parts


def name_callers(program: Program) -> None:
    """A helper is a function of a line or two that is called from several."""
    stacks = {
        op: list(itertools.islice(user_frames(op.origin.traceback), _DEPTH))
        for op in program.walk()
    }
    lines: dict[CodeType, set[int]] = defaultdict(set)
    callers: dict[CodeType, set[tuple[CodeType, int]]] = defaultdict(set)
    for frames in stacks.values():
        for (code, line), caller in itertools.zip_longest(frames, frames[1:]):
            lines[code].add(line)
            callers[code].update([caller] if caller else [])
    helpers = {
        code
        for code in lines
        if (len(callers[code]) > 1 and len(lines[code]) <= _MOST_LINES)
        or Path(code.co_filename).parts[-3:] == _OUR_HELPERS
    }
    for op, frames in stacks.items():
        outer = next((frame for frame in frames if frame[0] not in helpers), None)
        if outer is None or outer == frames[0]:
            continue
        old, new = op.origin.source, f"{outer[0].co_filename}:{outer[1]}"
        op.origin = dataclasses.replace(op.origin, source=new, helper=old)
        if pin := op.result_pin:
            op.result_pin = dataclasses.replace(
                pin, origin=pin.origin.replace(short(old), short(new))
            )
