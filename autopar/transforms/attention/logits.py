"""Takes the weights of attention apart: the scale, the soft cap, the biases and the mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from autopar.transforms.attention import views
from autopar.transforms.attention.polynomial import (
    ONE,
    ZERO,
    Atom,
    Number,
    Polynomial,
    argument,
    assignments,
)
from autopar.transforms.attention.reading import HIDDEN, INFINITY, MOST_FLAGS, SCORES, Reader
from autopar.transforms.attention.views import NotAttention

NO_SOFTMAX = "its weights are not just a softmax of the scores, as with dropout or an epsilon"
BLIND = "a kernel cannot give its result for a query that sees no key"
_NOT_LINEAR = "its scores are changed by more than a scale, a soft cap, a bias and a mask"
_SWAMPS = 16  # a penalty whose last bit is worth this much leaves nothing of the scores

Case = dict[Atom, int]
# What a query that sees no key gets: the mean of the values also passes gradients to q and k if the
# mask was added.
Blind = Literal["never", "zero", "nan", "mean", "added mean"]


class Softmax(NamedTuple):
    """The weights are `after * inside * exp(logits) / sum(inside * exp(logits))`."""

    logits: Polynomial
    inside: Polynomial
    after: Polynomial

    @staticmethod
    def of(weights: Polynomial, keys: int) -> Softmax:
        exps, sums = ([x for x in weights.atoms if x.kind == kind] for kind in ("exp", "sum"))
        if len(exps) != 1 or not sums:
            raise NotAttention(NO_SOFTMAX)
        exp = Polynomial.of(exps[0])
        inside = argument(sums[0]) / exp
        found = Softmax(argument(exps[0]), inside, weights * Polynomial.of(sums[0]) / exp)
        if not (
            inside.has_only("flag") and found.after.has_only("flag")
        ) or weights != found.weights(keys):
            raise NotAttention(NO_SOFTMAX)
        return found

    def weights(self, keys: int) -> Polynomial:
        return self.after * self._plain(keys)

    def gradient(self, of_weights: Polynomial, by: Atom, keys: int) -> Polynomial:
        """The forward part differentiated again, for the backward part to be compared with."""
        plain, pulled = self._plain(keys), self.after * of_weights
        return self.logits.derivative(by) * plain * (pulled - (plain * pulled).summed(keys))

    def _plain(self, keys: int) -> Polynomial:
        unscaled = self.inside * self.logits.exp()
        return unscaled / unscaled.summed(keys)


class Penalty(NamedTuple):
    """The logit of a key that is hidden in this case, and what else is part of it."""

    case: Case
    constant: float
    has_scores: bool
    has_biases: bool

    @property
    def may_tie(self) -> bool:
        """With a mask that was made elsewhere: people fill in -1e9, or a type's lowest value."""
        usual = (float(f"{self.constant:.0e}"), float(np.finfo(np.float32).min))
        return not self.has_scores and bool(np.isclose(usual, self.constant, rtol=0.01).any())


class Logits(NamedTuple):
    """In a kernel's terms. The mask is all of the window, the segments, `rows` and `seen`."""

    query: str  # the name of the queries' dimension
    scale: float
    softcap: float | None
    biases: dict[Atom, float]
    window: tuple[int | None, int | None] = (None, None)
    segments: Atom | None = None
    rows: Sequence[tuple[Atom, int]] = ()  # flags that hide whole rows, unless they are so
    seen: Sequence[Case] = ({},)  # a key is seen if the other flags are in one of these cases
    penalties: Sequence[Penalty] = ()  # in place of a mask
    blind: Blind = "never"


def parse(softmax: Softmax, reader: Reader, queries: Sequence[str]) -> Logits:
    """`queries` are the dimensions that may be the queries' positions."""
    present = {atom for x in softmax for atom in x.atoms if atom.kind == "flag"}
    flags = [atom for atom in reader.arrays if atom in present]
    if len(flags) > MOST_FLAGS or any(flag.of_scores for flag in flags):
        raise NotAttention("its mask depends on the scores, or has too many parts")
    cases = [(case, Softmax(*(x.given(case) for x in softmax))) for case in assignments(flags)]
    seen = [(case, x) for case, x in cases if x.inside.terms and x.logits.constant > HIDDEN]
    hidden = [(case, x) for case, x in cases if (case, x) not in seen]
    if len({x for _, x in seen}) != 1 or seen[0][1][1:] != (ONE, ONE):
        raise NotAttention(NO_SOFTMAX)
    visible = seen[0][1].logits
    named = [reader.bands[flag][0] for flag in flags if flag in reader.bands]
    query = max(queries, key=lambda name: (name in named, reader.sizes[name]))
    plain = _unmasked(visible, query)
    masked = _with_mask(plain, [case for case, _ in seen], reader)
    blind = _blind([x for _, x in hidden], visible, plain, reader.coarsest) if hidden else "nan"
    # A bias may hide keys too, so that any query may see none, or only what the mask left finite.
    if not plain.biases and (not hidden or _always_sees(masked, reader)):
        return masked
    if blind == "nan" or (blind and not plain.biases):
        return masked._replace(blind=blind)
    penalties = [_penalty(case, x, visible, plain, reader) for case, x in hidden]
    return plain._replace(penalties=penalties, blind="nan" if plain.biases else "never")


