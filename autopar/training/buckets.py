"""Picks the number of rows and the few shapes that a run's batches will have."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autopar.models import Sizes
from autopar.training.dealing import deal, row_loads

_COUNTS = (4, 5, 6, 7, 8)  # of shapes, each of which is a compilation
_AIM = 0.08  # the padding for which another shape is not worth its compilation
_UNEVEN = 0.02  # the padding that more, shorter rows may cost
_DEVIATIONS = 4.5  # a step in 300,000 lies further above the mean
_GROWTH = 1.125  # between the shapes for those that do

Steps = Sequence[Sequence[int]]  # the numbers of each step's records


class Packed(NamedTuple):
    rows: list[list[int]]  # the numbers of each row's records
    sizes: Sizes


class Buckets:
    """Shapes for batches of `rows` packed rows. The last holds all the others.

    They follow from the data and a sample of its steps, and not from where a run starts or ends,
    so a run that is resumed or extended compiles the same programs.

    Args:
        needs: [records, 3]: the tokens, patches and segments of each record.
        sample: Steps like those to come.
        rows: In every batch.
        unit: Patches in a token, or 0 for a model that takes none.
        counts: How many shapes there may be, the preferred number first.
    """

    def __init__(
        self,
        needs: NDArray[Any],
        sample: Steps,
        rows: int,
        unit: int,
        counts: Sequence[int] = _COUNTS,
    ) -> None:
        self.needs, self.rows, self._unit = needs, rows, unit
        self._dealt = {tuple(records): deal(needs[list(records), :2], rows) for records in sample}
        fullest = np.array(
            [row_loads(needs[list(own)], self._row_of(own), rows).max(axis=0) for own in sample]
        )
        ceiling = np.maximum(fullest.max(axis=0), _rare_load(needs, len(sample[0]), rows))
        # Spare segments cost next to nothing, so all shapes have plenty.
        segments = 1 << max(3, int(2 * ceiling[2] - 1).bit_length()) if unit else 0
        steps, top = self._rounded(fullest[:, :2]), self._rounded(ceiling[:2])
        real = needs[np.concatenate(sample), :2].sum(axis=0) / rows
        # Where even exact shapes would be poorly filled, more of them would not help.
        hopeless = (real < (1 - _AIM) * steps.sum(axis=0))[real > 0].any()
        for count in counts[:1] if hopeless else counts:
            shapes = _least_padding(steps, top, count)
            used = shapes[(shapes >= steps[:, None]).all(axis=2).argmax(axis=1)]
            if (real >= (1 - _AIM) * used.sum(axis=0))[real > 0].all():
                break
        self.shapes = [Sizes(seq, patches, segments) for seq, patches in shapes.tolist()]

    def padding(self, steps: Steps) -> tuple[float, float]:
        """The shares of these steps' tokens and patches that are padding.

        With no pictures, the few patches that keep a tower's shapes alive do not count.
        """
        real = self.needs[np.concatenate(steps), :2].sum(axis=0)
        held = self.rows * np.sum([self.pack(records).sizes[:2] for records in steps], axis=0)
        tokens, patches = np.where(real > 0, 1 - real / np.maximum(held, 1), 0).tolist()
        return tokens, patches

    def pack(self, records: Sequence[int]) -> Packed:
        row_of, rows = self._row_of(records), [list[int]() for _ in range(self.rows)]
        for record, row in zip(records, row_of, strict=True):
            rows[row].append(record)
        fullest = row_loads(self.needs[list(records)], row_of, self.rows).max(axis=0)
        sizes = next((sizes for sizes in self.shapes if (fullest <= sizes).all()), self.shapes[-1])
        while (short := fullest > sizes).any():
            grown = np.where(short, np.multiply(sizes, (_GROWTH, _GROWTH, 2)), sizes).astype(int)
            seq, patches = self._rounded(grown[:2]).tolist()
            sizes = Sizes(seq, patches, int(grown[2]))
        return Packed(rows, sizes)

    def _row_of(self, records: Sequence[int]) -> NDArray[np.intp]:
        known = self._dealt.get(tuple(records))
        return deal(self.needs[list(records), :2], self.rows) if known is None else known

    def _rounded(self, loads: NDArray[Any]) -> NDArray[np.int64]:
        """Up to sizes that matrix units and meshes divide. A tower always gets some patches."""
        small = np.array([64, 16 * self._unit or 1])
        step = np.where(loads > 1024, 2 * small, small)
        least = np.array([1, bool(self._unit)])
        rounded: NDArray[np.int64] = -(-np.maximum(loads, least) // step) * step
        return rounded


def row_counts(needs: NDArray[Any], sample: Steps, multiple: int) -> list[int]:
    """The number of rows to try first, and then those that free memory at a cost in padding.

    Short rows suit attention kernels, and let the planner cut micro-batches. So the first is the
    most rows that can be filled evenly, and that the largest record does not make longer.
    """
    batch, needs = len(sample[0]), needs[:, :2]
    counts = [multiple]
    while counts[-1] < batch:
        counts.append(min(2 * counts[-1], math.ceil(batch / multiple) * multiple))

    def fills(rows: int) -> bool:
        if (rows * needs.max(axis=0) * (1 - _UNEVEN) > batch * needs.mean(axis=0)).any():
            return False
        steps = [needs[list(records)] for records in sample[:16]]
        held = sum(rows * row_loads(own, deal(own, rows), rows).max(axis=0) for own in steps)
        return bool(np.all(sum(own.sum(axis=0) for own in steps) >= (1 - _UNEVEN) * held))

    return counts[len(list(itertools.takewhile(fills, counts[1:]))) :]


def _rare_load(needs: NDArray[Any], batch: int, rows: int) -> NDArray[np.int64]:
    """What a row must hold for nearly every step that the sample lacks."""
    total = batch * needs.mean(axis=0) + _DEVIATIONS * math.sqrt(batch) * needs.std(axis=0)
    largest = needs.max(axis=0)
    load: NDArray[np.int64] = np.clip(total // rows, largest, math.ceil(batch / rows) * largest)
    return load.astype(np.int64)


def _least_padding(steps: NDArray[Any], ceiling: NDArray[Any], most: int) -> NDArray[Any]:
    """At most so many shapes for `steps`, the smallest first and `ceiling` last."""
    levels = np.quantile(steps, np.linspace(0, 1, 33), axis=0, method="higher")
    options = np.array(list(itertools.product(*map(np.unique, levels.T))))
    scale = np.maximum(steps.mean(axis=0), 1)
    price, top = (options / scale).sum(axis=1), (ceiling / scale).sum()
    costs = np.where((options[:, None] >= steps).all(axis=2), price[:, None], top)
    chosen: list[int] = []
    for _ in range(4 * (most - 1)):  # each in turn is chosen anew, beside the others
        others = chosen[len(chosen) == most - 1 :]
        rest = costs[others].min(axis=0, initial=top)
        chosen = [*others, int(np.minimum(costs, rest).sum(axis=1).argmin())]
    useful = sorted({option for option in chosen if price[option] < top}, key=price.__getitem__)
    return np.concatenate([options[useful], [ceiling]])
