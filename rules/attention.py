"""Flash attention, forward and backward.

Besides batch and K/V heads, three factors split it:

- `group`: only the query heads, for a mesh axis larger than the number of K/V heads.
- `query`: only the queries' tokens, against whole K and V.
- `ring`: all tokens. K and V travel round the devices, so none ever holds a whole sequence.

Under a causal mask late queries have the most work. So for those two the tokens are dealt out in a
zigzag while the op runs, which gives every device the same work at every hop.

The all-to-all exchange of tokens for heads needs no factor: it is a reshard to split heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from autopar import ops
from autopar.exchange import device
from autopar.exchange.transfer import Transfer
from autopar.exchange.zigzag import Zigzag
from autopar.ir.program import Op
from autopar.layouts.mesh import AnyMesh
from autopar.ops.attention import costs, primitives
from autopar.ops.attention.call import Call, call_of
from autopar.ops.attention.choice import choose
from autopar.ops.attention.mask import NO_KEY, NO_QUERY, mask_of, merged
from autopar.ops.attention.target import Target, generation_of, target_of
from autopar.ops.primitive import bind, widened
from autopar.spmd.examples import example
from autopar.spmd.rule import KernelUse, Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, SUM, Label, Signature, signature
from autopar.spmd.site import Site

OnChunk = Callable[[Any, Array, Array], Any]  # (hops so far, k, v) -> the op's results
_SAVED = 3  # the backward op also takes out, lse and dout


def _is_backward(op: Op) -> bool:
    return op.name.endswith("_grad")


def _group_size(op: Op) -> int:
    """How many query heads share a K/V head."""
    return op.operands[0].shape[-2] // op.operands[1].shape[-2]


def _seen(op: Op) -> float:
    """How many pairs of a query and a key the mask leaves, for one head of one row."""
    tq, tk = (value.shape[-3] for value in op.operands[:2])
    seeing = min(tq, tk)  # a causal mask is aligned at the end
    seen = seeing * (tk - seeing / 2) if op.params["causal"] else tq * tk
    own_segment: float = min(op.params.get("segment_length", math.inf) / max(tk, 1), 1)
    return seen * own_segment


def _derive(op: Op) -> Signature:
    q, k, _ = op.operands[:3]
    *sizes, tokens, heads, width = q.shape
    batch: list[Label] = [f"b{dim}" for dim in range(len(sizes))]
    queries = [*batch, ["ring", "query"], ["kv", "group"], None]
    keys = [*batch, "ring", "kv", None]
    backward = _is_backward(op)
    masks = [[*batch, None]] * (len(op.operands) - 3 - _SAVED * backward)
    limits: dict[Hashable, int] = {"query": tokens, "group": heads if heads > k.shape[-2] else 1}
    pairs = math.prod(sizes) * heads * _seen(op)
    return signature(
        op,
        [queries, keys, keys, *masks, *([queries, queries[:-1], queries] if backward else [])],
        [queries, keys, keys] if backward else [queries, queries[:-1]],
        {"ring": EXCHANGE} | ({"group": SUM, "query": SUM} if backward else {}),
        sizes=limits | {"ring": math.gcd(tokens, k.shape[-3])},
        flops=(10 if backward else 4) * pairs * width,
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
    own, shape, backward = _own_kv_heads(site), k.shape, _is_backward(site.op)
    if own is not None:
        k, v = (jnp.take(x, own, -2, mode="clip") for x in (k, v))
    if not site.axes("ring") + site.axes("query"):
        results: Sequence[Array] = site.bind(q, k, v, *rest)
    else:
        results = _over_split_tokens(site, q, k, v, *rest)
    if own is None or not backward:
        return results
    dq, *rows = results
    return [dq, *(jnp.zeros(shape, d.dtype).at[..., own, :].add(d) for d in rows)]


def _zigzag(site: Site, operand: int) -> Zigzag:
    """Of the queries (0) or the keys (1)."""
    axes, block = site.placement.operands[operand].dims[-3], site.operand_shape(operand)[-3]
    swapped = block // 2 if axes and site.op.params["causal"] else 0
    return Zigzag(axes, site.mesh.ways(axes), block - swapped, swapped)


def _over_split_tokens(site: Site, q: Array, k: Array, v: Array, *rest: Array) -> list[Array]:
    queries, keys, dim = _zigzag(site, 0), _zigzag(site, 1), q.ndim - 3
    q, k, v = queries.dealt(q, dim), keys.dealt(k, dim), keys.dealt(v, dim)
    if not _is_backward(site.op):
        results = _ring_forward(site, _on_chunks(site, rest, q), q, k, v)
        return [queries.returned(x, dim) for x in results]
    saved = (queries.dealt(x, dim) for x in rest[-_SAVED:])
    dq, dk, dv = _ring_backward(site, _on_chunks(site, rest[:-_SAVED], q, *saved), q, k, v)
    return [queries.returned(dq, dim), keys.returned(dk, dim), keys.returned(dv, dim)]


def _has_diagonal(site: Site) -> bool:
    """Whether causality matters only in a device's own chunk. Of any other, the queries that see
    some keys all see the same ones."""
    q, k = (value.shape[-3] for value in site.op.operands[:2])
    dense = site.op.name.removesuffix("_grad") == "flash_attention"
    return dense and site.op.params["causal"] and q == k and not site.axes("query")


def _on_chunks(site: Site, masks: Sequence[Array], q: Array, *saved: Array) -> OnChunk:
    """The op, or its gradient, on this device's queries and the keys it holds after some hops."""
    lengths = (value.shape[-3] for value in site.op.operands[:2])
    whole = mask_of(site.op.name, masks, q.shape[:-3], *lengths)
    own, keys = _zigzag(site, 0).tokens(), _zigzag(site, 1)
    segment, position = (jnp.take(x, own, -1, mode="clip") for x in whole[:2])
    primitive = primitives.chunk_attention_grad_p if saved else primitives.chunk_attention_p
    diagonal = _has_diagonal(site)
    call = _calls(site)[-1]
    params = {"scale": site.op.params["scale"], "causal": call.causal}
    params |= {"max_segments": call.segments, "kernel": call.kernel}

    def after(hops: Array | int, k: Array, v: Array) -> Any:
        if diagonal and isinstance(hops, int):  # the first chunk, which is the device's own
            return site.bind(q, k, v, *[segment] * len(masks), *saved)
        held = keys.tokens(hops)
        q_segment, k_segment = segment, jnp.take(whole.k_segment, held, -1, mode="clip")
        if diagonal:  # half of the queries or half of the keys are idle, and the kernel skips them
            q_segment = jnp.where(own > held[0], q_segment, NO_QUERY)
            k_segment = jnp.where(held < own[-1], k_segment, NO_KEY)
        last = keys.count_up_to(position, hops) - 1
        return bind(primitive, q, k, v, q_segment, last, k_segment, *saved, **params)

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
    if site.axes("ring"):
        state = lax.fori_loop(1, site.ways("ring"), hop, state)
    return [state[0][0].astype(q.dtype), state[0][1]]


