"""What every transform is."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from autopar.cost.priced import Priced
from autopar.spmd.graph import Graph


@dataclass(frozen=True)
class Transform(abc.ABC):
    """Its fields are counts, names and tuples of them, so it can be cached and saved."""

    name: ClassVar[str]  # in saved plans, and in messages

    @abc.abstractmethod
    def apply(self, graph: Graph) -> Graph:
        """A new graph, with the same inputs and outputs.

        A config that does not suit the program can come from a file, and raises AutoparError.
        """


@dataclass(frozen=True)
class Speedup(Transform):
    """A transform that is tried for time alone, whatever the limit on memory."""

    @classmethod
    @abc.abstractmethod
    def propose(cls, plan: Priced) -> Iterable[Transform]:
        """The configs that may mend this plan. Each costs a search, so a good plan gets none."""
