"""Flax NNX objects as pytrees. A pytree has no shared references, so a repeat becomes a number."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import jax

from autopar.errors import AutoparError


@jax.tree_util.register_static
@dataclass(frozen=True)
class Repeat:
    """Stands for an object that was met before. Objects are numbered as they are met."""

    number: int


def is_variable(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def is_object(node: Any) -> bool:
    """A Variable, or a Module, an Optimizer, an Rngs, a Metric or the like."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Variable, nnx.Pytree))


def holds_objects(tree: Any) -> bool:
    return "flax.nnx" in sys.modules and any(map(is_object, jax.tree.leaves(tree, is_object)))


def pack(tree: Any, objects: list[Any]) -> Any:
    """The tree with a Repeat for each object that was met before. New ones join `objects`."""
    numbers = {id(known): number for number, known in enumerate(objects)}

    def is_repeat(node: Any) -> bool:
        if id(node) in numbers:
            return True
        if is_object(node):
            if jax.tree_util.all_leaves([node]):
                raise AutoparError(
                    f"{type(node).__name__} is not a pytree. Drop pytree=False from its class, or "
                    "pass nnx.state(...) of it and merge that inside the function."
                )
            numbers[id(node)] = len(objects)
            objects.append(node)
        return False

    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_repeat)
    if not any(id(leaf) in numbers for leaf in leaves):
        return tree
    return structure.unflatten(Repeat(numbers[id(x)]) if id(x) in numbers else x for x in leaves)


def unpack(tree: Any, objects: list[Any]) -> Any:
    """Undoes `pack`, in place: the tree's objects must be new ones, as unflattening makes."""
    first, repeats = len(objects), []

    def note(node: Any) -> bool:
        if is_object(node):
            objects.append(node)
        elif isinstance(node, Repeat):
            repeats.append(node)
        return False

    def resolved(part: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(part, lambda x: isinstance(x, Repeat) or is_object(x))
        if not any(isinstance(leaf, Repeat) for leaf in leaves):
            return part
        return structure.unflatten(
            objects[x.number] if isinstance(x, Repeat) else x for x in leaves
        )

    jax.tree.flatten(tree, note)
    if not repeats:
        return tree
    for owner in objects[first:]:
        if not is_variable(owner):
            vars(owner).update({name: resolved(value) for name, value in vars(owner).items()})
    return resolved(tree)


def held_variables(objects: list[Any]) -> list[int]:
    """The numbers of the Variables that belong to another object, as opposed to a bare State."""
    attributes = [list(vars(owner).values()) for owner in objects if not is_variable(owner)]
    held = set(map(id, jax.tree.leaves(attributes, is_object)))
    return [number for number, x in enumerate(objects) if is_variable(x) and id(x) in held]
