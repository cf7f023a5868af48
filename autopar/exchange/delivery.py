"""The per-device code that carries out a Route."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopar.exchange import device
from autopar.exchange.routing import Round, Route
from autopar.layouts.layout import Shape


def deliver(route: Route, sources: Sequence[Array], targets: Sequence[Array]) -> list[Array]:
    """Writes every message over `targets`, which hold the background (zeros, or a pad value)."""
    results = list(targets)

    def run(round_: Round, arrays: Sequence[Array]) -> None:
        block = _read(route, round_, arrays)
        if not round_.is_local:
            pairs = [(message.sender, message.receiver) for message in round_.messages]
            block = device.permute(block, route.axes, pairs)
        for target in sorted({message.copy.target for message in round_.messages}):
            results[target] = _write(route, round_, target, block, results[target])

    for round_ in route.rounds:
        run(round_, sources)
    arrived = tuple(results)
    for round_ in route.echoes:
        run(round_, arrived)
    return results


def _read(route: Route, round_: Round, sources: Sequence[Array]) -> Array:
    window, blocks = round_.window, []
    used = sorted({message.copy.source for message in round_.messages})
    for source in used:
        starts = {m.sender: m.copy.source_start for m in round_.messages if m.copy.source == source}
        padded = _with_room(sources[source], list(starts.values()), window)
        blocks.append(lax.dynamic_slice(padded, _mine(route, starts), window))
    which = {message.sender: (used.index(message.copy.source),) for message in round_.messages}
    return lax.select_n(_mine(route, which)[0], *blocks) if len(blocks) > 1 else blocks[0]


def _write(route: Route, round_: Round, target: int, block: Array, into: Array) -> Array:
    window = round_.window
    copies = {m.receiver: m.copy for m in round_.messages if m.copy.target == target}
    starts = {receiver: copy.target_start for receiver, copy in copies.items()}
    padded, start = _with_room(into, list(starts.values()), window), _mine(route, starts)
    nothing = (0, *window[1:])
    sizes = {d: copies[d].size if d in copies else nothing for d in range(route.devices)}
    if any(size != window for size in sizes.values()):
        inside = jnp.ones(window, bool)
        for dim, size in enumerate(_mine(route, sizes)):
            inside &= lax.broadcasted_iota(jnp.int32, window, dim) < size
        block = lax.select(inside, block, lax.dynamic_slice(padded, start, window))
    return lax.slice(lax.dynamic_update_slice(padded, block, start), (0,) * into.ndim, into.shape)


def _mine(route: Route, rows: Mapping[int, Shape]) -> list[Any]:
    """This device's row of a table. Entries that all devices share stay constants."""
    table = np.array([rows.get(d, next(iter(rows.values()))) for d in range(route.devices)])
    return [
        column[0]
        if (column == column[0]).all()
        else jnp.asarray(column)[lax.axis_index(route.axes)]
        for column in table.astype(np.int32).T
    ]


def _with_room(x: Array, starts: Sequence[Shape], window: Shape) -> Array:
    """Pads so that no window overruns, since a dynamic slice would shift it."""
    overrun = np.maximum(np.max(starts, axis=0) + window - np.array(x.shape), 0)
    if not overrun.any():
        return x
    widths = [(0, int(extra)) for extra in overrun]
    return device.on_data(lambda data: jnp.pad(data, widths + [(0, 0)] * (data.ndim - x.ndim)), x)
