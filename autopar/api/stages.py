"""JAX's Lowered and Compiled, for a function with NNX objects or leaves that are not arrays."""

from __future__ import annotations

from typing import Any

import jax

from autopar.api.leaves import fix
from autopar.api.objects import pack
from autopar.api.updates import apply_updates


class _Delegating:
    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)


class Lowered(_Delegating, jax.stages.Lowered):
    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        return Compiled(self._plain.compile(*args, **kwargs))


class Compiled(_Delegating, jax.stages.Compiled):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        objects: list[Any] = []
        args, kwargs = fix(pack((args, kwargs), objects))
        return apply_updates(self._plain(*args, **kwargs), objects)
