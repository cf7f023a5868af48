"""One device's grouped matmul, as far as its kernel and its cost depend on it."""

from typing import Any, NamedTuple

import jax
import numpy as np


class Call(NamedTuple):
    """`[rows, k] x [groups, k, n] -> [rows, n]`, or if it `contracts` each group's rows,
    `[rows, k] x [rows, n] -> [groups, k, n]`."""

    rows: int
    k: int
    n: int
    groups: int
    contracts: bool
    dtypes: tuple[Any, Any, Any]  # of the two factors and the result
    precision: Any = None
    room: int = 1  # the groups are expected to cover one in so many rows
    zeroes: bool = True  # else the result's rows after the last group may hold anything
    transposed: bool = False  # the matrices come as `[groups, n, k]`, as for a gradient

    def operands(self) -> list[jax.ShapeDtypeStruct]:
        sides = (self.n, self.k) if self.transposed else (self.k, self.n)
        second = (self.rows, self.n) if self.contracts else (self.groups, *sides)
        shapes, dtypes = ((self.rows, self.k), second, (self.groups,)), (*self.dtypes[:2], np.int32)
        return list(map(jax.ShapeDtypeStruct, shapes, dtypes))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.groups, self.k, self.n) if self.contracts else (self.rows, self.n)
