"""Loops, branches, calls, barriers. Values cross their edges through ports, one layout each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from autopar.ir import memory
from autopar.ir.program import Op
from autopar.ir.scan import Scan
from autopar.ops.primitive import uninitialised
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, Port, builtin, value_at
from autopar.spmd.signature import Signature, batched, whole_signature
from autopar.spmd.site import Site

_LARGE_STACK = 2**26  # bytes


def _scan_ports(op: Op) -> list[Port]:
    scan = Scan(op)
    body, (consts, carries, xs) = scan.body, scan.split_inputs(enumerate(scan.body.inputs))
    finals, ys = scan.split_outputs(enumerate(op.results))
    ports = [
        *(Port(((op, i),), (x,)) for i, x in consts),
        *(
            Port(((op, i), (body, j)), (x, y))
            for (i, x), (j, y) in zip(carries, finals, strict=True)
        ),
        *(Port(((op, i),), (x,), stays_split=True) for i, x in xs),
        *(Port(((body, j),), (y,)) for j, y in ys),
    ]
    if not scan.pipeline:
        return ports
    # Under 1F1B a tick has each stage's own values beside those of the loss, which all share.
    staged = {x for each in body.ops if each.origin.manual for x in each.operands + each.results}

    def is_staged(port: Port) -> bool:
        return not staged.isdisjoint((*map(value_at, port.sources), *port.targets))

    return [
        x._replace(manual=frozenset([scan.pipeline.axis])) if is_staged(x) else x for x in ports
    ]


def _scan_local(site: Site, *operands: Array) -> list[Array]:
    scan, (body,) = Scan(site.op), site.regions
    consts, starts, stacks = scan.split_inputs(operands)
    first, stride = (scan.length - 1, -1) if scan.reverse else (0, 1)
    # lax.scan takes only whole stacks, and fills those that it makes with zeros first.
    longer = {at for at, stack in enumerate(stacks) if len(stack) > scan.length}
    unfilled = {
        at: uninitialised(site.result_shape(len(starts) + at), y.dtype)
        for at, y in enumerate(scan.results.ys)
        if y.nbytes >= _LARGE_STACK and not (y.on_host or scan.op.origin.backward)
    }

    def take(stack: Array, row: Any) -> Array:
        row = row + scan.start if len(stack) > scan.length else row
        taken: Array = lax.dynamic_index_in_dim(stack, row, 0, False, allow_negative_indices=False)
        return taken

    def prefetch(row: Any) -> list[Any]:
        """The row, and what its iteration needs at once. One past the end is never read."""
        if site.ahead is None:
            return []
        return [row, *site.ahead.run(*(take(operands[i], row) for i in site.ahead.reads))]

    def step(state: Any, rows: Sequence[Array | None]) -> Any:
        carry, early, row, written = state
        xs = (take(stacks[at], row) if x is None else x for at, x in enumerate(rows))
        results = body(*consts, *carry, *xs, *early)
        early = early and prefetch(results.pop() + stride)
        carry, ys = scan.split_outputs(results)
        written = {
            at: lax.dynamic_update_index_in_dim(y, ys[at], row, 0, allow_negative_indices=False)
            for at, y in written.items()
        }
        state = carry, early, None if row is None else row + stride, written
        return state, [None if at in written else y for at, y in enumerate(ys)]

    row = np.int32(first)
    start = starts, prefetch(row), row if longer or unfilled else None, unfilled
    whole = [None if at in longer else stack for at, stack in enumerate(stacks)]
    unroll = site.op.params["unroll"]
    (carry, _, _, written), ys = lax.scan(step, start, whole, scan.length, scan.reverse, unroll)
    return [*carry, *(written.get(at, y) for at, y in enumerate(ys))]


def _while_ports(op: Op) -> list[Port]:
    (test, body), consts = op.regions, op.params["consts"]
    ports = [Port(((test, 0),), (), reduced=True)]
    for i, inside in enumerate(zip(test.inputs, body.inputs, strict=True)):
        if i < consts:
            ports.append(Port(((op, i),), inside))
        else:
            ports.append(Port(((op, i), (body, i - consts)), (*inside, op.results[i - consts])))
    return ports


def _while_local(site: Site, *operands: Array) -> list[Array]:
    (test, body), count = site.regions, site.op.params["consts"]
    consts, carry = operands[:count], list(operands[count:])
    return lax.while_loop(lambda c: test(*consts, *c)[0], lambda c: body(*consts, *c), carry)


def _cond_ports(op: Op) -> list[Port]:
    inside = zip(*(branch.inputs for branch in op.regions), strict=True)
    return [
        Port(((op, 0),), (), reduced=True),
        *(Port(((op, i),), values) for i, values in enumerate(inside, 1)),
        *(Port(tuple((b, i) for b in op.regions), (y,)) for i, y in enumerate(op.results)),
    ]


def _cond_local(site: Site, index: Array, *operands: Array) -> Any:
    if site.op.params["platforms"] is None:
        return lax.switch(index, site.regions, *operands)
    # Branches for other platforms may not even lower, so they must stay marked as such.
    by_platform = {
        platform: branch
        for platforms, branch in zip(site.op.params["platforms"], site.regions, strict=True)
        for platform in platforms or ["default"]
    }
    return lax.platform_dependent(*operands, **by_platform)


def _call_ports(op: Op) -> list[Port]:
    (body,) = op.regions
    return [
        *(Port(((op, i),), (x,), reduced=True) for i, x in enumerate(body.inputs)),
        *(Port(((body, i),), (y,), reduced=True) for i, y in enumerate(op.results)),
    ]


def _call_local(site: Site, *operands: Array) -> list[Array]:
    return site.bind(*operands, jaxpr=jax.make_jaxpr(site.regions[0])(*operands))


def _jit_local(site: Site, *operands: Array) -> Any:
    return jax.jit(site.regions[0], inline=site.op.params["inline"])(*operands)


def _same_layout(op: Op) -> Signature:
    return batched(op, op.results[0].ndim)


def _barrier_ports(op: Op) -> list[Port]:
    return [Port(((op, i),), (result,), stays_split=True) for i, result in enumerate(op.results)]


_SAME = example("8 -> 8")
_CALL = example("8 4 -> 4", regions=["8 4 -> 4"])

RULES = {
    "scan": builtin(
        example("8, 2 4 -> 8, 2 4", regions=["8, 4 -> 8, 4"], consts=0, carry=1),
        None,
        ports=_scan_ports,
        local=_scan_local,
        iterations=lambda op: Scan(op).length,
        sliced=lambda op: Scan(op).split_inputs(range(len(op.operands))).xs,
    ),
    "while": builtin(
        example("4, 8 -> 8", regions=["4, 8 -> ()", "4, 8 -> 8"], consts=1),
        None,
        ports=_while_ports,
        local=_while_local,
        iterations=lambda op: getattr(op.params.get("_iterations"), "count", None),
    ),
    "cond": builtin(
        example("(), 8 -> 8", regions=["8 -> 8"] * 2),
        None,
        ports=_cond_ports,
        local=_cond_local,
        alternatives=True,
    ),
    "optimization_barrier": builtin(
        example("4, 8 -> 4, 8"),
        None,
        ports=_barrier_ports,
        local=lambda site, *operands: lax.optimization_barrier(operands),
        aliases=True,
    ),
    "compute_on": builtin(_CALL, None, ports=_call_ports, local=_call_local),
    "xla_metadata_call": builtin(_CALL, None, ports=_call_ports, local=_call_local),
    "jit": builtin(_CALL, None, ports=_call_ports, local=_jit_local),
    "device_put": builtin(
        _SAME,
        _same_layout,
        local=lambda site, x: jax.device_put(x, memory.space(site.op.results[0].on_host)),
        changes_memory=True,
    ),
    "layout_constraint": builtin(_SAME, _same_layout),
    "platform_index": builtin(example("-> ()"), whole_signature),
    "sharding_constraint": builtin(
        _SAME,
        _same_layout,
        local=lambda site, x: x,
        pieces=Padding(),
        aliases=True,
    ),
}
