"""Times a program compiled for TPUs by following the compiler's schedule. Nothing is run.

The core spends on each statement the cycles that the compiler estimates. A collective queues for
its links, and the core stalls where the schedule needs the result before it has come. Whatever
cannot be priced raises ValueError.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from autopar.compiled.hlo import Module, Statement, continues_a_collective
from autopar.compiled.inserted import device_groups
from benchmarks.torus import Torus, Transfer

ATTENTION_EFFICIENCY = 0.5  # assumed, of the peak rate: the compiler does not estimate a kernel
_SPLASH_MATMULS = {"fwd": 2, "dq": 3, "dkv": 4}
_PRICED = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_UNPRICED = ("collective-broadcast", "ragged-all-to-all", "recv", "send")
_HOST_MEMORY = "S(5)"
_NO_ESTIMATE = 2**63 - 1


class Replayed(NamedTuple):
    seconds: float
    stalled: float  # the part of them in which the core waits for collectives


def replay(hlo: str, torus: Torus) -> Replayed:
    # A kernel's metadata breaks a statement over three lines, and the estimate is on the last.
    module = Module(re.sub(r'\n("xprof_metadata".*)\n', r"\1", hlo))
    return _Replay(module, torus).run(module.entry)


class _Replay:
    def __init__(self, module: Module, torus: Torus) -> None:
        self.module, self.torus = module, torus
        self.scopes = {
            name: {statement.name: statement for statement in body}
            for name, body in module.computations.items()
        }

    def run(self, computation: str) -> Replayed:
        """One pass through it, from idle links until the last of its transfers has come."""
        scope = self.scopes[computation]
        now = stalled = 0.0
        free_at, arrivals = np.zeros(self.torus.links), dict[str, float]()
        for statement in scope.values():
            spent = self._spent(statement, computation)
            now, stalled = now + spent.seconds, stalled + spent.stalled
            start = _start_of(statement, scope)
            if _sends(statement, scope):
                for seconds, links in self._transfers(start, scope):
                    free_at[links] = end = free_at[links].max(initial=now) + seconds
                    arrivals[start.name] = max(arrivals.get(start.name, 0.0), end)
            if _phase(statement) in ("whole", "done"):
                stall = max(arrivals.pop(start.name, 0.0) - now, 0.0)
                now, stalled = now + stall, stalled + stall
        stall = free_at.max(initial=now) - now
        return Replayed(float(now + stall), float(stalled + stall))

    def _spent(self, statement: Statement, computation: str) -> Replayed:
        """The time for which it holds the core, apart from its own collectives."""
        if _HOST_MEMORY in statement.type or statement.opcode.removesuffix("-start") in _UNPRICED:
            raise ValueError(f"{statement.name} is a transfer that the replay cannot price.")
        if statement.opcode == "while":
            iterations = self.module.iterations(statement, self.module.computations[computation])
            if iterations is None:
                raise ValueError(f"The number of iterations of {statement.name} is not known.")
            return Replayed(*(iterations * part for part in self.run(statement.called("body")[0])))
        if statement.opcode in ("conditional", "call"):
            return max(map(self.run, statement.called("(?:computations?|to_apply)")))
        if '"tpu_custom_call"' in statement.rest:
            flops = _splash_flops(statement, self.scopes[computation])
            return Replayed(flops / (ATTENTION_EFFICIENCY * self.torus.chip.flops), 0.0)
        estimate = re.search(r'"estimated_cycles":"(\d+)"', statement.rest)
        cycles = int(estimate[1]) if estimate and int(estimate[1]) != _NO_ESTIMATE else 0
        return Replayed(cycles / self.torus.chip.hertz, 0.0)

    def _transfers(
        self, statement: Statement, scope: dict[str, Statement], scatters: bool = False
    ) -> Iterator[Transfer]:
        """Its own, or those of the fusion or the SparseCore's program that it wraps."""
        kind = statement.opcode.removesuffix("-start")
        if kind in _PRICED:
            size = sum(sum(scope[name].sizes()) for name in statement.inputs())
            groups = device_groups(statement, len(self.torus.places))
            kind = "reduce-scatter" if scatters and kind == "all-reduce" else kind
            yield self.torus.transfer(kind, groups, size)
            return
        for callee in statement.called("(?:calls|called_computations|to_apply)"):
            # A TPU may spell a reduce-scatter as a fusion, so named, of an all-reduce and a slice.
            inner, named = self.scopes[callee], "all-reduce-scatter" in callee
            for each in inner.values():
                yield from self._transfers(each, inner, scatters or named)


def _phase(statement: Statement) -> str:
    """`start`, `update` or `done` for the parts of an asynchronous operation, and else `whole`."""
    fusion = re.match(r"async-collective-(start|done)", statement.name)
    found = fusion or re.search(r"-(start|update|done)$", statement.opcode)
    return found[1] if found else "whole"


def _start_of(statement: Statement, scope: dict[str, Statement]) -> Statement:
    if _phase(statement) in ("whole", "start"):
        return statement
    if statement.opcode == "fusion":  # its operands come from the steps between, so go by name
        return scope[statement.name.replace("done", "start")]
    return _start_of(scope[statement.inputs()[0]], scope)


def _sends(statement: Statement, scope: dict[str, Statement]) -> bool:
    """Whether its transfers begin here. A SparseCore can be started first, and fed by an update."""
    if _phase(statement) == "update":
        return not scope[statement.inputs()[0]].inputs()
    is_plain = statement.opcode != "call" and not continues_a_collective(statement)
    return is_plain and bool(statement.inputs())


def _splash_flops(kernel: Statement, scope: dict[str, Statement]) -> float:
    """With a causal mask, under which each matmul skips half of the scores."""
    found = re.match(r"splash_m[hq]a_(fwd|dq|dkv)", kernel.name)
    if not found:
        raise ValueError(f"{kernel.name} is a kernel that the replay cannot price.")
    # The masks' tables, which come first, are integers.
    q, k, *_ = (
        scope[name].shapes()[0] for name in kernel.inputs() if re.match("b?f", scope[name].type)
    )
    # The fused backward kernel also gives dq, with one more dimension for the blocks of keys.
    also_dq = any(len(shape) > len(q) for shape in kernel.shapes())
    return (_SPLASH_MATMULS[found[1]] + also_dq) * math.prod(q) * k[-2]
