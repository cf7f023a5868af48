"""The two walks over a graph of any kind. Neither recurses, since a program can be long."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from graphlib import CycleError
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def reachable(
    starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]
) -> Iterator[Item]:
    """The starts and all that they lead to, each once and the nearest first."""
    seen = dict.fromkeys(starts)
    pending = deque(seen)
    while pending:
        yield (item := pending.popleft())
        for other in neighbours(item):
            if other not in seen:
                seen[other] = None
                pending.append(other)


def post_order(roots: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """The roots in their order, each after all that it needs. Raises CycleError if it cannot be."""
    done: set[Item] = set()
    waiting: set[Item] = set()
    pending = list(roots)[::-1]
    while pending:
        item = pending[-1]
        if item in done:
            pending.pop()
        elif item not in waiting and (missing := [x for x in needs(item) if x not in done]):
            waiting.add(item)
            if not waiting.isdisjoint(missing):
                raise CycleError("", list(waiting))
            pending += reversed(missing)
        else:
            waiting.discard(item)
            done.add(item)
            yield item
