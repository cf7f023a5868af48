"""Tells the ops of JAX and autopar from a user's own, which may have any name."""

from __future__ import annotations

import functools
import sys

from jax.extend.core import Primitive

from autopar.ops.primitive import BuiltIn


class ForeignName(str):
    """The name of a user's op. It prints as it was written, and equals no plain string.

    So no test such as `op.name == "rev"` can take the op for a built-in. `str(name)` is plain.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForeignName) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((ForeignName, str(self)))


def name_of(primitive: Primitive) -> str:
    known = isinstance(primitive, BuiltIn) or primitive in _jax_primitives(len(sys.modules))
    name: str = primitive.name
    return name if known else ForeignName(name)


@functools.lru_cache(maxsize=1)
def _jax_primitives(modules_loaded: int) -> frozenset[Primitive]:
    """JAX exports only some of its primitives, but each is a global of one of its modules."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    found = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value for value in found if issubclass(type(value), Primitive))
