"""Reads where and in what context an equation was written, and enters that context again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from autopar.ir.program import Context, Origin
from autopar.ir.source import user_line

_RECOMPUTED = "rematted_computation"


def origin_of(eqn: JaxprEqn, caller: Origin) -> Origin:
    """What happens inside a library's own jit has no line or outer scope but the caller's."""
    info = eqn.source_info
    source = user_line(info.traceback)
    names = (caller.name_stack or source_info_util.new_name_stack()) + info.name_stack
    scope, backward, recomputed = _read_names(names)
    source, traceback = (source, info.traceback) if source else (caller.source, caller.traceback)
    metadata = caller.context.metadata
    if eqn.ctx.xla_metadata:
        metadata = tuple(sorted((dict(metadata) | eqn.ctx.xla_metadata).items()))
    context = Context(eqn.ctx, metadata)
    return Origin(source, scope, backward, caller.manual, traceback, names, recomputed, context)


@functools.lru_cache(maxsize=4096)
def _read_names(names: Any) -> tuple[str, bool, bool]:
    """The scope, and whether the op is of the backward pass or is recomputed for it."""
    scopes, backward, recomputed = [], False, False
    for element in names.stack:
        if type(element).__name__ == "Transform":
            backward |= element.name == "transpose"
        elif element.name == _RECOMPUTED:
            backward, recomputed = False, True
        else:
            scopes.append(element.name)
    return "/".join(scopes), backward, recomputed


def traced_mesh(origin: Origin) -> AbstractMesh:
    """The mesh under which an op was written."""
    settings = origin.context.settings
    with settings.manager if settings else contextlib.nullcontext():
        return jax.sharding.get_abstract_mesh()


def at_line(origin: Origin) -> contextlib.AbstractContextManager[Any]:
    """Carries the user's line and scopes into the compiled program and its profiles."""
    if origin.name_stack is None:
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = source_info_util.user_context(
        origin.traceback, name_stack=origin.name_stack
    )
    return context


@contextlib.contextmanager
def as_written(origin: Origin) -> Iterator[None]:
    """`at_line`, and all that JAX noted with the equation except its mesh, which is now ours."""
    settings, metadata = origin.context
    mesh = jax.sharding.get_abstract_mesh()
    with (
        at_line(origin),
        settings.manager if settings else contextlib.nullcontext(),
        set_xla_metadata(**dict(metadata)),
        jax.sharding.use_abstract_mesh(mesh),
    ):
        yield
