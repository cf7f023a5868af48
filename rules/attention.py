"""Flash attention, forward and backward.

Besides batch and K/V heads, three factors split it:

- `group`: only the query heads, for a mesh axis larger than the number of K/V heads.
- `query`: only the queries' tokens, against whole K and V.
- `ring`: all tokens. K and V travel round the devices, so none ever holds a whole sequence.

Under a causal mask late queries have the most work. So for those two the tokens are dealt out in a
zigzag while the op runs, which gives every device the same work at every hop. Under a
window, `ring` fetches only the keys that the window reaches, and nothing goes round.

The all-to-all exchange of tokens for heads needs no factor: it is a reshard to split heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar import ops
from autopar.exchange import device
from autopar.exchange.routing import Span
from autopar.exchange.transfer import Transfer
from autopar.exchange.zigzag import Zigzag
from autopar.ir.program import Op
from autopar.layouts.mesh import AnyMesh
from autopar.ops.attention import costs, primitives
from autopar.ops.attention.call import OPEN, Call, call_of, parts
from autopar.ops.attention.choice import choose
from autopar.ops.attention.mask import NO_KEY, NO_QUERY, mask_of, merged, reach
from autopar.ops.primitive import bind, widened
from autopar.ops.target import planned_for
from autopar.rules.halos import Halos
from autopar.spmd.examples import example
from autopar.spmd.rule import KernelUse, Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, SUM, Label, Signature, Split, signature
from autopar.spmd.site import Site

OnChunk = Callable[[Any, Array, Array], Any]  # (hops so far, k, v) -> the op's results
_BLOCK = 128  # a kernel works on whole blocks, so it visits about this many keys beside a window


def _is_backward(op: Op) -> bool:
    return op.name.endswith("_grad")


def _group_size(op: Op) -> int:
    """How many query heads share a K/V head."""
    return op.operands[0].shape[-2] // op.operands[1].shape[-2]


def _window(op: Op) -> tuple[int | None, int | None]:
    return reach(op.params["causal"], op.params.get("window", OPEN))


def _seen(op: Op) -> float:
    """How many pairs of a query and a key the mask leaves, for one head of one row."""
    (tq, tk), (left, right) = (value.shape[-3] for value in op.operands[:2]), _window(op)

    def up_to(offset: int) -> float:
        """The area in which a key is at most so far after its query."""
        corners = (tk + offset, 1), (tk - tq + offset, -1), (offset, -1), (offset - tq, 1)
        return sum(sign * max(side, 0) ** 2 / 2 for side, sign in corners)

    seen = tq * tk if right is None else up_to(right)
    own_segment: float = min(op.params.get("segment_length", math.inf) / max(tk, 1), 1)
    return min(seen * own_segment, seen - (0 if left is None else up_to(-left - _BLOCK)))


def _derive(op: Op) -> Signature:
    q, k, v = op.operands[:3]
    *sizes, tokens, heads, width = q.shape
    batch: list[Label] = [f"b{dim}" for dim in range(len(sizes))]
    queries = [*batch, ["ring", "query"], ["kv", "group"], None]
    keys, scores = [*batch, "ring", "kv", None], [*batch, queries[-2], queries[-3], None]
    backward, dbias = _is_backward(op), op.params.get("dbias", False)
    segments, arrays, saved = parts(op.name, op.operands, op.params)
    masks: list[list[Label]] = [[*batch, None]] * len(segments)
    masks += [
        [name if size > 1 else None for name, size in zip(scores, x.shape, strict=True)]
        for x in arrays.values()
    ]
    lse = queries if "bias" in arrays else queries[:-1]
    splits: dict[Any, Split] = {"ring": EXCHANGE}
    splits |= {"group": SUM, "query": SUM} if backward else {}
    if dbias:  # It is a sum over whatever the bias is shared by.
        splits |= dict.fromkeys([*batch, "kv"], SUM) | {"ring": SUM._replace(exchange=True)}
    limits: dict[Hashable, int] = {"query": tokens, "group": heads if heads > k.shape[-2] else 1}
    widths = 3 * width + 2 * v.shape[-1] if backward else width + v.shape[-1]
    return signature(
        op,
        [queries, keys, keys, *masks, *([queries, lse, queries] if saved else [])],
        [queries, keys, keys, *masks[-1:] * dbias] if backward else [queries, lse],
        splits,
        sizes=limits | {"ring": math.gcd(tokens, k.shape[-3])},
        flops=2 * math.prod(sizes) * heads * _seen(op) * widths,
        row_major=False,
    )


def _own_kv_heads(site: Site) -> Array | None:
    """Which of the local K/V heads serve this device's query heads, if not simply all."""
    if not site.axes("group"):
        return None
    group, heads = _group_size(site.op), site.operand_shape()[-2]
    first = lax.axis_index(site.axes("group")) * heads
    return (first + jnp.arange(0, heads, math.gcd(heads, group))) // group


