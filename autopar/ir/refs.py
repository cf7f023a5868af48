"""Refs as plain values: a read gives the latest contents, and a write makes new ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.ref import AbstractRef

from autopar import compat


def is_ref(x: Any) -> bool:
    """Whether it is a Ref, or a tracer of one."""
    return isinstance(getattr(x, "aval", None), AbstractRef)


def contents_type(aval: Any) -> Any:
    return aval.inner_aval if isinstance(aval, AbstractRef) else aval


def without_refs(jaxpr: Any) -> Any:
    """For a jaxpr with no constants: one that takes the contents of the Refs among its inputs,
    and gives their last contents after its own results."""
    if not (any(map(is_ref, jaxpr.invars)) or compat.makes_refs(jaxpr)):
        return jaxpr
    types = [contents_type(var.aval) for var in jaxpr.invars]
    return jax.make_jaxpr(functools.partial(compat.discharge, jaxpr))(*types)


def run_in_place(
    run: Callable[..., Sequence[Any]], inputs: Sequence[Any], written: Mapping[int, int]
) -> Sequence[Any]:
    """Runs a program on arrays and Refs. `written` is as in `Traced`."""
    outputs = run(*(x[...] if is_ref(x) else x for x in inputs))
    for output, ref in written.items():
        inputs[ref][...] = outputs[output]
    return outputs[: len(outputs) - len(written)]
