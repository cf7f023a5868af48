"""Reads a value that is computed from the scores as a polynomial.

Whatever has no formula becomes a variable of its own, so a polynomial is always exact.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from autopar.analysis.copies import Copies
from autopar.ir.program import Op, Value
from autopar.spmd.rewriter import Rewriter
from autopar.spmd.routing import Count
from autopar.transforms.attention import views
from autopar.transforms.attention.polynomial import (
    ONE,
    ZERO,
    Atom,
    Polynomial,
    argument,
    assignments,
)
from autopar.transforms.attention.views import TANGLED, Dims, NotAttention, View
from autopar.traversal import reachable

INFINITY = 2**1100  # beyond any float, and still a number
HIDDEN = -9000  # a logit so far down has no weight. BERT's -10,000 is -9,984 in bfloat16.
MOST_FLAGS = 8  # whose every assignment is tried
_DEEPEST, _MOST_TERMS = 100, 256
SCORES = Atom("scores", None, by_key=True, of_scores=True)


class Reader:
    """`matrices` has the dimensions of each value that is as large as the scores and follows from
    them, the first being the scores. `region` has the values of each row too."""

    def __init__(
        self,
        copies: Copies,
        constants: Rewriter,
        matrices: Mapping[Value, Dims],
        region: Collection[Value],
    ) -> None:
        self._copies, self._constants, self._matrices, self._region = (
            copies,
            constants,
            matrices,
            region,
        )
        self._scores = next(iter(matrices))
        self.sizes = {part.name: part.high for part in views.parts(matrices[self._scores])}
        self._known: dict[View, Polynomial] = {}
        self.arrays: dict[Atom, View] = {}  # of each array and flag, in the order of reading
        self.marks: dict[Atom, Any] = {}  # for a flag that is where its array has this value
        # For a flag that depends only on key minus query: the queries' name, and the flag for each
        # difference from the least on.
        self.bands: dict[Atom, tuple[str, np.ndarray]] = {}
        self.equalities: dict[Atom, list[Atom]] = {}  # for a flag that says two arrays are equal
        self.coarsest = float(np.finfo(np.float32).eps)  # of the types in which logits are summed

    def read(self, value: Value, dims: Dims, depth: int = 0) -> Polynomial:
        view = View(self._copies.home(value), dims)
        if self._matrices.get(view.value, dims) != dims:
            raise NotAttention(TANGLED)
        if view not in self._known:
            found = None
            with contextlib.suppress(ArithmeticError):
                found = self._derived(view, depth + 1) if depth < _DEEPEST else None
            is_small = found is not None and len(found.terms) <= _MOST_TERMS
            self._known[view] = found if found and is_small else self._variable(view)
        return self._known[view]

    @property
    def adds_to_a_log(self) -> bool:
        """As logsumexp adds a row's maximum, in which the logarithm may be lost."""
        sums = (x.atoms for x in self._known.values() if len(x.terms) > 1)
        rows = (atoms for atoms in sums if not any(atom.by_key for atom in atoms))
        return any(atom.kind == "log" for atoms in rows for atom in atoms)

    def may_be_a_mask(self, array: Atom) -> bool:
        """Whether it is computed from a number that could hide a key."""
        known = map(self._constants.constant, self._floats_behind(array))
        return any(x is not None and (np.abs(x) >= -HIDDEN).any() for x in known)

    def is_passed_in(self, array: Atom) -> bool:
        """Whether it is computed from floats of which nothing is known."""
        inputs = (x for x in self._floats_behind(array) if not x.producer)
        return any(self._constants.constant(x) is None for x in inputs)

    def _floats_behind(self, array: Atom) -> Iterable[Value]:
        def sources(x: Value) -> Iterable[Value]:
            return map(self._copies.home, x.producer.operands) if x.producer else ()

        near = itertools.islice(reachable([self.arrays[array].value], sources), _DEEPEST)
        return (x for x in near if jnp.issubdtype(x.dtype, jnp.floating))

    def _derived(self, view: View, depth: int) -> Polynomial | None:
        (value, dims), op = view, view.value.producer
        if value is self._scores:
            return Polynomial.of(SCORES)
        if not value.ndim and (number := self._constants.scalar(value)) is not None:
            return _exactly(number)
        if op is None or op.regions or op.has_effects:
            return None
        traits, x = self._constants.meaning(op), op.operands[0] if op.operands else value
        if traits.routing and isinstance(part := traits.routing(op), Count):
            return self._index(dims[part.dim]) if _counts_exactly(value) else None
        if (before := views.operand_dims(op, traits, dims)) is not None:
            return self.read(x, before, depth)
        if traits.sums and (own := self._matrices.get(self._copies.home(x))):
            if views.result_dims(op, traits, own) != dims or "key" in views.names(dims):
                raise NotAttention(TANGLED)
            return self.read(x, own, depth).summed(self.sizes["key"])
        if not (formula := traits.formula and traits.formula(op)):
            return None
        own_dims = (
            tuple(d if n > 1 else () for d, n in zip(dims, y.shape, strict=False))
            for y in op.operands
        )
        operands = [self.read(y, own, depth) for y, own in zip(op.operands, own_dims, strict=True)]
        return self._computed(view, op, formula, operands)

    def _computed(
        self, view: View, op: Op, formula: Callable[..., Any], operands: list[Polynomial]
    ) -> Polynomial | None:
        value, traits = view.value, self._constants.meaning(op)
        if all(x.has_only("flag") for x in operands):
            return _tabulated(formula, operands, value)
        if value.dtype == bool:
            return self._compared(view, formula, operands) if len(operands) == 2 else None
        is_float = jnp.issubdtype(value.dtype, jnp.floating) and value.itemsize > 1
        try:
            found: Polynomial = formula(*operands)
        except TypeError:  # such as a maximum
            return None
        if any(atom.kind in ("index", "abs") for atom in found.atoms):
            is_whole = all(c % 1 == 0 for _, c in found.terms)
            fits = is_whole and _counts_exactly(value) and found.has_only("index", "abs")
            return found if fits else None
        if not is_float or (
            traits.moves_data and len(operands) == 1 and not views.is_cast(op, traits)
        ):
            return None
        if value in self._region and traits.addends and SCORES in found.atoms:
            self.coarsest = max(self.coarsest, float(jnp.finfo(value.dtype).eps))  # type: ignore[no-untyped-call]
        return found if value in self._region or op.origin.backward or _is_sum(found) else None

    def _compared(
        self, view: View, formula: Callable[..., Any], operands: Sequence[Polynomial]
    ) -> Polynomial | None:
        difference = operands[0] - operands[1]
        if difference.is_positive:
            return Polynomial.of(int(formula(1, 0)))
        for name in views.names(view.dims) - {"key"}:
            with contextlib.suppress(ArithmeticError):
                return self._band(view, name, formula(self._along_offsets(difference, name), 0))
        (flag,) = (found := self._variable(view)).atoms or [None]
        sides = [atom for x in operands for atom in x.atoms if x == Polynomial.of(atom)]
        if flag and len(sides) == 2 and [formula(x, 0) for x in (-1, 0, 1)] == [0, 1, 0]:
            self.equalities[flag] = sides
        return found

    def _along_offsets(self, x: Polynomial, name: str) -> np.ndarray:
        """For each key minus query. Raises ArithmeticError if it depends on more."""
        offsets, terms = np.arange(1 - self.sizes[name], self.sizes["key"]), x.linear()
        slope = terms.pop(Atom("index", "key", by_key=True), 0)
        if terms.pop(Atom("index", name), 0) != -slope or any(atom.kind != "abs" for atom in terms):
            raise ArithmeticError
        sizes = (
            float(c) * np.abs(self._along_offsets(argument(a), name)) for a, c in terms.items()
        )
        return sum(sizes, float(slope) * offsets + float(x.constant))

    def _band(self, view: View, name: str, is_set: np.ndarray, mark: Any = True) -> Polynomial:
        if is_set.all() or not is_set.any():
            return Polynomial.of(int(is_set[0]))
        flag = Atom("flag", (name, is_set.tobytes()), by_key=True)
        self.arrays.setdefault(flag, view)
        self.marks.setdefault(flag, mark)
        self.bands[flag] = name, is_set
        return Polynomial.of(flag)

    def _index(self, dim: views.Dim) -> Polynomial | None:
        if not dim:
            return ZERO
        name = dim[0].name
        is_whole = dim == views.whole(name, self.sizes[name])
        return Polynomial.of(Atom("index", name, by_key=name == "key")) if is_whole else None

    def _variable(self, view: View) -> Polynomial:
        """A closed-over array is looked into: it may be a count, or a mask in two values."""
        value, mark = view.value, None
        contents = None if value in self._region else self._constants.constant(value)
        if contents is not None and value.size:
            contents, wide = np.asarray(contents), [dim for dim in view.dims if dim]
            ends = contents.min(), contents.max()
            with contextlib.suppress(ArithmeticError):
                low, high = map(_exactly, ends)
                is_count = len(wide) == 1 and _counts_exactly(value) and contents.dtype.kind in "iu"
                if (
                    is_count
                    and (np.diff(contents.ravel()) == 1).all()
                    and (at := self._index(wide[0]))
                ):
                    return at + low
                if ((contents == ends[0]) | (contents == ends[1])).all():
                    flag = self._constant_flag(
                        view, np.squeeze(contents == ends[1]), mark := ends[1]
                    )
                    return low + (high - low) * flag
        return self._atom(view, True if value.dtype == bool else mark)

    def _constant_flag(self, view: View, is_set: np.ndarray, mark: Any) -> Polynomial:
        wide = [dim for dim in view.dims if dim]
        if is_set.all():
            return ONE
        if len(wide) == 2 and all(map(self._index, wide)) and "key" in views.names(wide):
            is_set = is_set.T if wide[0][0].name == "key" else is_set
            if (is_set[1:, 1:] == is_set[:-1, :-1]).all():
                (name,) = views.names(wide) - {"key"}
                return self._band(view, name, np.append(is_set[:0:-1, 0], is_set[0]), mark)
        return self._atom(view, mark)

    def _atom(self, view: View, mark: Any) -> Polynomial:
        key, by_key = (self._copies.number(view.value), view.dims), "key" in views.names(view.dims)
        atom = Atom("array" if mark is None else "flag", key, by_key, view.value in self._region)
        self.arrays.setdefault(atom, view)
        self.marks.setdefault(atom, mark)
        return Polynomial.of(atom)