def _local(site: Site, q: Array, k: Array, v: Array, *rest: Array) -> Sequence[Array]:
    own, halos = _own_kv_heads(site), _halos(site)
    kv = [halo.fetch(x) for halo, x in zip(halos, (k, v), strict=False)] or [k, v]
    k, v = kv if own is None else (jnp.take(x, own, -2, mode="clip") for x in kv)
    if not site.axes("ring") + site.axes("query"):
        results = site.bind(q, k, v, *rest)
    else:
        results = _over_split_tokens(site, q, k, v, *rest)
    if _is_backward(site.op):
        for i, x in enumerate(kv, 1):
            if own is not None:
                results[i] = jnp.zeros_like(x).at[..., own, :].add(results[i])
            if halos:
                results[i] = halos[i - 1].send_back(results[i])
    return results


def _reached(site: Site) -> Span | None:
    """The keys that a ring's blocks of queries see, if a window makes them far fewer than all."""
    (left, right), ways = _window(site.op), site.ways("ring")
    if left is None or right is None or ways == 1:
        return None
    tq, tk = (value.shape[-3] for value in site.op.operands[:2])
    size = tq // ways + left + right
    return Span((), size, tq // ways, tk - tq - left) if 2 * (left + right) <= tk else None


def _halos(site: Site) -> list[Halos]:
    """Of K and V."""
    span, dim = _reached(site), site.op.operands[0].ndim - 3
    return [Halos(site, i, {dim: span}) for i in (1, 2)] if span else []


def _stops(site: Site) -> int:
    """How many chunks of keys a device attends to."""
    return 1 if _reached(site) else site.ways("ring")


def _zigzag(site: Site, operand: int) -> Zigzag:
    """Of the queries (0) or the keys (1). A window needs its keys in one run, and a mask or bias
    with a row for each query is too large to deal out."""
    op = site.op
    axes, block = site.placement.operands[operand].dims[-3], site.operand_shape(operand)[-3]
    has_rows = any(x.shape[-2] > 1 for x in parts(op.name, op.operands, op.params)[1].values())
    deals = axes and op.params["causal"] and "window" not in op.params and not has_rows
    swapped = block // 2 if deals else 0
    return Zigzag(axes, site.mesh.ways(axes), block - swapped, swapped)


def _over_split_tokens(site: Site, *operands: Array) -> list[Array]:
    queries, keys, dim = _zigzag(site, 0), _zigzag(site, 1), operands[0].ndim - 3
    q, k, v = queries.dealt(operands[0], dim), *(keys.dealt(x, dim) for x in operands[1:3])
    segments, arrays, saved = parts(site.op.name, operands, site.op.params)
    on_chunk = _on_chunks(site, segments, arrays, q, *(queries.dealt(x, dim) for x in saved))
    if not saved:
        return [queries.returned(x, dim) for x in _ring_forward(site, on_chunk, q, k, v)]
    dq, dk, dv, *dbias = _ring_backward(site, on_chunk, k, v)
    return [queries.returned(dq, dim), keys.returned(dk, dim), keys.returned(dv, dim), *dbias]


def _has_diagonal(site: Site) -> bool:
    """Whether causality matters only in a device's own chunk. Of any other, the queries that see
    some keys all see the same ones."""
    q, k = (value.shape[-3] for value in site.op.operands[:2])
    dense = site.op.name.removesuffix("_grad") == "flash_attention"
    return dense and _window(site.op) == (None, 0) and q == k and not site.axes("query")


def _on_chunks(
    site: Site, masks: Sequence[Array], arrays: dict[str, Array], q: Array, *saved: Array
) -> OnChunk:
    """The op, or its gradient, on this device's queries and the keys it holds after some hops."""
    tq, tk = (value.shape[-3] for value in site.op.operands[:2])
    whole = mask_of(site.op.name, masks, q.shape[:-3], tq, tk)
    own, keys, span = _zigzag(site, 0).tokens(), _zigzag(site, 1), _reached(site)
    segment, position = (jnp.take(x, own, -1, mode="clip") for x in whole[:2])
    primitive = primitives.chunk_attention_grad_p if saved else primitives.chunk_attention_p
    diagonal = _has_diagonal(site)
    call = _calls(site)[-1]
    params = {key: x for key, x in site.op.params.items() if key[0] != "_"}
    params |= {"causal": call.causal, "max_segments": call.segments}

    def on_keys(hops: Array | int, held: Array, k: Array, v: Array) -> Any:
        cut = [
            x if x.shape[-1] == 1 else jnp.take(x, held, -1, mode="clip") for x in arrays.values()
        ]
        if diagonal and isinstance(hops, int):  # the first chunk, which is the device's own
            return site.bind(q, k, v, *[segment] * len(masks), *cut, *saved)
        q_segment, k_segment = segment, jnp.take(whole.k_segment, held, -1, mode="clip")
        if diagonal:  # half of the queries or half of the keys are idle, and the kernel skips them
            q_segment = jnp.where(own > held[0], q_segment, NO_QUERY)
            k_segment = jnp.where(held < own[-1], k_segment, NO_KEY)
        if span:
            k_segment = jnp.where((held >= 0) & (held < tk), k_segment, NO_KEY)
        last = keys.count_up_to(position, hops) - 1 if call.window == OPEN else position - held[0]
        return bind(primitive, q, k, v, q_segment, last, k_segment, *cut, *saved, **params)

    def after(hops: Array | int, k: Array, v: Array) -> Any:
        held = keys.tokens(hops)
        if span:
            first = span.origin + span.stride * lax.axis_index(site.axes("ring"))
            held = first + jnp.arange(span.size, dtype=jnp.int32)
        results = list(on_keys(hops, held, k, v))
        if call.dbias and arrays["bias"].shape[-1] > 1:
            at = jnp.zeros_like(arrays["bias"]).at[..., jnp.clip(held, 0, tk - 1)]
            results[3] = at.add(results[3])
        return results

    return after


def _pass_on(site: Site, arrays: Sequence[Array]) -> list[Array]:
    n = site.ways("ring")
    return [
        device.permute(x, site.axes("ring"), [(i, (i + 1) % n) for i in range(n)]) for x in arrays
    ]


def _ring_forward(site: Site, on_chunk: OnChunk, q: Array, *kv: Array) -> list[Array]:
    def attend(hops: Any, k: Array, v: Array) -> tuple[Array, Array]:
        out, lse = on_chunk(hops, k, v)
        return out.astype(widened(q.dtype)), lse

    def hop(hops: Array, state: Any) -> Any:
        chunk = _pass_on(site, state[1])
        return merged(state[0], attend(hops, *chunk)), chunk

    state = (attend(0, *kv), list(kv))
    if _stops(site) > 1:
        state = lax.fori_loop(1, _stops(site), hop, state)
    return [state[0][0].astype(q.dtype), state[0][1]]


def _ring_backward(site: Site, on_chunk: OnChunk, k: Array, v: Array) -> list[Array]:
    """The gradients of K and V travel with their chunk, and one last hop brings them home."""

    def shares(hops: Any, k: Array, v: Array) -> list[Array]:
        return [grad.astype(widened(grad.dtype)) for grad in on_chunk(hops, k, v)]

    def hop(hops: Array, state: list[Array]) -> list[Array]:
        dk, dv, k, v = _pass_on(site, state[1:3] + state[-2:])
        return [*map(jnp.add, (state[0], dk, dv, *state[3:-2]), shares(hops, k, v)), k, v]

    grads = shares(0, k, v)
    if _stops(site) > 1:
        grads = lax.fori_loop(1, _stops(site), hop, [*grads, k, v])[:-2]
        grads[1:3] = _pass_on(site, grads[1:3])
    return [x.astype(y.dtype) for x, y in zip(grads, site.op.results, strict=True)]


def _local_shape(site: Site, operand: int) -> tuple[int, ...]:
    """Of K (1) or V (2), as a kernel gets it."""
    *batch, tokens, kv_heads, width = site.operand_shape(operand)
    if site.axes("group"):
        heads = site.operand_shape()[-2]
        kv_heads = heads // math.gcd(heads, _group_size(site.op))
    return (*batch, span.size if (span := _reached(site)) else tokens, kv_heads, width)


def _sizes(site: Site) -> tuple[int, ...]:
    """The elements of one device's q, out, K and V."""
    q, k, v = site.operand_shape(), _local_shape(site, 1), _local_shape(site, 2)
    return tuple(map(math.prod, (q, (*q[:-1], v[-1]), k, v)))


def _exchange(site: Site) -> list[Transfer]:
    fetched = [sent for halo in _halos(site) for sent in halo.transfers()]
    return [*_swaps(site), *_hops(site), *fetched * (1 + _is_backward(site.op))]


def _swaps(site: Site) -> list[Transfer]:
    """Forward q, out and lse are swapped, and K and V. Backward, so are the four gradients."""
    op, count = site.op, 1 + _is_backward(site.op)
    q, out, k, v = (size * op.operands[0].itemsize for size in _sizes(site))
    value, shape = (
        (op.operands[-2], site.operand_shape(-2))
        if count > 1
        else (op.results[1], site.result_shape(1))
    )
    lse = math.prod(shape) * value.itemsize
    sides = (_zigzag(site, 0), [q, out] * count + [lse]), (_zigzag(site, 1), [k, v] * count)
    return [
        Transfer("collective-permute", axes, size * swapped / (kept + swapped), mirrored=True)
        for (axes, _, kept, swapped), sizes in sides
        for size in sizes
        if swapped
    ]


def _hops(site: Site) -> list[Transfer]:
    if (n := _stops(site)) == 1:
        return []
    chunks, itemsize = _sizes(site)[2:], site.op.operands[1].itemsize
    sizes = [chunk * itemsize for chunk in chunks] * (n - 1)
    if _is_backward(site.op):  # The gradients are float32 or wider.
        sizes += [chunk * max(itemsize, 4) for chunk in chunks] * n
    return [site.sends("collective-permute", "ring", size) for size in sizes]


def _calls(site: Site) -> list[Call]:
    """What one device gives its kernels: in a ring, maybe one thing at first and then another."""
    op = site.op
    shapes = [site.operand_shape(i) for i in range(len(op.operands))]
    shapes[1:3] = _local_shape(site, 1), _local_shape(site, 2)
    for i in parts(op.name, range(len(shapes)), op.params)[1].values():
        shapes[i] = (*shapes[i][:-1], shapes[1][-3] if shapes[i][-1] > 1 else 1)
    types = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, op.operands, strict=True)]
    call = call_of(op.name, types, op.params)
    if not site.axes("ring") + site.axes("query"):
        return [call]
    chunk = call._replace(op="chunk_attention", plain=False)
    return [call, chunk._replace(causal=False)] if _has_diagonal(site) else [chunk]


