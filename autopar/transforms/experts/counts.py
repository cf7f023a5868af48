"""Proves that the sizes of groups count the keys of a sort, by what each key adds to them.

Keys below zero sort first, so they must count for the first group, as in `jnp.bincount`. Keys past
the last group sort last, and must count for none. Else a row's group would depend on other rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autopar.ir.program import Op, Value
from autopar.spmd.intervals import Interval, is_whole, limits
from autopar.spmd.routing import Rows, Sum
from autopar.transforms.experts.facts import Facts

_MOST_STEPS = 200  # of a proof, so that many of them take no more than linear time


class _Term(NamedTuple):
    interval: Interval  # with a row for each case of a key, and a column for each group
    reads_keys: bool


def counts_keys(facts: Facts, sizes: Value, keys: Value, permuted: Mapping[Value, Value]) -> bool:
    """`permuted` has values that hold another's elements in some order, and so count alike."""
    if not is_whole(keys.dtype) or (known := facts.of(keys)) is None:
        return False
    keys = _first(facts, keys)
    forms = [keys, *(y for y, x in permuted.items() if _first(facts, x) is keys)]
    proofs = (_Proof(facts, x, known.interval.overall(), sizes.size) for x in forms)
    return any(proof.adds_up(sizes, 0) for proof in proofs)


def _first(facts: Facts, value: Value) -> Value:
    while (earlier := facts.same.get(value) or _handed_on(facts, value)) is not value:
        value = earlier
    return value


def _handed_on(facts: Facts, value: Value) -> Value:
    home, path = facts.home(value)
    return value if path else home


class _Proof:
    """`dim` is always the dimension of a value that runs over the groups, if one does."""

    def __init__(self, facts: Facts, keys: Value, bounds: Interval, groups: int) -> None:
        self._facts, self._keys, self._groups, self._steps = facts, keys, groups, 0
        low, high = map(int, bounds)
        cases = [(low, -1, 0)] * (low < 0) + [(g, g, g) for g in range(groups) if low <= g <= high]
        cases += [(max(low, groups), high, groups)] * (high >= groups)
        lows, highs, self._wanted = np.array(cases, float).T[..., None]
        self._cases = Interval(lows, highs)

    def adds_up(self, value: Value, dim: int) -> bool:
        """Whether the sums over all other dimensions are the counts."""
        facts, value = self._facts, _handed_on(self._facts, value)
        if (op := value.producer) is None or op.regions:
            return False
        if value.size == self._keys.size * self._groups and (term := self._term(value, dim)):
            hits = (self._wanted == np.arange(self._groups)).astype(int)
            return term.interval.within(hits, hits)
        if limits(value.dtype).high < self._keys.size:
            return False
        part, meaning = facts.part(op), facts.reader.meaning(op)
        if isinstance(part, Sum):
            kept = [d for d in range(op.operands[0].ndim) if d not in part.dims]
            return self.adds_up(op.operands[0], kept[dim])
        if isinstance(part, Rows):
            return part.how == "add" and value.ndim == 1 and self._tallies(op, part)
        is_cast = meaning.pointwise and meaning.moves_data and len(op.operands) == 1
        return is_cast and self.adds_up(op.operands[0], dim)

    def _tallies(self, op: Op, part: Rows) -> bool:
        start, indices, ones = op.operands
        if (self._facts.number(start), self._facts.number(ones)) != (0, 1):
            return False
        if indices.size != self._keys.size or not (term := self._term(indices, None)):
            return False
        highest = np.where(part.drops & (self._wanted == self._groups), np.inf, self._wanted)
        drops = part.drops or self._groups not in self._wanted
        return drops and term.interval.within(self._wanted, highest)

    def _term(self, value: Value, dim: int | None) -> _Term | None:
        """An element as a function of one key and one group."""
        facts, value = self._facts, _handed_on(self._facts, value)
        self._steps += 1
        if value is self._keys:
            return _Term(self._cases, True) if dim is None else None
        if (number := facts.number(value)) is not None:
            return _Term(Interval.of(number, number), False)
        if dim is not None and value.size == self._groups:
            row = facts.reader.constant(value)
            if row is not None and is_whole(row.dtype):
                return _Term(Interval.of(row.reshape(1, -1), row.reshape(1, -1)), False)
        op = value.producer
        term = self._made_by(op, dim) if op and self._steps < _MOST_STEPS else None
        if term is None or not term.interval.within(*limits(value.dtype)):
            # Such as `key + 8`, which may overflow. It does no harm where it is not selected.
            return _Term(limits(value.dtype), False) if is_whole(value.dtype) else None
        once = self._keys.size * (1 if dim is None else self._groups)
        return term if value.size == once or not term.reads_keys else None

    def _made_by(self, op: Op, dim: int | None) -> _Term | None:
        facts, meaning = self._facts, self._facts.reader.meaning(op)
        if (repeated := facts.repeats(op)) is not None:
            if dim is None or dim in repeated:
                return self._term(op.operands[0], None)
            signature = facts.reader.signature(op)
            factors, (dims,) = signature.results[0][dim], signature.operands
            if not factors or factors not in dims:
                return None
            own = dims.index(factors)
            is_all = op.operands[0].shape[own] == self._groups
            return self._term(op.operands[0], own) if is_all else None
        if not (meaning.pointwise and meaning.bounds):
            return None
        terms = []
        for x in op.operands:
            has_dim = dim is not None and x.ndim > 0 and x.shape[dim] == self._groups
            if (term := self._term(x, dim if has_dim else None)) is None:
                return None
            terms.append(term)
        interval = facts.bounds(op, [Interval(*term.interval) for term in terms])
        return interval and _Term(interval, any(term.reads_keys for term in terms))
