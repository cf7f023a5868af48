"""Which links of a TPU slice a collective occupies, and for how long.

The replay judges autopar's cost model, so these figures and formulas are kept apart from it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

HOP_SECONDS = 1e-6


class Chip(NamedTuple):
    hertz: float
    flops: float  # a second, in bfloat16
    link_bytes: float  # a second, in each direction
    ring: int  # only a side that is a multiple of this has wraparound links


CHIPS = {
    "TPU v5 lite": Chip(hertz=1.5e9, flops=197e12, link_bytes=45e9, ring=16),
    "TPU v5": Chip(hertz=1.75e9, flops=459e12, link_bytes=90e9, ring=4),
    "TPU v6 lite": Chip(hertz=1.75e9, flops=918e12, link_bytes=90e9, ring=16),
}


class Transfer(NamedTuple):
    seconds: float
    links: np.ndarray  # a mask of shape `Torus.links`


class Torus:
    """`places` has a row of coordinates for each device, in the order of the program's ids."""

    def __init__(self, chip: Chip, places: np.ndarray) -> None:
        self.chip, self.places, self.sides = chip, places, places.max(0) + 1
        self.wraps = self.sides % chip.ring == 0
        # A link is known by its dimension, by whether it leads up, and by the chip that it leaves.
        self.links = (len(self.sides), 2, *self.sides)

    @classmethod
    def of(cls, mesh: Mesh) -> Torus:
        devices = list(mesh.devices.flat)
        return cls(CHIPS[devices[0].device_kind], np.array([device.coords for device in devices]))

    def transfer(self, kind: str, groups: np.ndarray, size: float) -> Transfer:
        """`size` is the bytes of one device's operands. A permute's groups are its pairs."""
        if kind == "collective-permute":
            return self._permute(groups, size)
        members, links = self.places[groups[0]], np.zeros(self.links, bool)
        counts, extents = np.array([len(set(at)) for at in members.T]), np.ptp(members, axis=0)
        if not (used := extents > 0).any():
            return Transfer(0.0, links)
        links[used] = True
        # A whole ring sends both ways. Groups that interleave share the links between members.
        ways = np.where(self.wraps & (counts == self.sides), 2, 1)[used]
        lanes = ways * (counts - 1)[used] / extents[used]
        hops, n = np.sum(extents[used] / ways), len(members)
        if kind == "all-to-all":  # a quarter of a line's bytes cross its middle in each direction
            per_link = np.max(size * counts[used] / 4 / lanes)
        else:
            shard = size if kind == "all-gather" else size / n
            per_link = shard * (n - 1) / lanes.sum()
        rounds = 2 if kind == "all-reduce" else 1  # a reduce-scatter, then an all-gather
        return Transfer(rounds * self._seconds(per_link, hops), links)

    def _permute(self, pairs: np.ndarray, size: float) -> Transfer:
        routes = [self._route(source, target) for source, target in pairs]
        load = np.zeros(self.links, int)
        for link in (link for route in routes for link in route):
            load[link] += 1
        return Transfer(self._seconds(size * load.max(), max(map(len, routes))), load > 0)

    def _route(self, source: int, target: int) -> list[tuple[int, ...]]:
        """The links of a shortest path that finishes each dimension before it starts the next."""
        at, route = list(self.places[source]), []
        for dim, (goal, side) in enumerate(zip(self.places[target], self.sides, strict=True)):
            up = (goal - at[dim]) % side < side / 2 if self.wraps[dim] else goal > at[dim]
            while at[dim] != goal:
                route.append((dim, int(up), *at))
                at[dim] = (at[dim] + (1 if up else -1)) % side
        return route

    def _seconds(self, per_link: float, hops: float) -> float:
        return float(per_link / self.chip.link_bytes + hops * HOP_SECONDS)