def _kernel(site: Site, platform: str, name: str, mesh: AnyMesh | None) -> KernelUse:
    """Without a mesh, the kernel is judged by shapes and the hardware's name, and not tried."""
    target = planned_for(platform, name, mesh)
    choices = [(call, choose(call, target, tried=mesh is not None)) for call in _calls(site)]
    call, (kernel, reason) = choices[0 if choices[0][1].reason else -1]
    if not (pairs := math.prod(value.shape[-3] for value in site.op.operands[:2])):
        return KernelUse(kernel, reason)
    hops, share = _stops(site), _seen(site.op) / pairs
    where = " with halos" if _reached(site) else " in a ring" * bool(site.axes("ring"))
    busiest = _busiest_share(site) or share
    held = hops * call.tk / site.op.operands[1].shape[-3]  # of all keys
    slowdown, moved, launches = costs.work(kernel, call, target, min(busiest / held, 1))
    slowdown *= busiest / share if share else 1
    return KernelUse(kernel + where, reason, slowdown, hops * moved, hops * launches)


def _busiest_share(site: Site) -> float | None:
    """Where split tokens are not dealt out, the share of the last device's pairs that it visits."""
    queries, (left, right) = _zigzag(site, 0), _window(site.op)
    if (
        not queries.axes
        or queries.swapped
        or queries.kept == 1
        or "segment_length" in site.op.params
    ):
        return None
    if left is None or right is None:
        return 1.0
    return min((left + right + _BLOCK) / site.op.operands[1].shape[-3], 1)


