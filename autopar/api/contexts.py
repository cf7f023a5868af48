"""What JAX is doing around a call: its own cache says when a function must be traced again."""

from __future__ import annotations

from typing import Any

import jax
from jax import api_util
from jax.extend import linear_util
from jax.extend.core import get_opaque_trace_state

FLAGS: Any = jax.config  # whose attributes are made at run time


class TraceContext:
    """Stands for one state of all that jit's traces depend on: flags, meshes, users' contexts."""


def _nothing() -> None:
    pass


_KEY = linear_util.wrap_init(_nothing, debug_info=api_util.debug_info("autopar", _nothing, (), {}))
# JAX adds its whole trace context to the key, and empties the cache in `jax.clear_caches`.
_cached = linear_util.cache(lambda _: TraceContext())


def current_context() -> TraceContext:
    context: TraceContext = _cached(_KEY)
    return context


with jax.core.eval_context():
    _OUTSIDE_ALL_TRACES = get_opaque_trace_state()


def is_outside_all_traces() -> bool:
    return bool(get_opaque_trace_state() == _OUTSIDE_ALL_TRACES)


def is_staging() -> bool:
    """Whether ops are being recorded for a jit, a scan or the like, rather than run."""
    if is_outside_all_traces():
        return False
    return isinstance(jax.lax.neg(1), jax.core.Tracer)  # under a bare vmap it is not


def value_of(leaf: Any) -> Any:
    """Under a gradient with no jit around it, a tracer stands for an array that lies somewhere."""
    if not isinstance(leaf, jax.core.Tracer):
        return leaf
    value = leaf.to_concrete_value()
    return leaf if value is None else value