def _exactly(number: Any) -> Polynomial:
    if math.isnan(number := np.asarray(number).item()):
        raise ArithmeticError
    is_finite = math.isfinite(number)
    return Polynomial.of(Fraction(number) if is_finite else INFINITY if number > 0 else -INFINITY)


def _counts_exactly(value: Value) -> bool:
    """Whether its type holds any position. bfloat16 would round them, and int8 wrap them round."""
    return value.itemsize >= 4 and getattr(value.dtype, "kind", "") in ("i", "f")


def _is_sum(x: Polynomial) -> bool:
    """Whether it only adds arrays up and masks them, so that each is a bias as it stands."""
    own = [([pair for pair in monomial if pair[0].kind != "flag"], c) for monomial, c in x.terms]
    arrays = [(pairs, c) for pairs, c in own if pairs]
    return x.has_only("flag", "array") and all(len(p) == p[0][1] == abs(c) == 1 for p, c in arrays)


def _tabulated(
    formula: Callable[..., Any], operands: Sequence[Polynomial], result: Value
) -> Polynomial:
    """Of flags and numbers alone, any formula is a polynomial: that of its table of values."""
    flags = {atom for x in operands for atom in x.atoms}
    if len(flags) > MOST_FLAGS:
        raise ArithmeticError
    total = ZERO
    for case in assignments(flags):
        try:
            number = formula(*(Fraction(x.given(case).constant) for x in operands))
        except AttributeError:  # such as an exponential
            raise ArithmeticError from None
        if number:
            # Rounded as the op rounds it, since that decides whether -1e9 fits a float16.
            near = float(number) if abs(number) < 2**1000 else math.inf if number > 0 else -math.inf
            with np.errstate(all="ignore"):
                stored = _exactly(np.asarray(near).astype(result.dtype))
            is_case = (
                Polynomial.of(flag) if on else 1 - Polynomial.of(flag) for flag, on in case.items()
            )
            total += functools.reduce(Polynomial.__mul__, is_case, stored)
    return total