def _scratch(site: Site, platform: str) -> int:
    calls, (q, out, k, v), backward = _calls(site), _sizes(site), _is_backward(site.op)
    narrow, kv = site.op.operands[0].itemsize, k + v
    held = max(costs.scratch_bytes(call, platform) for call in calls)
    if site.axes("group") or _reached(site):  # this device's own K and V, and their gradients
        held += kv * narrow * (1 + backward)
    if _stops(site) > 1:  # the chunk that arrives, a hop's results, and sums wider than results
        results, arriving = (q + kv, kv) if backward else (out, 0)
        held += (kv + results) * narrow + (results * (narrow < 4) + arriving) * max(narrow, 4)
    if site.axes("ring"):  # a chunk's columns of the mask and the bias, and of the gradient
        held += math.prod(calls[0].mask or [0])
        held += math.prod(calls[0].bias or [0]) * 4 * (1 + calls[0].dbias)
    if _zigzag(site, 0).swapped:  # q, and for the gradient out and dout, in their new order
        held += (q + 2 * out * backward) * narrow
    return held


def _rule(shapes: str, call: Callable[..., Any]) -> Rule:
    return builtin(
        example(shapes, causal=False),
        _derive,
        local=_local,
        exchange=_exchange,
        kernel=_kernel,
        attends=True,
        scratch=_scratch,
        pieces=Padding(allows=lambda op, factor: factor not in ("query", "group")),
        call=call,
    )


