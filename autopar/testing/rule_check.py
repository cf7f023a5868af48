"""Tests a rule by running its op in every layout that the rule allows."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, Mesh, PartitionSpec

from autopar.errors import AutoparError
from autopar.exchange import device
from autopar.layouts.layout import Layout
from autopar.layouts.mesh import MeshShape
from autopar.lowering.dist2dense import run_locally
from autopar.planning.costs import exchanged
from autopar.planning.graph import Boundary, Graph, Node
from autopar.program.ir import Value
from autopar.program.trace import trace
from autopar.rules import RULES
from autopar.spmd.placement import every_placement, idle_choice, place
from autopar.spmd.rule import Rule, RuleTable
from autopar.spmd.signature import is_number
from autopar.spmd.simplify import simplify
from autopar.spmd.site import Site
from autopar.testing.compare import difference


def check_rule(
    fn: Callable[..., Any],
    /,
    *args: Any,
    mesh: Mesh,
    op: str | None = None,
    rules: Mapping[str, Rule] = RULES,
    sample: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> int:
    """Runs the ops of `fn(*args, **kwargs)` in every layout that their rules allow on `mesh`.

    Raises AssertionError if a result differs from one device's. Returns the number of layouts run.
    To check a backward op, pass a function that takes a gradient.

    Args:
        op: check only the ops of this name.
        sample: run at most so many layouts of each op, drawn with a fixed seed.
    """
    __tracebackhide__ = True
    if not isinstance(mesh, Mesh):
        raise AutoparError(f"check_rule runs the op, so it needs a Mesh of devices, not {mesh!r}.")
    mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, args))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    traced = trace(lambda *xs: fn(*tree.unflatten(xs), **kwargs), types, mesh)
    table, shape, program = RuleTable(rules), MeshShape.of(mesh), traced.program
    if any(table.rule_for(each).behaviour.ports for each in program.ops):
        raise AutoparError("check_rule takes no loops or branches. Wrap them in an ap.custom_op.")
    simplify(program, table, shape, {})
    graph = Graph(program, Boundary(), table, shape)
    nodes = [node for node in graph.nodes if node.role == "op"]
    chosen = [node for node in nodes if op in (None, node.op.name) and node.signature.factors]
    if missing := [node.op for node in nodes if node.is_fallback and op in (None, node.op.name)]:
        raise AssertionError(f"{missing[0]} has no rule.")

    values = _on_one_device(graph, nodes, [*leaves, *traced.captured])
    count = 0
    for node in chosen:
        sites = [
            graph.site(node, placement) for placement in every_placement(node.signature, shape)
        ]
        allows = node.behaviour.allows or (lambda site: True)
        sites = [site for site in sites if any(site.placement.choice) and allows(site)]
        if sample is not None and len(sites) > sample:
            sites = random.Random(0).sample(sites, sample)
        _check(node, sites, mesh, values, functools.partial(difference, rtol=rtol, atol=atol))
        count += len(sites)
    if not count:
        raise AutoparError(
            f"check_rule found no way to split {op or 'any op'} over {shape}, so it checked nothing. "
            "Use sizes that the mesh's axes divide."
        )
    return count


def _on_one_device(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Any]
) -> dict[Value, Array]:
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
                results = run_locally(site, node.behaviour, operands)
            env.update(zip(node.op.results, results, strict=True))
        return [env[value] for value in order]

    return dict(zip(order, jax.jit(run)(*inputs), strict=True))


def _check(
    node: Node,
    sites: Sequence[Site],
    mesh: Mesh,
    values: Mapping[Value, Array],
    compare: Callable[[Array, Array], str],
) -> None:
    __tracebackhide__ = True

    def fault(site: Site, what: str) -> AssertionError:
        operands, results = (", ".join(map(str, side)) for side in site.placement[1:])
        return AssertionError(
            f"The rule of {node.op} ({node.signature}) is wrong for {operands} -> {results}: {what}."
        )

    def run(site: Site, *operands: Array) -> list[Array]:
        parts = [
            _share_out(x, layout)
            for x, layout in zip(operands, site.placement.operands, strict=True)
        ]
        try:
            local = functools.partial(run_locally, site, node.behaviour)
            jaxpr = jax.make_jaxpr(local)(parts)
        except (AutoparError, TypeError, ValueError) as error:
            raise fault(site, f"it fails on one device's blocks: {error}") from error
        stated = sum(sent.bytes for sent in exchanged(node, site))
        if abs((sent := _bytes_sent(jaxpr.jaxpr, site.mesh)) - stated) > 0.5:
            raise fault(site, f"it sends {sent:.0f} bytes, but states {stated:.0f}")
        results = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *parts)
        return [
            _reduce(y, layout) for y, layout in zip(results, site.placement.results, strict=True)
        ]

    def specs(layouts: Sequence[Layout]) -> list[PartitionSpec]:
        return [layout.spec for layout in layouts]

    everywhere = jax.shard_map(
        lambda *groups: [run(site, *group) for site, group in zip(sites, groups, strict=True)],
        mesh=mesh,
        in_specs=tuple(specs(site.placement.operands) for site in sites),
        out_specs=[specs(site.placement.results) for site in sites],
        check_vma=False,
    )
    operands = [values[value] for value in node.op.operands]
    outcomes = jax.jit(lambda xs: everywhere(*[xs] * len(sites)))(operands) if sites else []
    for site, results in zip(sites, outcomes, strict=True):
        for index, (got, value) in enumerate(zip(results, node.op.results, strict=True)):
            if problem := compare(got, values[value]):
                raise fault(site, f"result {index} {problem}")


def _share_out(x: Array, layout: Layout) -> Array:
    """Unequal parts that add up to `x`: -x and 2x on an axis's first two devices, then zeros."""
    for axis in layout.partial:
        index = lax.axis_index(axis)
        if is_number(Value(x.shape, x.dtype)):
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


def _bytes_sent(jaxpr: Any, mesh: MeshShape) -> float:
    return sum(_each_sent(jaxpr, mesh))


def _each_sent(jaxpr: Any, mesh: MeshShape) -> Iterator[float]:
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield eqn.params.get("length", 1) * _bytes_sent(inner, mesh)
        name = eqn.primitive.name
        if name in ("psum", "pmax", "pmin", "all_gather", "ppermute"):
            n = mesh.ways(tuple(eqn.params.get("axes") or eqn.params["axis_name"]))
            share = {"all_gather": n - 1, "ppermute": 1}.get(name, 2 * (n - 1) / n)
            yield share * sum(var.aval.size * var.aval.dtype.itemsize for var in eqn.invars)
