"""Writes a Signature in the notation of rules."""

from __future__ import annotations

import string
from collections.abc import Sequence

from autopar.spmd.signature import FREE, Dims, Signature


def form_of(signature: Signature) -> str:
    """As in `"... m k, ... k n -> ... m n"`."""
    names = _names(signature)

    def array(dims: Dims) -> str:
        groups = (" ".join(names[f] for f in dim) or "_" for dim in dims)
        return " ".join(f"({group})" if " " in group else group for group in groups) or "()"

    operands, results = (", ".join(map(array, s)) for s in (signature.operands, signature.results))
    return f"{operands} -> {results}".strip()


def described(signature: Signature) -> str:
    """The form, and in brackets all that the form cannot say."""
    splits = [
        f"{name}: {'exchange' if factor.split.exchange else factor.split.reduction}"
        for name, factor in zip(_names(signature), signature.factors, strict=True)
        if factor.split != FREE
    ]
    return with_notes(form_of(signature), splits, signature.linear)


def with_notes(form: str, notes: Sequence[str], linear: Sequence[Sequence[int]]) -> str:
    if linear:
        groups = (f"in {' + '.join(map(str, group))}" for group in linear)
        notes = [*notes, "linear " + "; ".join(groups)]
    return form + (f"  [{', '.join(notes)}]" if notes else "")


def _names(signature: Signature) -> list[str]:
    """A factor keeps its name, less a number that tells it from none. One without gets a letter,
    and a free one that leads every array stands for any number of batch dimensions."""
    firsts = {dims[0] for dims in (*signature.operands, *signature.results) if dims}
    given = [
        "..." if firsts == {(index,)} and split == FREE else name if isinstance(name, str) else ""
        for index, (name, _, split) in enumerate(signature.factors)
    ]
    stems = [name.rstrip(string.digits) for name in given]
    spare = (letter for letter in string.ascii_lowercase if letter not in stems)
    return [
        (stem if stems.count(stem) == 1 else name) or next(spare, f"d{index}")
        for index, (name, stem) in enumerate(zip(given, stems, strict=True))
    ]