def _gradient_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For `infer`, on the backward op's own operands."""

    def call(q: Array, k: Array, v: Array, *rest: Array, **attributes: Any) -> Any:
        primitive = getattr(primitives, f"{forward.__name__}_grad_p")
        return primitive.bind(q, k, v, *rest, **({"scale": 1.0, "causal": False} | attributes))

    return call


def _dense(q: Array, k: Array, v: Array, segment_ids: Array | None = None, **options: Any) -> Array:
    return ops.flash_attention(q, k, v, segment_ids=segment_ids, **options)


_QKV = "2 8 4 16, 2 8 2 16, 2 8 2 16"
_OUT_AND_LSE = "2 8 4 16, 2 8 4"
_SEGMENTS, _BOUNDS = f"{_QKV}, 2 8", f"{_QKV}, 2 3, 2 3"
_FORWARD, _BACKWARD = f" -> {_OUT_AND_LSE}", f", {_OUT_AND_LSE}, 2 8 4 16 -> {_QKV}"

RULES = {
    "flash_attention": _rule(_SEGMENTS + _FORWARD, _dense),
    "flash_attn_unpadded": _rule(_BOUNDS + _FORWARD, ops.flash_attn_unpadded),
    "flash_attention_grad": _rule(_SEGMENTS + _BACKWARD, _gradient_of(ops.flash_attention)),
    "flash_attn_unpadded_grad": _rule(_BOUNDS + _BACKWARD, _gradient_of(ops.flash_attn_unpadded)),
}
