"""What becomes of a program's residuals under a budget: kept, offloaded or computed again."""

from __future__ import annotations

import functools
from typing import NamedTuple

from autopar import thresholds
from autopar.planner.evaluation import Config, Evaluator, Solution
from autopar.transforms.offload import Offload, Room
from autopar.transforms.remat import Remat
from autopar.transforms.remat.policy import Policy, policies_of
from autopar.transforms.remat.split import SplitLayers


class Keeping(NamedTuple):
    """Bytes and seconds are those of the whole program, as if on one device."""

    split: SplitLayers | None
    remat: Remat | None
    offload: Offload | None
    kept_bytes: int  # on the devices
    sent_bytes: int
    seconds: float  # of what runs twice

    def into(self, config: Config) -> Config:
        return config._replace(split=self.split, remat=self.remat, offload=self.offload)


class Residuals:
    """`host_bytes` are for each device."""

    def __init__(
        self, planner: Evaluator, config: Config, recompute: bool, host_bytes: float
    ) -> None:
        self._planner, self._recompute, self._host_bytes = planner, recompute, host_bytes
        self._before, self._is_staged = config.before_residuals, config.stages is not None
        graph = planner.transformed(self._before)
        self._machine = planner.machine.on(graph.mesh)
        self.policies = policies_of(graph, self._machine)
        self._room = Room(0 if self._is_staged else max(host_bytes, 0), graph.mesh.devices)
        self.within = functools.cache(self._within)

    def _within(self, budget: float) -> Keeping:
        """The quickest that keeps at most so many bytes, or else the one that keeps the least.

        What the link to the host has time for costs no more than keeping it, so that comes first.
        """
        room, budget = self._room, max(budget, 0)
        spare = room.bytes * room.ways
        for _ in range(thresholds.OFFLOAD_ROUNDS):
            found = self._keeping(budget, spare, room)
            if found.kept_bytes <= budget or found.sent_bytes >= spare:
                break
            spare = found.sent_bytes
        if found.kept_bytes > budget and room.bytes:
            found = self._keeping(budget, 0, room)
        if found.kept_bytes > budget and room.bytes:
            found = self._keeping(budget, 0, room._replace(hidden=False))
        return found

    def _keeping(self, budget: float, spare: float, room: Room) -> Keeping:
        split, policy = self._policy(budget + spare)
        remat = Remat(policy.recomputed) if policy.recomputed else None
        offload, sent = None, 0
        if policy.kept_bytes > budget and room.bytes:
            graph = self._planner.transformed((*self._before, *filter(None, (split, remat))))
            offload, sent = Offload.propose(graph, self._machine, room, policy.kept_bytes - budget)
        return Keeping(split, remat, offload, policy.kept_bytes - sent, sent, policy.seconds)

    def _policy(self, budget: float) -> tuple[SplitLayers | None, Policy]:
        if not self._recompute:
            return None, self.policies.as_written
        if self._is_staged or not (split := self.policies.split(budget)):
            return None, self.policies.within(budget)
        graph = self._planner.transformed((*self._before, split))
        return split, policies_of(graph, self._machine).within(budget)

    def adjusts_to(self, keeping: Keeping, solution: Solution, given: float) -> bool:
        """Whether the hosts got more than was reckoned, so that later answers must send less.

        `given` is what they hold anyway.
        """
        sent = solution.usage.on_host - given
        ways = keeping.sent_bytes / max(sent, 1)
        is_uneven = ways * (1 + thresholds.MARGIN) < self._room.ways
        if not keeping.offload or not (is_uneven or sent > self._host_bytes):
            return False
        self._room = self._room._replace(ways=min(ways, self._room.ways / (1 + thresholds.MARGIN)))
        self.within.cache_clear()
        return True
