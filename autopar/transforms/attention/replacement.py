"""What takes a site's place: a call of `flash_attention` and its gradient, as a Program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar.cost.machine import Machine
from autopar.cost.prices import compute_seconds, kernel_use
from autopar.ir.program import Origin, Program
from autopar.ops import flash_attention
from autopar.passes.simplify import simplify
from autopar.spmd.graph import Graph, Node
from autopar.spmd.placement import Placement, idle_choice, place
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.attention import views
from autopar.transforms.attention.logits import Case
from autopar.transforms.attention.polynomial import Atom
from autopar.transforms.attention.sites import Site
from autopar.transforms.attention.views import Dim, Part

Arrays = Mapping[str | Atom, Array]


def replacement(site: Site, graph: Graph) -> Program:
    """It takes the site's inputs, and gives the output in the kernel's layout and then its results.
    Like layers share one, so copy it before use."""
    kept: dict[Hashable, Program] = graph.analyses.setdefault(replacement, {})
    if (key := _likeness(site)) not in kept:
        out, inputs = (
            Rewriter(graph.mesh, graph.rules),
            [x.value.like() for x in site.inputs.values()],
        )
        results = out.call(_Kernel(site).with_gradients, inputs, Origin())
        kept[key] = Program(inputs, out.ops, results)
        simplify(kept[key], graph.rules, graph.mesh, {})
    return kept[key]


def seconds_of(site: Site, graph: Graph, machine: Machine) -> float:
    """Of the replacement, as if on one device."""
    return sum(
        compute_seconds(node, placement, machine) * ways * node.iterations
        for node, placement, ways in _placed(site, graph)
    )


def why_not_fused(site: Site, graph: Graph, machine: Machine) -> str | None:
    kernels = (x for x in _placed(site, graph) if x[0].traits.attends)
    reasons = (kernel_use(node, placement, machine).reason for node, placement, _ in kernels)
    return next(filter(None, reasons), None)


def _placed(site: Site, graph: Graph) -> Iterator[tuple[Node, Placement, int]]:
    """A kernel's rows are split so many ways, since it may take a device's share but not all."""
    mesh = graph.mesh
    for node in graph.of_block(replacement(site, graph)).nodes:
        idle = idle_choice(node.signature)
        for count in range(len(mesh.axes) if node.traits.attends else 0, -1, -1):
            axes = mesh.axes[:count]
            if placement := place(node.signature, (axes, *idle[1:]) if axes else idle, mesh):
                yield node, placement, mesh.ways(axes)
                break


def _likeness(site: Site) -> Hashable:
    """Atoms differ from layer to layer, so they count by their places among the inputs."""
    places = {name: at for at, name in enumerate(site.inputs) if isinstance(name, Atom)}

    def plain(x: Any) -> Any:
        if isinstance(x, Atom):
            return places[x], site.marks[x]
        if isinstance(x, views.View):
            return x.value.shape, x.value.dtype, x.dims
        items = x.items() if isinstance(x, dict) else x
        return tuple(map(plain, items)) if isinstance(x, dict | list | tuple) else x

    results = [(x.of, x.view) for x in site.results]
    return plain([site.inputs, results, site.logits]), site.dtype


class _Kernel:
    """Knows which of a site's dimensions are the kernel's batch, heads, queries and keys."""

    def __init__(self, site: Site) -> None:
        self.site, self.logits = site, site.logits
        q, k, v = (site.inputs[name].dims for name in "qkv")
        of_q, of_k = ([p for dim in views.refined(a, b) for p in dim] for a, b in ((q, k), (k, q)))

        def named(name: str, dims: views.Dims) -> Dim:
            return views.merged(
                sorted((p for p in views.parts(dims) if p.name == name), reverse=True)
            )

        self.query, self.key = named(self.logits.query, q), named("key", k)
        self.depth, self.width = named("depth", q), named("width", v)
        others = [part for part in of_q if part.name not in (self.logits.query, "depth")]
        ids = views.parts(site.inputs[self.logits.segments].dims) if self.logits.segments else []
        by_ids = [part for part in others if any(map(part.overlaps, ids))]
        shared = [part for part in others if part in of_k and part not in by_ids]
        # The last dimension that q and k share is the heads, unless k starts with it.
        heads: list[Part] = [x for x in shared[-1:] if (x,) != k[0]]
        group = [part for part in others if part not in of_k and part not in by_ids]
        self.batch = [(part,) for part in others if part not in (*heads, *group)]
        self.kv_heads, self.heads = tuple(heads), views.merged((*heads, *group))

    def with_gradients(self, *given: Array) -> list[Array]:
        arrays, site = dict(zip(self.site.inputs, given, strict=True)), self.site
        wanted = {x.of: arrays[x.of] for x in site.results if x.of != "out"}
        layout, found = (*self.batch, self.query, self.heads, self.width), {}
        if wanted:
            out, pull_back = jax.vjp(
                lambda *xs: self.attend(arrays | dict(zip(wanted, xs, strict=True))),
                *wanted.values(),
            )
            dout = self._laid(arrays, "dout", layout).astype(out.dtype)
            found = dict(zip(wanted, pull_back(dout), strict=True))
        else:
            out = self.attend(arrays)
        results = [out]
        for of, _, (value, dims) in site.results:
            x, own = (out, layout) if of == "out" else (found[of], site.inputs[of].dims)
            results.append(views.arranged(x, own, dims).astype(value.dtype))
        return results

    def attend(self, arrays: Arrays) -> Array:
        logits, dtype, batch = self.logits, self.site.dtype, self.batch
        q = self._laid(arrays, "q", (*batch, self.query, self.heads, self.depth)).astype(dtype)
        k = self._laid(arrays, "k", (*batch, self.key, self.kv_heads, self.depth)).astype(dtype)
        v = self._laid(arrays, "v", (*batch, self.key, self.kv_heads, self.width)).astype(dtype)
        k, v = (jnp.broadcast_to(x, (*q.shape[:-3], *x.shape[-3:])) for x in (k, v))
        (left, right), options = logits.window, dict[str, Any]()
        if left is not None or right not in (0, None):
            options["window"] = logits.window
        if logits.softcap:
            options["softcap"] = logits.softcap
        if logits.segments:
            ids = self._laid(arrays, logits.segments, (*batch, self.query)).astype(jnp.int32)
            options["segment_ids"] = jnp.broadcast_to(ids, q.shape[:-2])
        if logits.seen[0]:
            options["mask"] = functools.reduce(
                operator.or_, (self._holds(arrays, x) for x in logits.seen)
            )
        if logits.biases or logits.penalties:
            options["bias"], is_deaf = self._bias(arrays)
            q = q if is_deaf is None else jnp.where(jnp.swapaxes(is_deaf, -1, -2)[..., None], 0, q)
        out = flash_attention(q, k, v, scale=logits.scale, causal=right == 0, **options)
        if logits.blind == "never":
            return out
        is_blind = jnp.swapaxes(~self._sees(arrays, options), -1, -2)[..., None]
        out = jnp.where(is_blind, 0, out) if logits.rows else out
        return (
            out if logits.blind == "zero" else out + self._of_blind(is_blind, q, k, v).astype(dtype)
        )

    def _bias(self, arrays: Arrays) -> tuple[Array, Array | None]:
        """Also the rows whose weight is on keys without scores, if there can be any."""
        terms = (
            self._matrix(arrays, x).astype(jnp.float32) * c for x, c in self.logits.biases.items()
        )
        own = bias = sum(terms, jnp.zeros((), jnp.float32))
        flat = None
        for case, constant, has_scores, has_biases in self.logits.penalties:
            holds, penalty = self._holds(arrays, case), jnp.asarray(constant).astype(jnp.float32)
            bias = jnp.where(holds, own + penalty if has_biases else penalty, bias)
            if not has_scores:
                flat = holds if flat is None else flat | holds
        if flat is None:
            return bias, None
        highest = (jnp.where(x, lax.stop_gradient(bias), -jnp.inf).max(-1) for x in (flat, ~flat))
        return bias, operator.gt(*highest)

    def _laid(self, arrays: Arrays, name: str | Atom, layout: Sequence[Dim]) -> Array:
        return views.arranged(arrays[name], self.site.inputs[name].dims, layout)

    def _matrix(self, arrays: Arrays, name: Atom) -> Array:
        return self._laid(arrays, name, (*self.batch, self.heads, self.query, self.key))

    def _holds(self, arrays: Arrays, case: Case) -> Array:
        flags = (
            (self._matrix(arrays, flag) == self.site.marks[flag], on) for flag, on in case.items()
        )
        holds: Array = functools.reduce(operator.and_, (x if on else ~x for x, on in flags))
        return holds

    def _sees(self, arrays: Arrays, options: Mapping[str, Any]) -> Array:
        """For each head and query, whether it sees any key."""
        queries, keys = views.size_of(self.query), views.size_of(self.key)
        left, right = (keys + queries if side is None else side for side in self.logits.window)
        own = jnp.arange(queries) + keys - queries
        mask = options.get("mask", jnp.ones((1,) * (len(self.batch) + 2) + (keys,), bool))
        if "bias" in options:
            mask &= options["bias"] > -jnp.inf
        if mask.shape[-2] == 1 and "segment_ids" not in options:  # then counting keys is enough
            before = jnp.cumsum(mask[..., 0, :], -1, jnp.int32)
            before = jnp.pad(before, [(0, 0)] * (before.ndim - 1) + [(1, 0)])
            first, end = (jnp.clip(at, 0, keys) for at in (own - left, own + right + 1))
            sees = before[..., end] > before[..., first]
        else:
            offsets = jnp.arange(keys) - own[:, None]
            mask &= (-left <= offsets) & (offsets <= right)
            if (ids := options.get("segment_ids")) is not None:
                mask &= ids[..., None, :, None] == ids[..., None, None, :]
            sees = mask.any(-1)
        return (
            sees & self._holds(arrays, dict(self.logits.rows))[..., 0] if self.logits.rows else sees
        )

    def _of_blind(self, is_blind: Array, q: Array, k: Array, v: Array) -> Array:
        """What the user's code gives a query that sees no key, to which the kernel gives 0."""
        group = q.shape[-2] // k.shape[-2]
        mean = v.mean(-3, jnp.float32, keepdims=True)
        found = jnp.repeat(mean, group, -2)
        if self.logits.blind == "added mean":
            # The scores are lost in rounding, but their gradient is that of a uniform softmax.
            spread = lax.stop_gradient(v - mean).astype(k.dtype)
            slope = jnp.einsum(
                "...shd,...she->...hde", k, spread, preferred_element_type=jnp.float32
            )
            slope = jnp.repeat(slope * (self.logits.scale / k.shape[-3]), group, -3).astype(q.dtype)
            linear = jnp.einsum("...thd,...hde->...the", q, slope)
            found = found + (linear - lax.stop_gradient(linear))
        return jnp.where(is_blind, jnp.nan if self.logits.blind == "nan" else 1.0, 0) * found
