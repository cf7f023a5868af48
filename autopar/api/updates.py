"""What a function does to its arguments in place: NNX objects are updated, as by `nnx.jit`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from autopar.api.leaves import fix, unfix
from autopar.api.objects import held_variables, holds_objects, is_object, is_variable, pack, unpack
from autopar.errors import AutoparWarning

Part = tuple[int, str]  # an object's number, and one of its attributes or "" for a whole Variable


@dataclass(frozen=True, eq=False)
class Changes:
    """The static side of the updates. Outputs are the leaves of an `Updated`."""

    parts: Sequence[Part]
    removed: Sequence[Part]
    structure: Any  # of the list of the parts' new values
    leaves: Sequence[Any]  # of that list, with None for those that are outputs
    outputs: Mapping[int, int]  # for each of those, which output
    replaces: Mapping[int, int]  # output -> the argument leaf that it takes the place of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Updated:
    """A function's result, and the new values in its arguments that the result does not hold."""

    result: Any
    others: list[Any]
    changes: Changes = field(metadata={"static": True})


class _Contents(NamedTuple):
    leaves: list[Any]
    structure: Any

    def is_same(self, other: _Contents) -> bool:
        pairs = zip(self.leaves, other.leaves, strict=False)
        return bool(self.structure == other.structure) and all(a is b for a, b in pairs)


def run_with_updates(
    fn: Callable[..., Any], packed: Any, names: Sequence[str], donated: Collection[int]
) -> Any:
    """Traces `fn(args, kwargs)`. The result is an `Updated` if the caller has anything to do."""
    numbers = {id(leaf): number for number, leaf in enumerate(jax.tree.leaves(packed))}
    objects: list[Any] = []
    arguments = unpack(unfix(packed), objects)
    before, containers = _parts(objects), _containers(arguments)
    given = fn(*arguments)
    result = pack(given, []) if holds_objects(given) else given
    _check_nothing_is_lost(containers, result, {key: names[i] for key, i in numbers.items()})

    after, held = _parts(objects), set(held_variables(objects))

    def must_return(part: Part) -> bool:
        """An object whose arrays were donated needs new ones, changed or not."""
        if part not in before or not before[part].is_same(after[part]):
            return True
        given_up = any(numbers.get(id(leaf)) in donated for leaf in before[part].leaves)
        return given_up and (part[0] in held or bool(part[1]))

    parts, removed = list(filter(must_return, after)), [p for p in before if p not in after]
    is_plain = not parts and not removed and result is given
    result = fix(result, lambda path: f"result{jax.tree_util.keystr(path)}")
    if is_plain:
        return result
    values = pack([after[part].structure.unflatten(after[part].leaves) for part in parts], objects)
    leaves, structure = jax.tree.flatten(values)
    olds = [
        old
        for part, new in zip(parts, values, strict=True)
        for old in _replaced(before.get(part), new)
    ]

    returned = jax.tree.leaves(result)
    spare = {id(leaf): index for index, leaf in enumerate(returned)}
    others, outputs, replaces = list[Any](), dict[int, int](), dict[int, int]()
    for index, (old, new) in enumerate(zip(olds, leaves, strict=True)):
        if not isinstance(new, jax.Array):
            continue
        leaves[index], outputs[index] = None, spare.pop(id(new), len(returned) + len(others))
        if outputs[index] >= len(returned):
            others.append(new)
        if id(old) in numbers and (old.shape, old.dtype) == (new.shape, new.dtype):
            replaces[outputs[index]] = numbers[id(old)]
    return Updated(result, others, Changes(parts, removed, structure, leaves, outputs, replaces))


def apply_updates(output: Any, objects: list[Any], has_fixed: bool = True) -> Any:
    """Makes a call's changes to the caller's own objects, and gives the function's result."""
    if not isinstance(output, Updated):
        return unfix(output) if has_fixed else output
    changes, arrays = output.changes, jax.tree.leaves(output)
    leaves = list(changes.leaves)
    for index, position in changes.outputs.items():
        leaves[index] = arrays[position]
    values = unpack(changes.structure.unflatten(leaves), objects)
    for (number, attribute), value in zip(changes.parts, values, strict=True):
        if attribute:
            vars(objects[number])[attribute] = value
        else:
            objects[number].update_from_state(value)
    for number, attribute in changes.removed:
        del vars(objects[number])[attribute]
    return unpack(unfix(output.result) if has_fixed else output.result, [])


def keep_moved(objects: list[Any], moved: Any) -> None:
    """Gives a model the arrays that were moved to the mesh for it, so that they move only once."""
    copies: list[Any] = []
    pack(unfix(moved), copies)
    for number in held_variables(objects):
        objects[number].update_from_state(copies[number])


def replaced_arguments(results: Any) -> Mapping[int, int]:
    """For each result leaf that updates an argument leaf in place, which."""
    return results.changes.replaces if isinstance(results, Updated) else {}


def _parts(objects: Sequence[Any]) -> dict[Part, _Contents]:
    parts = {}
    for number, owner in enumerate(objects):
        if is_variable(owner):
            parts[number, ""] = _Contents(*jax.tree.flatten(owner))
        else:
            for name, value in vars(owner).items():
                parts[number, name] = _Contents(*jax.tree.flatten(value, is_object))
    return parts


def _replaced(before: _Contents | None, new: Any) -> list[Any]:
    """For each leaf of a part's new value, the old leaf in its place, or None."""
    olds = [leaf for leaf in before.leaves if not is_object(leaf)] if before else []
    count = len(jax.tree.leaves(new))
    return olds if len(olds) == count else [None] * count


def _containers(arguments: Any) -> list[tuple[Any, list[Any]]]:
    """Each pytree node outside the NNX objects, with its present children."""
    if is_object(arguments) or jax.tree_util.all_leaves([arguments]):
        return []
    children = _children(arguments)
    return [(arguments, children), *(row for child in children for row in _containers(child))]


def _children(node: Any) -> list[Any]:
    children: list[Any] = jax.tree.leaves(node, lambda inner: inner is not node)
    return children


def _check_nothing_is_lost(
    containers: Sequence[tuple[Any, list[Any]]], result: Any, names: Mapping[int, str]
) -> None:
    """Only a warning, since code for jit often uses its arguments as scratch."""
    returned = set(map(id, jax.tree.leaves(result)))
    for node, before in containers:
        old, now = set(map(id, before)), _children(node)
        written = jax.tree.leaves([child for child in now if id(child) not in old])
        if all(id(leaf) in returned or id(leaf) in names for leaf in written):
            continue
        gone = [id(x) for x in before if not any(x is child for child in now)]
        where = next((f", at {names[key]}" for key in gone if key in names), "")
        text = (
            f"The function writes to a {type(node).__name__} among its arguments{where}, and the "
            "caller would never see it. Return the new value, or write to a copy."
        )
        warnings.warn(text, AutoparWarning, stacklevel=2)
