"""Sorts a call's arguments into static and dynamic ones, and finds what donation implies."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ref import AbstractRef

from autopar.api.leaves import fix
from autopar.api.updates import Updated, replaced_arguments, run_with_updates
from autopar.errors import AutoparError
from autopar.ir import memory
from autopar.paths import shown_path

PyTreeDef = Any  # JAX's own class has no type information
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Selection(NamedTuple):
    """Some parameters of a function, however they are passed."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    def has_position(self, position: int, count: int) -> bool:
        return position in self.numbers or position - count in self.numbers


class Parameters:
    """What a function's signature says, as far as it has one."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = [parameter.kind for parameter in parameters]
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._keywords = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ]
        self._any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        self._any_keyword = inspect.Parameter.VAR_KEYWORD in kinds

    def check_names(self, names: Iterable[str], option: str) -> None:
        for name in names:
            if name not in self._keywords and not self._any_keyword:
                raise AutoparError(
                    f"{option} names {name!r}, but the function's keyword parameters are "
                    f"{', '.join(self._keywords) or 'none'}."
                )

    def select(
        self, option: str, numbers: int | Iterable[int], names: str | Iterable[str]
    ) -> Selection:
        numbers = _several(numbers, int, f"{option}_argnums", f"Names go in {option}_argnames.")
        names = _several(names, str, f"{option}_argnames", f"Numbers go in {option}_argnums.")
        self.check_names(names, f"{option}_argnames")
        count = len(self.positional)
        for number in numbers:
            if not (-count <= number < count or self._any_position):
                raise AutoparError(
                    f"{option}_argnums has {number}, but the function has {count} "
                    "positional parameters."
                )
        if not self._any_position:
            numbers = tuple(number % count for number in numbers)
        both = [(i, n) for i, n in enumerate(self.positional) if i in numbers or n in names]
        return Selection(
            tuple(dict.fromkeys((*numbers, *(i for i, _ in both)))),
            tuple(dict.fromkeys((*names, *(n for _, n in both if n in self._keywords)))),
        )


def _several(given: Any, kind: type, option: str, hint: str) -> tuple[Any, ...]:
    if given is None:
        return ()
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    items = tuple(int(item) if isinstance(item, np.integer) else item for item in items)
    if not all(isinstance(item, kind) for item in items):
        raise AutoparError(f"{option} takes one {kind.__name__} or several, not {given!r}. {hint}")
    return items


class Static(NamedTuple):
    """The static arguments of one call. Types count, since 1 == 1.0 == True."""

    args: tuple[tuple[int, type, Any], ...] = ()
    kwargs: tuple[tuple[str, type, Any], ...] = ()

    def merge(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        merged = list(args)
        for position, _, value in self.args:
            merged.insert(position, value)
        return tuple(merged), {**kwargs, **{name: value for name, _, value in self.kwargs}}


def split_static(args: Args, kwargs: Kwargs, static: Selection) -> tuple[Args, Kwargs, Static]:
    fixed = [static.has_position(position, len(args)) for position in range(len(args))]
    found = Static(
        tuple((i, type(x), x) for i, x in enumerate(args) if fixed[i]),
        tuple((name, type(kwargs[name]), kwargs[name]) for name in static.names if name in kwargs),
    )
    for where, _, value in (*found.args, *found.kwargs):
        try:
            hash(value)
        except TypeError as error:
            raise AutoparError(
                f"The static argument {where!r} is a {type(value).__name__}, which is not "
                "hashable. Pass a tuple or a frozen dataclass, or make it dynamic."
            ) from error
    dynamic = tuple(x for x, is_static in zip(args, fixed, strict=True) if not is_static)
    return dynamic, {name: x for name, x in kwargs.items() if name not in static.names}, found


def fix_arguments(
    dynamic: tuple[Args, Kwargs], static: Static, parameters: Parameters
) -> tuple[Args, Kwargs]:
    def name(path: Any) -> str:
        side, top, *rest = path
        root = top.key if side.idx else _roots(dynamic[0], static, parameters)[top.idx]
        return f"The argument {root}{jax.tree_util.keystr(tuple(rest))}"

    fixed: tuple[Args, Kwargs] = fix(dynamic, name)
    return fixed


def _positions(args: Args, static: Static) -> tuple[int, ...]:
    fixed = [position for position, _, _ in static.args]
    return tuple(i for i in range(len(args) + len(fixed)) if i not in fixed)


def _roots(args: Args, static: Static, parameters: Parameters) -> tuple[str, ...]:
    known = parameters.positional
    return tuple(known[i] if i < len(known) else f"args[{i}]" for i in _positions(args, static))


@dataclass(frozen=True)
class Call:
    """A call without its arrays' contents. Leaves are those of `(args, kwargs)`, less statics."""

    tree: PyTreeDef
    static: Static
    types: tuple[jax.ShapeDtypeStruct, ...]
    roots: tuple[str, ...]  # what errors call each dynamic positional argument
    names: tuple[str, ...]  # and each leaf
    paths: tuple[str, ...]  # and what reports call it
    positions: tuple[int, ...]  # of the dynamic positional arguments among all
    on_host: frozenset[int]  # the leaves that lie, or are to lie, in host memory

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs, static: Static, parameters: Parameters) -> Call:
        positions, roots = _positions(args, static), _roots(args, static, parameters)
        leaves, tree = jax.tree.flatten_with_path((args, kwargs))
        keys = [(top.key if side.idx else roots[top.idx], rest) for (side, top, *rest), _ in leaves]
        names = tuple(root + jax.tree_util.keystr(tuple(rest)) for root, rest in keys)
        paths = tuple(shown_path(root, rest) for root, rest in keys)
        types = tuple(_type_of(leaf, name) for (_, leaf), name in zip(leaves, names, strict=True))
        on_host = frozenset(i for i, (_, leaf) in enumerate(leaves) if _is_on_host(leaf))
        return cls(tree, static, types, roots, names, paths, positions, on_host)

    def under(self, specs: Sequence[Any], offloaded: Iterable[int]) -> Call:
        """With each leaf in the memory that its spec names, if it names one. Those that a plan
        has `offloaded` are traced as they were for that plan, on the device."""
        asked, there = enumerate(map(memory.asks_for_host, specs)), self.on_host - {*offloaded}
        on_host = (i for i, host in asked if (i in there if host is None else host))
        return replace(self, on_host=frozenset(on_host))

    def result_paths(self, results: Any) -> list[str]:
        """What reports call each leaf of what `apply` gave."""
        own = jax.tree.leaves_with_path(results.result if isinstance(results, Updated) else results)
        replaced = replaced_arguments(results)
        return [shown_path("result", keys) for keys, _ in own] + [
            f"updated/{self.paths[replaced[i]] if i in replaced else i}"
            for i in range(len(own), len(jax.tree.leaves(results)))
        ]

    def memory_kind(self, index: int) -> str | None:
        return memory.HOST if index in self.on_host else None

    def apply(self, fn: Callable[..., Any], leaves: Sequence[Any], donate: Selection) -> Any:
        """What `fn` returns for these tracers, with what it does to its arguments."""

        def merged(args: Args, kwargs: Kwargs) -> Any:
            args, kwargs = self.static.merge(args, kwargs)
            return fn(*args, **kwargs)

        donated = {leaf for tree in self.donated(donate) for leaf in tree.leaves}
        return run_with_updates(merged, self.tree.unflatten(leaves), self.names, donated)

    def donated(self, selection: Selection) -> list[Subtree]:
        args, kwargs = Subtree(self.tree, 0).children()
        count, names = len(self.positions) + len(self.static.args), kwargs.tree.node_data()[1]
        chosen = [selection.has_position(position, count) for position in self.positions]
        chosen += [name in selection.names for name in names]
        trees = (*args.children(), *kwargs.children())
        return [tree for tree, is_donated in zip(trees, chosen, strict=True) if is_donated]


