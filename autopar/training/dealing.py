"""Deals a step's records into rows, so that the rows get equal shares of tokens and of patches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEAR_ENOUGH = 1.005  # times what no dealing can beat
_TRADES_A_ROW = 8


def deal(needs: NDArray[Any], rows: int) -> NDArray[np.intp]:
    """The row of each record. `needs` is [records, kinds], and every kind is balanced at once.

    The largest records are placed first, and then the fullest row trades with the others. There is
    no matmul and no unstable sort, so that hosts with different processors agree.
    """
    least = np.maximum(needs.sum(axis=0) / rows, needs.max(axis=0))
    shares = needs / np.maximum(least, 1)
    loads, row_of = np.zeros((rows, needs.shape[1])), np.zeros(len(needs), np.intp)
    for record in np.argsort(-shares.max(axis=1), kind="stable"):
        # This adds the least to the sum of squares: patches go where there are few patches.
        row_of[record] = row = (loads * shares[record]).sum(axis=1).argmin()
        loads[row] += shares[record]

    # With an empty record in each row, a trade can also be a gift.
    shares = np.concatenate([shares, np.zeros_like(loads)]).T
    row_of, by_kind = np.concatenate([row_of, np.arange(rows)]), loads.T
    for _ in range(_TRADES_A_ROW * rows):
        if by_kind.max() <= _NEAR_ENOUGH or not _trade(shares, row_of, by_kind):
            break
    return row_of[: len(needs)]


def row_loads(needs: NDArray[Any], row_of: NDArray[np.intp], rows: int) -> NDArray[np.int64]:
    """[rows, kinds]: what each row holds."""
    loads = np.zeros((rows, needs.shape[1]), np.int64)
    np.add.at(loads, row_of, needs)
    return loads


def _trade(shares: NDArray[Any], row_of: NDArray[np.intp], loads: NDArray[Any]) -> bool:
    """Swaps the two records that relieve the fullest row most, if any do."""
    fullest = loads.max(axis=0).argmax()
    own = np.flatnonzero(row_of == fullest)
    moved = shares[:, own, None] - shares[:, None]  # [kinds, own records, all records]
    after = np.maximum(loads[:, fullest, None, None] - moved, loads[:, None, row_of] + moved)
    given, taken = np.unravel_index(after.max(axis=0).argmin(), after.shape[1:])
    if after[:, given, taken].max() >= loads.max() - 1e-9:
        return False
    other = row_of[taken]
    loads[:, fullest] -= moved[:, given, taken]
    loads[:, other] += moved[:, given, taken]
    row_of[own[given]], row_of[taken] = other, fullest
    return True
