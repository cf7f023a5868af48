"""The paths of leaves and ops, such as `layers/0/attn/q`, and the patterns that match them."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax


def shown_path(root: str, keys: Iterable[Any]) -> str:
    """A leaf's path in reports. Snapshots hold it, so a child without a key stays as JAX has it."""
    return root + "".join(
        str(key) if isinstance(key, jax.tree_util.FlattenedIndexKey) else f"/{path_of([key])}"
        for key in keys
    )


def path_of(keys: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def matches(path: str, pattern: str) -> bool:
    """A glob in which `*` crosses `/`, and a leading `*/` may match nothing."""
    return fnmatchcase(path, pattern) or fnmatchcase(f"/{path}", pattern)


def matches_end(path: str, pattern: str) -> bool:
    """For a question about a plan, which may leave out a path's start, or paste its end."""
    return matches(path, f"*/{pattern}") or f"/{path}".endswith(f"/{pattern}")