def _penalty(
    case: Case, hidden: Softmax, visible: Polynomial, plain: Logits, reader: Reader
) -> Penalty:
    """Which keys a blind query falls back on depends on their logits, so the kernel gets those."""
    added, constant = hidden.logits - visible, hidden.logits.constant
    is_lost = _swamps(constant, float(np.finfo(np.float32).eps))
    if hidden[1:] == (ONE, ONE) and constant > -INFINITY // 2:
        if not added.atoms and (is_lost or reader.coarsest < 1e-6):
            return Penalty(case, float(added.constant), True, True)
        # Keys whose scores were replaced pass no gradient, which a kernel can do only for a whole
        # row. So they must not tie with others, as they would with a bias that is a mask.
        biased = hidden.logits - constant == sum(
            (Polynomial.of(x) * visible.linear()[x] for x in plain.biases), ZERO
        )
        is_apart = plain.biases and not any(map(reader.may_be_a_mask, plain.biases))
        if is_lost and is_apart and (biased or not hidden.logits.atoms):
            return Penalty(case, float(constant), False, biased)
    raise NotAttention(BLIND)


def _unmasked(logits: Polynomial, query: str) -> Logits:
    try:
        terms = logits.linear()
        (own,), cap = (atom for atom in terms if atom.of_scores), None
        scale = terms.pop(own)
        if own.kind == "tanh" and not argument(own).constant:
            ((own, inner),) = argument(own).linear().items()
            cap, scale = float(scale), scale * inner
    except (ArithmeticError, ValueError):
        raise NotAttention(_NOT_LINEAR) from None
    is_plain = own == SCORES and all(atom.kind == "array" for atom in terms)
    if not is_plain or min(scale, cap or 1) <= 0 or logits.constant > -HIDDEN:
        raise NotAttention(_NOT_LINEAR)
    return Logits(query, float(scale), cap, {atom: float(c) for atom, c in terms.items()})


def _with_mask(logits: Logits, seen: Sequence[Case], reader: Reader) -> Logits:
    """Flags that are the same wherever a key is seen may become the kernel's own arguments."""
    fixed = {flag: on for flag, on in seen[0].items() if all(x[flag] == on for x in seen)}
    queries, keys = reader.sizes[logits.query], reader.sizes["key"]
    taken = [flag for flag in fixed if reader.bands.get(flag, [None])[0] == logits.query]
    bands = (reader.bands[flag][1] == fixed[flag] for flag in taken)
    at = np.flatnonzero(np.all([np.ones(queries + keys - 1, bool), *bands], 0))
    # The kernel's window is around the diagonal that ends at the last key.
    if len(at) and at[0] <= keys - 1 <= at[-1] == at[0] + len(at) - 1:
        left, right = int(keys - 1 - at[0]), int(at[-1] - keys + 1)
        window = left if left < keys - 1 else None, right if right < queries - 1 else None
        logits = logits._replace(window=window)
    else:
        taken = []
    for flag in (flag for flag, on in fixed.items() if on and flag in reader.equalities):
        if not logits.segments and (
            ids := _segment_ids(reader.equalities[flag], logits.query, reader)
        ):
            logits, taken = logits._replace(segments=ids), [*taken, flag]
    rows = [(flag, on) for flag, on in fixed.items() if not flag.by_key]
    others = [flag for flag in seen[0] if flag not in taken and flag not in dict(rows)]
    return logits._replace(rows=rows, seen=[{flag: x[flag] for flag in others} for x in seen])


def _segment_ids(sides: Sequence[Atom], query: str, reader: Reader) -> Atom | None:
    """One array of integers, along the queries on one side and along the keys on the other."""
    if any(side.kind != "array" for side in sides):
        return None
    first, second = sorted(sides, key=lambda side: side.by_key)
    (value, dims), size = reader.arrays[first], reader.sizes[query]
    turned = tuple(views.whole("key", size) if x == views.whole(query, size) else x for x in dims)
    is_same = isinstance(first.key, tuple) and second.key == (first.key[0], turned) != first.key
    is_small = getattr(value.dtype, "kind", "") in ("i", "u") and value.itemsize <= 4
    return (
        first
        if is_same and is_small and not first.by_key and query not in views.names(turned)
        else None
    )


def _always_sees(logits: Logits, reader: Reader) -> bool:
    """Whether each query sees at least the key at its own position."""
    has_own = reader.sizes[logits.query] <= reader.sizes["key"] or logits.window[1] is None
    return has_own and not logits.rows and not logits.seen[0]


def _blind(
    hidden: Sequence[Softmax], visible: Polynomial, plain: Logits, eps: float
) -> Blind | None:
    if not any(x.after.terms for x in hidden):
        return "zero"
    if any(x.after != ONE for x in hidden):
        return None
    if all(not x.inside.terms or x.logits.constant < -INFINITY // 2 for x in hidden):
        return "nan"
    if len(set(hidden)) > 1 or hidden[0].inside != ONE:
        return None
    if not (logits := hidden[0].logits).atoms:
        return "mean"
    is_added = not ((logits - visible).atoms or plain.softcap or plain.biases)
    return "added mean" if is_added and _swamps(logits.constant, eps) else None


def _swamps(penalty: Number, eps: float) -> bool:
    return penalty <= -2 * _SWAMPS / eps
