"""Tests a rule by running its op in every layout that the rule allows."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh

from autopar.api.custom import backward_of
from autopar.cost.prices import exchanged
from autopar.errors import AutoparError
from autopar.exchange import device
from autopar.exchange.transfer import Kind, transfer
from autopar.ir.program import Value
from autopar.ir.promotion import standard_promotion
from autopar.ir.trace import trace
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.lowering.dist2dense import run_locally
from autopar.passes.simplify import simplify
from autopar.rules import RULES
from autopar.spmd.graph import Boundary, Graph, Node
from autopar.spmd.placement import every_placement, idle_choice, place
from autopar.spmd.printing import described
from autopar.spmd.rule import Rule, RuleTable
from autopar.spmd.site import Site
from autopar.testing.compare import difference

_COLLECTIVES: dict[str, Kind] = {
    "psum": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "ppermute": "collective-permute",
}


class _Trial(NamedTuple):
    """One op in one layout."""

    node: Node
    site: Site

    def fault(self, what: str) -> AssertionError:
        placement = self.site.placement
        operands = ", ".join(map(str, placement.operands))
        results = ", ".join(map(str, placement.results))
        return AssertionError(
            f"The rule of {self.node.op} ({described(self.node.signature)}) is wrong for "
            f"{operands} -> {results}: {what}."
        )


def check_rule(
    fn: Callable[..., Any],
    /,
    *args: Any,
    mesh: Mesh,
    op: str | Collection[str] | None = None,
    rules: Mapping[str, Rule] = RULES,
    sample: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> int:
    """Runs the ops of `fn(*args, **kwargs)` in every layout that their rules allow on `mesh`.

    Raises AssertionError if a result differs from one device's. Returns the number of layouts run.
    A custom op's backward op is checked with it, if it can be differentiated.

    Args:
        op: check only the ops of this name, or of these names.
        sample: run at most so many layouts of each op. They are drawn with a fixed seed, so as to
            split every factor.
    """
    __tracebackhide__ = True
    if not isinstance(mesh, Mesh):
        raise AutoparError(f"check_rule runs the op, so it needs a Mesh of devices, not {mesh!r}.")
    mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    leaves, tree = jax.tree.flatten(args)

    def check(fn: Callable[..., Any], arrays: Sequence[Any], only: Collection[str] | None) -> int:
        __tracebackhide__ = True
        graph, captured = _graph(fn, arrays, mesh, rules)
        nodes = [node for node in graph.nodes if node.role == "op"]
        nodes = [node for node in nodes if only is None or str(node.op.name) in only]
        if missing := [node.op for node in nodes if node.is_fallback]:
            raise AssertionError(f"{missing[0]} has no rule.")
        rng = random.Random(0)
        trials = [_Trial(node, site) for node in nodes for site in _sites(graph, node, sample, rng)]
        if not trials:
            return 0
        values = _on_one_device(graph, [*arrays, *captured])
        for trial, results in zip(trials, _on_the_mesh(trials, mesh, values), strict=True):
            for index, (got, value) in enumerate(zip(results, trial.node.op.results, strict=True)):
                if problem := difference(got, values[value], rtol, atol):
                    raise trial.fault(f"result {index} {problem}")
        return len(trials) + sum(
            check(backward, [values[value] for value in node.op.operands], None)
            for node in nodes
            if (backward := backward_of(node.op))
        )

    names = [op] if isinstance(op, str) else op
    if count := check(lambda *xs: fn(*jax.tree.unflatten(tree, xs), **kwargs), leaves, names):
        return count
    raise AutoparError(
        f"check_rule found no way to split {op or 'any op'} over {MeshShape.of(mesh)}, so it "
        "checked nothing. Use sizes that the mesh's axes divide."
    )


def _graph(
    fn: Callable[..., Any], arrays: Sequence[Any], mesh: Mesh, rules: Mapping[str, Rule]
) -> tuple[Graph, list[Any]]:
    """The function's ops as the planner would see them, and the arrays that it closes over."""
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(jax.typeof, arrays)]
    traced, table, shape = trace(fn, types, mesh), RuleTable(rules), MeshShape.of(mesh)
    for op in traced.program.ops:
        if op.origin.manual or table.rule_for(op).traits.ports:
            raise AutoparError(
                f"check_rule takes no loops, branches or shard_maps, but got {op}. "
                "Wrap them in an ap.custom_op."
            )
    simplify(traced.program, table, shape, {})
    return Graph(traced.program, Boundary(), table, shape), traced.captured


