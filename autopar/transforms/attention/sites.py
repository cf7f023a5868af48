"""Finds attention by its structure, and proves that a kernel gives each of its results.

The *region* is all that follows from a matmul's scores by elementwise ops, transposes and row
reductions, in the backward pass too. It may end only in matmuls that give the output or a gradient.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autopar import thresholds
from autopar.analysis.copies import Copies
from autopar.ir.program import Op, Value
from autopar.spmd.graph import End, Graph, Node, pin_of
from autopar.spmd.rewriter import Rewriter
from autopar.transforms.attention import views
from autopar.transforms.attention.logits import BLIND, NO_SOFTMAX, Logits, Softmax, parse
from autopar.transforms.attention.polynomial import Atom, Polynomial
from autopar.transforms.attention.reading import SCORES, Reader
from autopar.transforms.attention.views import TANGLED, Dims, NotAttention, View
from autopar.traversal import reachable

_OTHER_GRADIENT = "its gradient is not the softmax's own"
_IN_PART = "it is recomputed for only some of the gradients of q, k and v"
_READ = "its weights are read elsewhere too"
_MOST_OPS = 40  # back from an exponential to its scores


class Result(NamedTuple):
    """A value that the kernel replaces: the output, or the gradient of one of its inputs."""

    of: str | Atom  # "out", "q", "k", "v" or a bias
    op: Op  # at which it leaves the region
    view: View


@dataclass(eq=False)
class Site:
    """One attention. If there is a `reason` to leave it as written, it lacks the rest."""

    scores: Op
    nodes: list[Node]  # that a kernel would replace
    reason: str = ""
    inputs: dict[str | Atom, View] = field(default_factory=dict)  # "dout" too, and flags
    results: list[Result] = field(default_factory=list)
    logits: Logits = field(init=False)
    marks: dict[Atom, Any] = field(init=False)
    dtype: Any = field(init=False)


def find_sites(graph: Graph) -> list[Site]:
    """Kept with the graph, for `propose`, `apply` and the reports."""
    if Site not in graph.analyses:
        found = dict.fromkeys(_candidates(graph))
        copies = copies_of(graph) if found else None
        sites = (_Proof(copies, each).site() for each in found if copies)
        graph.analyses[Site] = list(filter(None, sites))
    return list(graph.analyses[Site])


def copies_of(graph: Graph) -> Copies:
    return graph.analyses.get(Copies) or graph.analyses.setdefault(Copies, Copies(graph))  # type: ignore[no-any-return]


def _candidates(graph: Graph) -> Iterator[Node]:
    """The matmuls whose results lead to an exponential of the same size."""
    for exp in (n for n in graph.nodes if n.op.primitive is lax.exp_p and not n.op.origin.backward):
        size = exp.op.results[0].size

        def makers(node: Node, size: int = size) -> Iterator[Node]:
            is_light = node.traits.fuses or node.traits.aliases or node.traits.permutes
            own = (x for x in node.op.operands if x.size == size) if is_light else ()
            return (graph.made_by[x].node for x in own)

        near = (n for n in itertools.islice(reachable([exp], makers), _MOST_OPS) if n.role == "op")
        if size >= thresholds.LEAST_ATTENTION**2:
            yield from (node for node in near if graph.rules.meaning_of(node.op).contracts)


class _Proof:
    def __init__(self, copies: Copies, scores: Node) -> None:
        self.copies, self.graph, self.scores = copies, copies.graph, scores.op
        (value,) = self.scores.results
        self.matrices = {value: tuple(views.whole(f"d{at}", n) for at, n in enumerate(value.shape))}
        self.region, self.nodes = {value: None}, {scores: None}
        self.ends: list[End] = []  # where a matrix is read by a matmul, or summed for a bias
        self.keys: views.Dim = ()
        self.maxima: list[Value] = []  # the matrices that are reduced, but not by a sum
        self.reasons: list[str] = []

    def site(self) -> Site | None:
        """None for what is no attention at all, such as logits or a router."""
        # In the program's order, so that a value's dimensions are known before it is followed.
        pending, (first,) = [(0, 0)], self.region
        queued = [first]
        try:
            while pending:
                for y in self._spread(queued[heapq.heappop(pending)[1]]):
                    heapq.heappush(pending, (self.graph.made_by[y].node.index, len(queued)))
                    queued.append(y)
        except NotAttention as error:
            self.reasons.append(str(error))
        if len(self.keys) != 1 or self.keys not in self.matrices[self.scores.results[0]]:
            return None
        self.matrices = {
            value: tuple(tuple(self._named(part) for part in dim) for dim in dims)
            for value, dims in self.matrices.items()
        }
        q, k = sorted(
            self._operands(self.scores, self.matrices[self.scores.results[0]], "depth"),
            key=_has_keys,
        )
        own = views.names(q.dims) - views.names(k.dims)
        queries = [part for part in views.parts(q.dims) if part.name in own]
        mixes = [end for end in self.ends if self._summed(end) == {"key"}]
        is_long = min(self.keys[0].high, max((part.high for part in queries), default=0))
        if is_long < thresholds.LEAST_ATTENTION or not self.ends:
            return None
        site = Site(self.scores, list(self.nodes))
        try:
            if views.names(k.dims) - views.names(q.dims) != {"key"}:
                raise NotAttention(TANGLED)
            if self.reasons:
                raise NotAttention(self.reasons[0])
            self._prove(site, q, k, [part.name for part in queries])
        except NotAttention as error:
            site.reason = str(error)
        is_forward = any(not end.node.op.origin.backward for end in mixes)
        return site if is_forward or not site.reason or self.scores.origin.recomputed else None

    def _named(self, part: views.Part) -> views.Part:
        return part._replace(name="key") if part.name == self.keys[0].name else part

    def _spread(self, value: Value) -> Iterator[Value]:
        """Adds the ops that read a value of the region, and gives their results."""
        dims = self.matrices.get(value)
        for end in self.graph.used_by[value]:
            node, op = end.node, end.node.op
            traits, after = self.graph.rules.meaning_of(op) if node.role == "op" else None, dims
            if pin_of(node):
                self.reasons.append("a pin is on its scores, which a kernel never makes")
            is_stack = dims is not None and len(dims) != value.ndim
            if self.copies.hands_on(node) or (traits and traits.aliases):
                pass
            elif traits is None or is_stack or op.has_effects:
                self.reasons.append(_READ)
                continue
            elif dims and (traits.contracts or self._sums_rows(op, dims)):
                self.ends.append(end)
                self.nodes[node] = None
                continue
            elif dims and (kept := self._reduced(node, dims)):
                self.keys, after = self.keys or kept, None
                self.reasons += [TANGLED] * (kept != self.keys)
                self.maxima += [] if traits.sums else [value]
            elif traits.pointwise or traits.permutes or traits.repeats or traits.sums:
                if dims and op.results[0].size != value.size:
                    self.reasons.append(TANGLED)
                    continue
                after = dims and (dims if traits.pointwise else views.result_dims(op, traits, dims))
            else:
                self.reasons.append(_READ)
                continue
            self.nodes[node] = None
            for y in op.results:
                if after:
                    self.matrices.setdefault(y, after)
                if y not in self.region:
                    self.region[y] = None
                    yield y

    def _reduced(self, node: Node, dims: Dims) -> views.Dim:
        """The parts over which an op reduces its one operand."""
        signature = node.signature
        if len(node.op.operands) != 1 or node.op.results[0].size >= node.op.operands[0].size:
            return ()
        own = zip(dims, signature.operands[0], strict=True)
        return tuple(
            views.parts(d for d, fs in own if any(signature.factors[f].split.reduction for f in fs))
        )

    def _sums_rows(self, op: Op, dims: Dims) -> bool:
        """As the gradient of a bias does."""
        sums = self.graph.rules.meaning_of(op).sums
        summed = tuple(views.parts(dims[at] for at in sums(op))) if sums else ()
        return bool(op.origin.backward and summed and summed != self.keys)

    def _operands(self, op: Op, dims: Dims, name: str) -> list[View]:
        contracts = self.graph.rules.meaning_of(op).contracts
        if not contracts:
            raise NotAttention(_OTHER_GRADIENT)
        return views.product_dims(op, contracts(op), dims, name)

    def _summed(self, end: End) -> set[str]:
        op, dims = end.node.op, self.matrices[end.node.op.operands[end.position]]
        contracts = self.graph.rules.meaning_of(op).contracts
        return (
            views.names(dims[at] for at in contracts(op)[0][end.position]) if contracts else set()
        )

    def _product(self, end: End, name: str) -> tuple[View, View]:
        """The other operand of a matmul with a matrix, and its result. `name` is for its width."""
        op, side = end.node.op, end.position
        dims, other, contracts = (
            self.matrices[op.operands[side]],
            op.operands[1 - side],
            end.node.traits.contracts,
        )
        assert contracts is not None
        summed, batch = contracts(op)
        own, theirs = ((*summed[at], *batch[at]) for at in (side, 1 - side))
        known = {at: dims[mine] for mine, at in zip(own, theirs, strict=True)}
        free = [at for at in range(other.ndim) if at not in known]
        sizes = [other.shape[at] for at in free]
        width = views.reshaped(
            [views.whole(name, other.size // views.size_of(views.parts(known.values())))], sizes
        )
        known.update(zip(free, width, strict=True))
        rest = tuple(dim for at, dim in enumerate(dims) if at not in own)
        result = (*(dims[at] for at in batch[side]), *(width + rest if side else rest + width))
        return View(other, tuple(known[at] for at in range(other.ndim))), View(
            op.results[0], result
        )

    def _is(self, a: View, b: View) -> bool:
        a, b = (views.source_of(x, self.copies) for x in (a, b))
        return a == b or (
            a.dims == b.dims and self.copies.number(a.value) == self.copies.number(b.value)
        )

    def _prove(self, site: Site, q: View, k: View, queries: list[str]) -> None:
        graph, inputs, keys = self.graph, site.inputs, self.keys[0].high
        constants = {graph.program.inputs[at]: x for at, x in graph.boundary.constants.items()}
        reader = Reader(
            self.copies, Rewriter(graph.mesh, graph.rules, constants), self.matrices, self.region
        )
        self.ends.sort(key=lambda end: end.node.index)
        given = [end.node.op.operands[end.position] for end in self.ends]
        read = [reader.read(x, self.matrices[x]) for x in given]
        # From the output, or else from the gradient of v. Other gradients have an array in them.
        plain = (x for x in read if not any(a.kind == "array" and a.by_key for a in x.atoms))
        if (weights := next(plain, None)) is None:
            raise NotAttention(_IN_PART if self.scores.origin.recomputed else NO_SOFTMAX)
        softmax = Softmax.of(weights, keys)
        site.logits, site.marks = parse(softmax, reader, queries), reader.marks
        if site.logits.penalties or site.logits.biases or "mean" in site.logits.blind:
            # Algebra holds for a row of huge negative logits only if its maximum comes off alone.
            maxima = {reader.read(x, self.matrices[x]) for x in self.maxima}
            if maxima != {softmax.logits} or reader.adds_to_a_log:
                raise NotAttention(BLIND)
        inputs.update(q=q, k=k)
        dtypes = [x.dtype for x, each in zip(given, read, strict=True) if each == weights]

        def expect(name: str, view: View) -> None:
            if not self._is(inputs.setdefault(name, view), view):
                raise NotAttention(_OTHER_GRADIENT if "dout" in inputs else _READ)

        def is_gradient(x: Polynomial, by: Atom) -> bool:
            pulled = [atom for atom in x.atoms if atom.kind == "array" and atom.by_key]
            value, dims = reader.arrays[pulled[0]] if len(pulled) == 1 else (None, ())
            if not (value and value.producer) or x != softmax.gradient(
                Polynomial.of(pulled[0]), by, keys
            ):
                return False
            dout, v = sorted(self._operands(value.producer, dims, "width"), key=_has_keys)
            expect("dout", dout)
            expect("v", v)
            site.nodes.append(graph.made_by[value].node)
            return True

        for end, x in zip(self.ends, read, strict=True):
            op, over_keys = end.node.op, self._summed(end) == {"key"}
            of: str | Atom | None
            if not end.node.traits.contracts:
                dims = views.result_dims(op, end.node.traits, self.matrices[op.operands[0]]) or ()
                result, fitting = (
                    View(op.results[0], dims),
                    (b for b in site.logits.biases if is_gradient(x, b)),
                )
                of = next((b for b in fitting if self._sums_to(result, reader.arrays[b])), None)
            elif x == weights:
                other, result = self._product(end, "width")
                expect("v" if over_keys else "dout", other)
                of, dtypes = "out" if over_keys else "v", [*dtypes, other.value.dtype]
            else:
                other, result = self._product(end, "depth")
                is_own = is_gradient(x, SCORES) and self._is(other, k if over_keys else q)
                of = ("q" if over_keys else "k") if is_own else None
            if of is None:
                raise NotAttention(_OTHER_GRADIENT if op.origin.backward else _READ)
            site.results.append(Result(of, op, result))
        found = {x.of for x in site.results}
        may_tie = found & {"q", "k"} and any(x.may_tie for x in site.logits.penalties)
        if may_tie and any(reader.is_passed_in(x) for x in site.logits.biases if x not in found):
            raise NotAttention(BLIND)
        inputs.update(
            (atom, view) for atom, view in reader.arrays.items() if atom in _needed(site.logits)
        )
        self._settle(site)
        self._check_precision(site, dtypes)
        self._check_blocks(site)

    def _sums_to(self, gradient: View, of: View) -> bool:
        """Whether the program goes on to sum a gradient down to the array that it is for."""
        final = views.final_form(gradient, of.dims, self.graph)
        have, want = (views.refined(a, b) for a, b in itertools.permutations((final.dims, of.dims)))
        return {p for dim in have for p in dim} == {p for dim in want for p in dim}

    def _settle(self, site: Site) -> None:
        """Takes each input at its source, and each result in its final form. K/V heads that were
        repeated are not, if their gradients are only summed again."""
        if "v" not in site.inputs:
            raise NotAttention(_IN_PART)
        for repeats in (True, False):
            own = {
                name: views.source_of(view, self.copies, repeats and name in ("k", "v"))
                for name, view in site.inputs.items()
                if isinstance(name, str)
            }
            heads = [
                {
                    part
                    for dim in views.refined(own[a].dims, own[b].dims)
                    for part in dim
                    if part.name not in ("depth", "width")
                }
                for a, b in ("kv", "vk")
            ]
            inputs = site.inputs | own
            gradients = (x for x in site.results if x.of != "out")
            if heads[0] == heads[1] and all(self._sums_to(x.view, inputs[x.of]) for x in gradients):
                break
        else:
            raise NotAttention(TANGLED)
        site.inputs = inputs
        site.results = [
            x._replace(view=views.final_form(x.view, inputs.get(x.of, x.view).dims, self.graph))
            for x in site.results
        ]

    def _check_precision(self, site: Site, dtypes: list[Any]) -> None:
        """The kernel works in the widest type that the user's matmuls take or give."""
        given = (view.value.dtype for name, view in site.inputs.items() if isinstance(name, str))
        # An output that is narrowed at once needs no more, and one that is widened gains nothing.
        ends = ((x.op.results[0], x.view.value) for x in site.results if x.of == "out")
        outputs = (min(pair, key=lambda value: value.itemsize).dtype for pair in ends)
        site.dtype = functools.reduce(jnp.promote_types, (*dtypes, *given, *outputs))
        if site.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            raise NotAttention(f"no kernel keeps the precision of {site.dtype}")
        asked = jax.tree.leaves([node.op.params.get("precision") for node in site.nodes])
        if site.dtype == jnp.float32 and any(x != lax.Precision.DEFAULT for x in asked):
            raise NotAttention("its matmuls ask for a precision that a kernel does not promise")

    def _check_blocks(self, site: Site) -> None:
        copies = self.copies
        first = copies.block_of[site.results[0].op]
        late = {copies.block_of[x.op] for x in site.results if x.of != "out"}
        routes = [
            (copies.block(x.value), first) for name, x in site.inputs.items() if name != "dout"
        ]
        routes += [(first, copies.block_of[x.op]) for x in site.results]
        routes += [(copies.block(site.inputs["dout"].value), block) for block in late]
        if len(late) > 1 or not all(copies.can_bring(*route) for route in routes):
            raise NotAttention("its parts lie in different loops")


def _has_keys(view: View) -> bool:
    return "key" in views.names(view.dims)


def _needed(logits: Logits) -> set[Atom | None]:
    cases = (*logits.seen, *(x.case for x in logits.penalties), dict(logits.rows))
    return {*logits.biases, logits.segments, *(flag for case in cases for flag in case)}
