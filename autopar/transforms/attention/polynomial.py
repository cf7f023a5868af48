"""Exact algebra on a matrix of scores. Two spellings of one formula get the same normal form."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

Number = int | Fraction


class Atom(NamedTuple):
    """A variable, or a function that is not a polynomial of its argument, which is the `key`.

    A flag is 0 or 1. An index is the position along a dimension. A sum runs over the keys.
    """

    kind: Literal["scores", "array", "flag", "index", "exp", "log", "tanh", "abs", "sum"]
    key: Hashable
    by_key: bool = False  # it may differ from one key of attention to the next
    of_scores: bool = False  # it depends on the scores


Monomial = frozenset[tuple[Atom, Number]]


@dataclass(frozen=True)
class Polynomial:
    """Powers may be negative. What has no such form raises ArithmeticError."""

    terms: frozenset[tuple[Monomial, Number]]

    @staticmethod
    def of(x: Polynomial | Atom | Number) -> Polynomial:
        if isinstance(x, Polynomial):
            return x
        return _sum([(frozenset([(x, 1)]), 1) if isinstance(x, Atom) else (frozenset(), x)])

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial, _ in self.terms for atom, _ in monomial}

    @property
    def constant(self) -> Number:
        return dict(self.terms).get(frozenset(), 0)

    def has_only(self, *kinds: str) -> bool:
        return all(atom.kind in kinds for atom in self.atoms)

    def linear(self) -> dict[Atom, Number]:
        """The coefficient of each atom."""
        found = {atom: c for monomial, c in self.terms for atom, _ in monomial}
        if (
            self
            != sum((Polynomial.of(atom) * c for atom, c in found.items()), ZERO) + self.constant
        ):
            raise ArithmeticError
        return found

    def given(self, flags: Mapping[Atom, int]) -> Polynomial:
        return _sum(
            (frozenset(pair for pair in monomial if pair[0] not in flags), c)
            for monomial, c in self.terms
            if all(flags.get(atom, 1) for atom, _ in monomial)
        )

    def derivative(self, by: Atom) -> Polynomial:
        """Through tanh, but no other function."""
        total = ZERO
        for monomial, c in self.terms:
            for atom, power in monomial:
                inner = ONE if atom == by else ZERO
                if atom.kind == "tanh":
                    inner = (1 - Polynomial.of(atom) ** 2) * argument(atom).derivative(by)
                total += (
                    _sum([(_product(monomial, [(atom, -1)]), c * power)]) * inner
                    if inner.terms
                    else 0
                )
        return total

    def summed(self, count: int) -> Polynomial:
        """Over so many keys."""
        total = ZERO
        for monomial, c in self.terms:
            varying = frozenset(pair for pair in monomial if pair[0].by_key)
            inner = _applied("sum", _sum([(varying, 1)]), by_key=False) if varying else count
            total += _sum([(monomial - varying, c)]) * inner
        return total

    def exp(self) -> Polynomial:
        """A shift of each row, such as by its maximum, becomes a factor of its own."""
        shifts = [
            (monomial, c)
            for monomial, c in self.terms
            if any(x.of_scores for x, _ in monomial) and not any(x.by_key for x, _ in monomial)
        ]
        rest = self - _sum(shifts)
        product = _applied("exp", rest) if rest.terms else ONE
        for monomial, c in shifts:
            (atom, power), *others = monomial
            is_log = atom.kind == "log" and power == 1 and not others
            product *= (argument(atom) if is_log else _applied("exp", _sum([(monomial, 1)]))) ** c
        return product

    def log(self) -> Polynomial:
        if not self.is_positive or self._single()[1] != 1:
            raise ArithmeticError
        logs = (
            (argument(x) if x.kind == "exp" else _applied("log", Polynomial.of(x))) * power
            for x, power in self._single()[0]
        )
        return sum(logs, ZERO)

    def tanh(self) -> Polynomial:
        return _applied("tanh", self)

    @property
    def is_positive(self) -> bool:
        sums = (argument(atom) for atom in self.atoms if atom.kind == "sum")
        has_sign = self.has_only("exp", "sum") and all(x.is_positive for x in sums)
        return has_sign and len(self.terms) == 1 and self._single()[1] > 0

    def _single(self) -> tuple[Monomial, Number]:
        if len(self.terms) != 1:
            raise ArithmeticError
        return next(iter(self.terms))

    def __abs__(self) -> Polynomial:
        return self if self.is_positive else _applied("abs", self)

    def __add__(self, other: Polynomial | Number) -> Polynomial:
        return _sum([*self.terms, *Polynomial.of(other).terms])

    def __mul__(self, other: Polynomial | Number) -> Polynomial:
        theirs = Polynomial.of(other).terms
        return _sum((_product(a, b), c * d) for a, c in self.terms for b, d in theirs)

    def __pow__(self, power: Number) -> Polynomial:
        if len(self.terms) != 1 and power in range(5):
            return functools.reduce(operator.mul, [self] * int(power), ONE)
        monomial, c = self._single()
        has_flags = any(atom.kind == "flag" for atom, _ in monomial)
        if (power <= 0 and has_flags) or (c != 1 and power % 1):
            raise ArithmeticError
        scale = 1 if c == 1 else Fraction(c) ** int(power)
        return _sum([(_product((atom, own * power) for atom, own in monomial), scale)])

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | Number) -> Polynomial:
        return self + -other

    def __rsub__(self, other: Number) -> Polynomial:
        return -self + other

    def __truediv__(self, other: Polynomial) -> Polynomial:
        return self * other**-1


def argument(atom: Atom) -> Polynomial:
    assert isinstance(atom.key, Polynomial)
    return atom.key


def assignments(flags: Iterable[Atom]) -> Iterator[dict[Atom, int]]:
    flags = list(flags)
    return ({x: case >> at & 1 for at, x in enumerate(flags)} for case in range(2 ** len(flags)))


def _applied(
    kind: Literal["exp", "log", "tanh", "abs", "sum"], x: Polynomial, by_key: bool = True
) -> Polynomial:
    atoms = x.atoms
    varies = by_key and any(atom.by_key for atom in atoms)
    return Polynomial.of(Atom(kind, x, varies, any(atom.of_scores for atom in atoms)))


def _product(*factors: Iterable[tuple[Atom, Number]]) -> Monomial:
    powers: defaultdict[Atom, Number] = defaultdict(int)
    for atom, power in (pair for factor in factors for pair in factor):
        powers[atom] = 1 if atom.kind == "flag" else powers[atom] + power
    return frozenset(pair for pair in powers.items() if pair[1])


def _sum(terms: Iterable[tuple[Monomial, Number]]) -> Polynomial:
    totals: defaultdict[Monomial, Number] = defaultdict(int)
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    return Polynomial(frozenset(term for term in totals.items() if term[1]))


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)