def _sites(graph: Graph, node: Node, sample: int | None, rng: random.Random) -> list[Site]:
    allows = node.traits.allows or (lambda site: True)
    sites = [graph.site(node, p) for p in every_placement(node.signature, graph.mesh)]
    sites = [site for site in sites if any(site.placement.choice) and allows(site)]
    if sample is None or len(sites) <= sample:
        return sites

    def roles(site: Site) -> set[int]:
        return {slot for slot, axes in enumerate(site.placement.choice) if axes}

    rng.shuffle(sites)
    drawn: list[Site] = []
    tried: set[int] = set()
    for _ in range(sample):
        novelty = [len(roles(site) - tried) for site in sites]
        drawn.append(sites.pop(novelty.index(max(novelty))))
        tried |= roles(drawn[-1])
    return drawn


@standard_promotion()
def _on_one_device(graph: Graph, inputs: Sequence[Any]) -> dict[Value, Array]:
    nodes = [node for node in graph.nodes if node.role == "op"]
    order = [*graph.program.inputs, *(value for node in nodes for value in node.op.results)]

    def run(*inputs: Array) -> list[Array]:
        env = dict(zip(graph.program.inputs, inputs, strict=True))
        for node in nodes:
            placement = place(node.signature, idle_choice(node.signature), graph.mesh)
            assert placement is not None
            site, operands = graph.site(node, placement), [env[x] for x in node.op.operands]
            if node.op.primitive:  # the op itself, not its rule's code
                results: Sequence[Array] = site.bind(*operands)
            else:
                results = run_locally(site, node.traits, operands)
            env.update(zip(node.op.results, results, strict=True))
        return [env[value] for value in order]

    return dict(zip(order, jax.jit(run)(*inputs), strict=True))


def _on_the_mesh(
    trials: Sequence[_Trial], mesh: Mesh, values: Mapping[Value, Array]
) -> list[list[Array]]:
    """Every trial's results, from one compiled program."""
    __tracebackhide__ = True
    placements = [trial.site.placement for trial in trials]
    everywhere = jax.shard_map(
        lambda *groups: [_run(trial, group) for trial, group in zip(trials, groups, strict=True)],
        mesh=mesh,
        in_specs=tuple([layout.spec for layout in p.operands] for p in placements),
        out_specs=[[layout.spec for layout in p.results] for p in placements],
        check_vma=False,
    )
    operands = [[values[value] for value in trial.node.op.operands] for trial in trials]
    results: list[list[Array]] = jax.jit(everywhere)(*operands)
    return results


@standard_promotion()
def _run(trial: _Trial, blocks: Sequence[Array]) -> list[Array]:
    __tracebackhide__ = True
    node, site = trial
    parts = list(map(_share_out, blocks, site.placement.operands))
    try:
        local = jax.make_jaxpr(functools.partial(run_locally, site, node.traits))(parts)
    except (AutoparError, TypeError, ValueError) as error:
        raise trial.fault(f"it fails on one device's blocks: {error}") from error
    stated = sum(sent.bytes for sent in exchanged(node, site))
    if abs((sent := sum(_bytes_sent(local.jaxpr, site.mesh))) - stated) > 0.5:
        raise trial.fault(f"it sends {sent:.0f} bytes, but states {stated:.0f}")
    results = jax.core.eval_jaxpr(local.jaxpr, local.consts, *parts)
    return list(map(_reduce, results, site.placement.results))


def _share_out(x: Array, layout: Layout) -> Array:
    """Unequal parts that add up to `x`: -x and 2x on an axis's first two devices, then zeros."""
    for axis in layout.partial:
        index = lax.axis_index(axis)
        if jnp.issubdtype(x.dtype, jnp.number):
            finite = jnp.isfinite(x)
            first, second = jnp.where(finite, -x, x), jnp.where(finite, x + x, 0)
            x = jnp.where(index == 0, first, device.keep_where(index == 1, second))
        else:
            x = device.keep_where(index == 0, x)
    return x


def _reduce(x: Array, layout: Layout) -> Array:
    for axis, how in layout.pending:
        x = device.all_reduce(x, (axis,), how)
    return x


def _bytes_sent(jaxpr: Any, mesh: MeshShape) -> Iterator[float]:
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield eqn.params.get("length", 1) * sum(_bytes_sent(inner, mesh))
        if kind := _COLLECTIVES.get(eqn.primitive.name):
            axes = tuple(eqn.params.get("axes") or eqn.params["axis_name"])
            size = sum(var.aval.size * var.aval.dtype.itemsize for var in eqn.invars)
            yield transfer(kind, axes, size, mesh).bytes
