"""Matches the user's specs to arguments, results and ops."""

from __future__ import annotations

import difflib
import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from autopar.api.arguments import Call, Parameters
from autopar.api.objects import Repeat, is_object
from autopar.api.updates import Updated
from autopar.errors import AutoparError
from autopar.ir import memory
from autopar.ir.builder import Builder
from autopar.ir.divergence import warn_of_unmet
from autopar.ir.program import Program, Value
from autopar.layouts.mesh import AnyMesh, MeshShape
from autopar.layouts.specs import Pin, read_pin, short_spec
from autopar.paths import matches, path_of
from autopar.schedule.ir import Buffer, Schedule


@dataclass(frozen=True, eq=False)
class ByPath:
    patterns: Mapping[str, Any]


def by_path(patterns: Mapping[str, Any]) -> ByPath:
    """Stands for the specs of a whole subtree, given by glob patterns over its leaves' paths.

    A path reads `layers/0/attn/q`, and `*` crosses `/`. The first pattern that matches wins, a leaf
    that none matches is autopar's choice, and a pattern that matches nothing is an error.
    """
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise AutoparError(f"by_path takes a dict from path patterns to specs, not {patterns!r}.")
    return ByPath(dict(patterns))


def argument_specs(
    call: Call, in_specs: Any, kwarg_specs: Mapping[str, Any], parameters: Parameters
) -> list[Any]:
    """One spec or None for each leaf of a call."""
    args, kwargs = call.tree.unflatten(call.types)
    if isinstance(in_specs, tuple | list) and not _is_spec(in_specs):
        if len(in_specs) != len(args):
            raise AutoparError(
                f"in_specs has {len(in_specs)} entries, but the call has {len(args)} positional "
                f"arguments that are not static ({', '.join(call.roots)}). Give one entry for "
                "each, and use kwarg_specs for arguments passed by keyword."
            )
        parts = zip(in_specs, args, call.roots, strict=True)
        specs = [spec for part, arg, name in parts for spec in spread(part, arg, "in_specs", name)]
    else:
        specs = spread(in_specs, args, "in_specs", "the tuple of arguments")
    parameters.check_names(kwarg_specs, "kwarg_specs")
    if positional := [name for name in kwarg_specs if name in call.roots]:
        raise AutoparError(
            f"kwarg_specs pins {positional[0]!r}, which was passed by position. "
            "Pass it by keyword, or pin it in in_specs."
        )
    for name in sorted(kwargs):
        if jax.tree.leaves(kwargs[name]):
            specs += spread(kwarg_specs.get(name), kwargs[name], "kwarg_specs", name)
    return specs


def spread(specs: Any, tree: Any, option: str, name: str) -> list[Any]:
    """A prefix of a tree, repeated for each of the tree's leaves."""
    if isinstance(tree, Updated):
        return [*spread(specs, tree.result, option, name), *[None] * len(tree.others)]
    if isinstance(tree, Repeat):
        return []
    if is_object(tree) and isinstance(specs, Mapping):  # an nnx.State has its module's paths
        named = jax.tree.leaves_with_path(specs)
        specs = ByPath({glob.escape(path_of(keys)): spec for keys, spec in named})
    if isinstance(specs, ByPath):
        return _match_paths(specs, tree, f"by_path in {option} for {name}")
    if _is_spec(specs) or jax.tree_util.all_leaves([specs]):
        return [specs] * len(jax.tree.leaves(tree))
    if type(specs) in (tuple, list) and type(tree) in (tuple, list):
        specs = type(tree)(specs)
    (ours, our_node), (theirs, their_node) = _one_level(specs), _one_level(tree)
    if our_node != their_node:
        raise AutoparError(
            f"{option} does not fit {name}: the specs are {_outline(specs)}, but the value is "
            f"{_outline(tree)}. Give one spec for it all, or a tree of the same structure."
        )
    return [
        spec
        for (path, part), (_, child) in zip(ours, theirs, strict=True)
        for spec in spread(part, child, option, name + jax.tree_util.keystr(path))
    ]