def _ring_backward(site: Site, on_chunk: OnChunk, q: Array, k: Array, v: Array) -> list[Array]:
    """The gradients of K and V travel with their chunk, and one last hop brings them home."""

    def shares(hops: Any, k: Array, v: Array) -> list[Array]:
        return [grad.astype(widened(q.dtype)) for grad in on_chunk(hops, k, v)]

    def hop(hops: Array, state: list[Array]) -> list[Array]:
        dq, (dk, dv, k, v) = state[0], _pass_on(site, state[1:])
        return [*map(jnp.add, (dq, dk, dv), shares(hops, k, v)), k, v]

    grads = shares(0, k, v)
    if site.axes("ring"):
        dq, dk, dv, _, _ = lax.fori_loop(1, site.ways("ring"), hop, [*grads, k, v])
        grads = [dq, *_pass_on(site, (dk, dv))]
    return [grad.astype(q.dtype) for grad in grads]


def _local_key_shape(site: Site) -> tuple[int, ...]:
    *leading, kv_heads, width = site.operand_shape(1)
    if site.axes("group"):
        heads = site.operand_shape()[-2]
        kv_heads = heads // math.gcd(heads, _group_size(site.op))
    return (*leading, kv_heads, width)


def _exchange(site: Site) -> list[Transfer]:
    return [*_swaps(site), *_hops(site)]


