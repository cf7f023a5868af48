"""Leaves that are not arrays. Each becomes part of its tree's structure, and so is static."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from autopar.errors import AutoparError

_SCALARS = (bool, int, float, complex)
_IS_ARRAY: dict[type, bool] = {}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Fixed:
    """Types count, since 1 == 1.0 == True."""

    kind: type
    value: Any


def fix(tree: Any, name: Callable[[Any], str] = jax.tree_util.keystr) -> Any:
    """The tree with a Fixed for each leaf that is no array, or itself if there is none.

    Python's scalars are arrays, except in an Equinox module, whose code takes them for constants.
    `name` says what an error calls the leaf at a path.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    count = 0

    def fixed(leaf: Any) -> Fixed:
        nonlocal count
        count += 1
        try:
            hash(leaf)
        except TypeError as error:
            path = next(path for path, x in jax.tree.leaves_with_path(tree) if x is leaf)
            raise AutoparError(
                f"{name(path)} is a {type(leaf).__name__}, which is neither an array nor hashable. "
                "Register its class as a pytree if it holds arrays, or else make it immutable."
            ) from error
        return Fixed(type(leaf), leaf)

    def in_module(leaf: Any) -> Any:
        return leaf if _is_array(leaf) and type(leaf) not in _SCALARS else fixed(leaf)

    def outside(node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(in_module, node)
        return node if _is_array(node) else fixed(node)

    structure: Any
    nodes, structure = jax.tree.flatten(tree, lambda node: isinstance(node, module))
    nodes = list(map(outside, nodes))
    return structure.unflatten(nodes) if count else tree


def unfix(tree: Any, stand_in: Callable[[Fixed], Any] = lambda fixed: fixed.value) -> Any:
    """Undoes `fix`."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, _is_fixed)
    if not any(map(_is_fixed, leaves)):
        return tree
    return structure.unflatten(stand_in(x) if _is_fixed(x) else x for x in leaves)


def holds_fixed(tree: Any) -> bool:
    return any(map(_is_fixed, jax.tree.leaves(tree, _is_fixed)))


def _is_fixed(node: Any) -> bool:
    return isinstance(node, Fixed)


def _is_array(leaf: Any) -> bool:
    """Another library's array counts, to be refused later: it is mutable, and hashed by its id."""
    kind = type(leaf)
    if kind not in _IS_ARRAY:
        like_one = hasattr(kind, "__array__") or hasattr(kind, "__jax_array__")
        _IS_ARRAY[kind] = like_one or isinstance(leaf, _SCALARS) or _has_a_type(leaf)
    return _IS_ARRAY[kind]


def _has_a_type(leaf: Any) -> bool:
    if isinstance(leaf, type):  # such as np.float32, which has the attributes of its instances
        return False
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True