def _is_on_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return memory.is_on_host(leaf)
    return bool(memory.asks_for_host(getattr(leaf, "sharding", None)))


def _type_of(leaf: Any, name: str) -> jax.ShapeDtypeStruct:
    try:
        aval = jax.typeof(leaf)
    except TypeError as error:
        raise AutoparError(
            f"The argument {name} is a {type(leaf).__name__}, which is no type of JAX's. "
            "Convert it with jnp.asarray."
        ) from error
    except OverflowError as error:
        raise AutoparError(
            f"The argument {name} is too large ({error}). Enable jax_enable_x64, or make it static."
        ) from error
    if is_ref := isinstance(aval, AbstractRef):
        aval = aval.inner_aval
    if not isinstance(aval, jax.core.ShapedArray):
        raise AutoparError(
            f"The argument {name} is a {aval}. Pass an array, and return its new value."
        )
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, is_ref=is_ref)


class Subtree(NamedTuple):
    tree: PyTreeDef
    start: int  # the number of its first leaf

    @property
    def leaves(self) -> range:
        return range(self.start, self.start + self.tree.num_leaves)

    def children(self) -> Iterator[Subtree]:
        start = self.start
        for child in self.tree.children():
            yield Subtree(child, start)
            start += child.num_leaves


def match_donated(
    donated: Sequence[Subtree], arguments: Sequence[Any], results: Any
) -> Mapping[int, int]:
    """For each result leaf that replaces a donated leaf, which.

    Whole arguments are matched first. What is left is tried in parts, for a function that takes
    `(params, opt_state)` and returns `params, opt_state, loss`.
    """
    types, tree = jax.tree.flatten(results)
    given_up = {leaf for argument in donated for leaf in argument.leaves}
    matched = {i: j for i, j in replaced_arguments(results).items() if j in given_up}
    updated = set(matched.values())
    busy = replaced_arguments(results).keys()

    def alike(result: Subtree, argument: Subtree) -> bool:
        return result.tree == argument.tree and all(
            i not in matched
            and i not in busy
            and j not in updated
            and (types[i].shape, types[i].dtype) == (arguments[j].shape, arguments[j].dtype)
            for i, j in zip(result.leaves, argument.leaves, strict=True)
        )

    def visit(result: Subtree, waiting: list[Subtree]) -> None:
        if found := next((argument for argument in waiting if alike(result, argument)), None):
            waiting.remove(found)
            matched.update(zip(result.leaves, found.leaves, strict=True))
            return
        for child in result.children():
            visit(child, waiting)

    waiting = list(donated)
    while waiting:
        visit(Subtree(tree, 0), waiting)
        waiting = [child for argument in waiting for child in argument.children()]
    return matched