def _swaps(site: Site) -> list[Transfer]:
    """Forward q, out and lse are swapped, and K and V. Backward, so are the four gradients."""
    itemsize, shape = site.op.operands[0].itemsize, site.operand_shape()
    q, k = (math.prod(each) * itemsize for each in (shape, _local_key_shape(site)))
    lse, count = 4 * math.prod(shape[:-1]), 4 if _is_backward(site.op) else 2
    sides = (_zigzag(site, 0), [q] * count + [lse]), (_zigzag(site, 1), [k] * count)
    return [
        Transfer("collective-permute", axes, size * swapped / (kept + swapped), mirrored=True)
        for (axes, _, kept, swapped), sizes in sides
        for size in sizes
        if swapped
    ]


def _hops(site: Site) -> list[Transfer]:
    if not site.axes("ring"):
        return []
    chunk, n = math.prod(_local_key_shape(site)), site.ways("ring")
    itemsize = site.op.operands[1].itemsize
    sizes = [chunk * itemsize] * 2 * (n - 1)  # K and V
    if _is_backward(site.op):
        sizes += [chunk * max(itemsize, 4)] * 2 * n  # their gradients, in float32 or wider
    return [site.sends("collective-permute", "ring", size) for size in sizes]


def _calls(site: Site) -> list[Call]:
    """What one device gives its kernels: in a ring, maybe one thing at first and then another."""
    shapes = [site.operand_shape(i) for i in range(len(site.op.operands))]
    shapes[1] = shapes[2] = _local_key_shape(site)
    types = [
        jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, site.op.operands, strict=True)
    ]
    call = call_of(site.op.name, types, site.op.params)
    if not site.axes("ring") + site.axes("query"):
        return [call]
    chunk = call._replace(op="chunk_attention", plain=False)
    return [call, chunk._replace(causal=False)] if _has_diagonal(site) else [chunk]


def _kernel(site: Site, platform: str, name: str, mesh: AnyMesh | None) -> KernelUse:
    """Without a mesh, the kernel is judged by shapes and the hardware's name, and not tried."""
    target, call = Target(platform, generation_of(name)), _calls(site)[-1]
    if mesh is not None and (described := mesh.abstract_mesh.abstract_device):
        client = mesh.devices.flat[0].client if isinstance(mesh, Mesh) else None
        own = target_of(platform, described, client)
        target = own if own.described else target
    kernel, reason = choose(call, target, tried=mesh is not None)
    if not (pairs := math.prod(value.shape[-3] for value in site.op.operands[:2])):
        return KernelUse(kernel, reason)
    slowdown, moved, launches = costs.work(kernel, call, target, _seen(site.op) / pairs)
    hops, where = site.ways("ring"), " in a ring" * bool(site.axes("ring"))
    return KernelUse(kernel + where, reason, slowdown, hops * moved, hops * launches)


def _scratch(site: Site, platform: str) -> int:
    calls, q = _calls(site), math.prod(site.operand_shape())
    narrow, kv = site.op.operands[0].itemsize, 2 * math.prod(_local_key_shape(site))
    held = max(costs.scratch_bytes(call, platform) for call in calls)
    if site.axes("group"):  # this device's own K/V heads, and their gradients
        held += kv * narrow * (1 + _is_backward(site.op))
    if site.axes("ring"):  # the chunk that arrives, a hop's results, and sums wider than results
        results, arriving = (q + kv, kv) if _is_backward(site.op) else (q, 0)
        held += (kv + results) * narrow + (results * (narrow < 4) + arriving) * max(narrow, 4)
    if _zigzag(site, 0).swapped:  # q, and for the gradient out and dout, in their new order
        held += q * narrow * (3 if _is_backward(site.op) else 1)
    return held


def _rule(shapes: str, call: Callable[..., Any]) -> Rule:
    return builtin(
        example(shapes, causal=False),
        _derive,
        local=_local,
        exchange=_exchange,
        kernel=_kernel,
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
