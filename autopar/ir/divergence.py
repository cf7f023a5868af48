"""Control flow that the shards of a user's shard_map may take differently.

A collective there could wait for ever on devices that have left the loop or took another branch.
So its values stay whole over the axes that are autopar's, and then there is nothing to send.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable

from autopar.errors import AutoparWarning
from autopar.ir.program import Op
from autopar.layouts.specs import Pin


def mark_divergent(control: Op) -> None:
    for op in control.walk():
        op.origin = dataclasses.replace(op.origin, divergent=True)
        if op.name == "sharding_constraint" and op.result_pin:
            warn_of_unmet(op.result_pin)
            op.result_pin = None


def mark_all_divergent(ops: Iterable[Op]) -> None:
    """For a body whose types do not say which values differ by shard."""
    for op in ops:
        if op.name == "while" or (op.name == "cond" and op.params["platforms"] is None):
            mark_divergent(op)
        else:
            mark_all_divergent(inner for region in op.regions for inner in region.ops)


def warn_of_unmet(pin: Pin) -> None:
    if pin.layout.split_axes:
        warnings.warn(
            f"{pin.origin} is left out, and its value kept whole: it lies in a loop or a branch "
            "that the shards of a shard_map may take differently, where a collective could hang. "
            "Give them one predicate with lax.pmax and check_vma=True, or use lax.scan.",
            AutoparWarning,
            stacklevel=2,
        )