def _is_spec(node: Any) -> bool:
    return node is None or isinstance(node, PartitionSpec | jax.sharding.Sharding)


def _one_level(tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)


def _outline(tree: Any) -> str:
    if jax.tree_util.all_leaves([tree]):
        return "one array"
    keys = (jax.tree_util.keystr(path, simple=True) for path, _ in _one_level(tree)[0])
    return f"a {type(tree).__name__} with the entries ({', '.join(keys)})"


def _check_all_match(patterns: Iterable[str], paths: Sequence[str], what: str) -> None:
    for pattern in patterns:
        if not any(matches(path, pattern) for path in paths):
            nearest = difflib.get_close_matches(pattern, dict.fromkeys(paths), n=4, cutoff=0)
            raise AutoparError(
                f"{what}: the pattern {pattern!r} matches nothing. "
                f"The nearest paths are: {', '.join(nearest) or 'none'}."
            )


def _match_paths(specs: ByPath, tree: Any, what: str) -> list[Any]:
    leaves = jax.tree.leaves_with_path(tree)
    paths = [path_of(path) for path, _ in leaves]
    _check_all_match(specs.patterns, paths, what)
    return [
        next((spec for pattern, spec in specs.patterns.items() if matches(path, pattern)), None)
        for path in paths
    ]


def pin_ops(program: Program, op_specs: Mapping[str, Any], mesh: MeshShape) -> None:
    """Each pin goes on the op, and on a constraint after it in case its rule cannot comply."""
    if not op_specs:
        return
    paths = {
        op: op.path
        for op in program.walk()
        if op.results and not op.origin.backward and op.name != "literal"
    }
    _check_all_match(op_specs, list(paths.values()), "op_specs")
    for block in list(program.blocks()):
        builder, pinned = Builder(mesh), dict[Value, Value]()
        for op in block.ops:
            op.operands = [pinned.get(value, value) for value in op.operands]
            builder.add(op)
            pattern = next((p for p in op_specs if op in paths and matches(paths[op], p)), None)
            if pattern is not None and op_specs[pattern] is not None:
                result, what = op.results[0], f"op_specs[{pattern!r}] on {op.path}"
                pin = builder.pin(result, op_specs[pattern], what, op.origin)
                if op.origin.divergent:
                    warn_of_unmet(pin)
                    continue
                op.result_pin = op.result_pin or pin
                pinned[result] = builder.pinned(result, op_specs[pattern], what, op.origin)
                if memory.asks_for_host(op_specs[pattern]):
                    raise AutoparError(f"{what} names host memory. Use jax.device_put there.")
        block.ops, block.outputs = builder.ops, [pinned.get(v, v) for v in block.outputs]


def read_pins(
    specs: Sequence[Any], types: Sequence[Any], names: Sequence[str], mesh: MeshShape
) -> dict[int, Pin]:
    rows = enumerate(zip(specs, types, names, strict=True))
    return {
        i: read_pin(spec, t.shape, mesh, name) for i, (spec, t, name) in rows if spec is not None
    }


def pin_result_memory(program: Program, out_specs: Sequence[Any], kept: Mapping[int, int]) -> None:
    """A result lies in the memory that its spec names, or else in its argument's."""
    on_host = {result: program.inputs[argument].on_host for result, argument in kept.items()}
    asked = enumerate(map(memory.asks_for_host, out_specs))
    memory.place_results(program, on_host | {i: host for i, host in asked if host is not None})


def shardings_of(
    specs: Sequence[Any], schedule: Schedule, buffers: Sequence[Buffer], mesh: AnyMesh
) -> list[NamedSharding]:
    """A spec that the user gave comes back as it was written."""
    shardings = []
    for given, buffer, layout in zip(specs, buffers, schedule.seen(buffers), strict=False):
        spec = getattr(given, "spec", given)
        if spec is None or any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
            spec = short_spec(layout)
        kind = memory.HOST if buffer.value.on_host else getattr(given, "memory_kind", None)
        shardings.append(NamedSharding(mesh, spec, memory_kind=kind))
    return shardings
