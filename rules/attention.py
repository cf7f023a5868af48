"""Flash attention, forward and backward.

Besides batch and K/V heads, three factors split it:

- `group`: only the query heads, for a mesh axis larger than the number of K/V heads.
- `query`: only the queries' tokens, against whole K and V.
- `ring`: all tokens. K and V travel round the devices, so none ever holds a whole sequence.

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
from autopar.layouts.devices import compiles_only
from autopar.layouts.mesh import AnyMesh
from autopar.ops.attention import primitives
from autopar.ops.attention.call import Call, call_of
from autopar.ops.attention.choice import (
    MOST_ROUNDS,
    choose,
    is_old_gpu,
    scratch_bytes,
    suits_cudnn,
    target_of,
)
from autopar.ops.attention.mask import NO_KEY, mask_of
from autopar.ops.primitive import bind, widened
from autopar.program.ir import Op
from autopar.spmd.examples import example
from autopar.spmd.rule import Padding, Rule, builtin
from autopar.spmd.signature import EXCHANGE, SUM, Label, Signature, signature
from autopar.spmd.site import Site

OnChunk = Callable[[Any, Array, Array], Any]  # (hops so far, k, v) -> the op's results
_SAVED = 3  # the backward op also takes out, lse and dout


def _is_backward(op: Op) -> bool:
    return op.name.endswith("_grad")


def _group_size(op: Op) -> int:
    """How many query heads share a K/V head."""
    return op.operands[0].shape[-2] // op.operands[1].shape[-2]


def _derive(op: Op) -> Signature:
    q, k, _ = op.operands[:3]
    *sizes, tokens, heads, width = q.shape
    batch: list[Label] = [f"b{dim}" for dim in range(len(sizes))]
    queries = [*batch, ["ring", "query"], ["kv", "group"], None]
    keys = [*batch, "ring", "kv", None]
    backward = _is_backward(op)
    masks = [[*batch, None]] * (len(op.operands) - 3 - _SAVED * backward)
    limits: dict[Hashable, int] = {"query": tokens, "group": heads if heads > k.shape[-2] else 1}
    pairs = math.prod(sizes) * heads * tokens * k.shape[-3] / (2 if op.params["causal"] else 1)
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
    elif backward:
        results = _ring_backward(
            site, _on_chunks(site, rest[:-_SAVED], q, *rest[-_SAVED:]), q, k, v
        )
    else:
        results = _ring_forward(site, _on_chunks(site, rest, q), q, k, v)
    if own is None or not backward:
        return results
    dq, *rows = results
    return [dq, *(jnp.zeros(shape, d.dtype).at[..., own, :].add(d) for d in rows)]


def _has_diagonal(site: Site) -> bool:
    """Whether causality matters only in a device's own chunk: any other is all past or future."""
    q, k = (value.shape[-3] for value in site.op.operands[:2])
    dense = site.op.name.removesuffix("_grad") == "flash_attention"
    return dense and site.op.params["causal"] and q == k and not site.axes("query")


def _on_chunks(site: Site, masks: Sequence[Array], q: Array, *saved: Array) -> OnChunk:
    """The op, or its gradient, on this device's queries and the keys it holds after some hops."""
    *batch, q_tokens, _, _ = site.operand_shape(0)
    k_tokens, dim = site.operand_shape(1)[-3], len(batch)
    lengths = (value.shape[-3] for value in site.op.operands[:2])
    whole, own = mask_of(site.op.name, masks, batch, *lengths), site.operand_offset(dim)
    segment, position = (lax.dynamic_slice_in_dim(x, own, q_tokens, dim) for x in whole[:2])
    primitive = primitives.chunk_attention_grad_p if saved else primitives.chunk_attention_p
    diagonal = _has_diagonal(site)
    params = {"scale": site.op.params["scale"], "causal": site.op.params["causal"] and not diagonal}

    def after(hops: Array | int, k: Array, v: Array) -> Any:
        if diagonal and isinstance(hops, int):  # the first chunk, which is the device's own
            return site.bind(q, k, v, *[segment] * len(masks), *saved)
        start = (site.operand_offset(dim, 1) - hops * k_tokens) % site.op.operands[1].shape[-3]
        keys = lax.dynamic_slice_in_dim(whole.k_segment, start, k_tokens, dim)
        if diagonal:
            keys = jnp.where(start < own, keys, NO_KEY)
        return bind(primitive, q, k, v, segment, position - start, keys, *saved, **params)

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
        (out, lse), chunk = state[0], _pass_on(site, state[1])
        more, more_lse = attend(hops, *chunk)
        total = jnp.logaddexp(lse, more_lse)
        base = jnp.where(jnp.isneginf(total), 0, total)  # no key seen yet: both weights are 0
        merged = out * jnp.exp(lse - base)[..., None] + more * jnp.exp(more_lse - base)[..., None]
        return (merged, total), chunk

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
    call = call_of(site.op.name, types, site.op.params["causal"])
    if not site.axes("ring") + site.axes("query"):
        return [call]
    chunk = call._replace(op="chunk_attention", plain=False, bounds=0)
    return [call, chunk._replace(causal=False)] if _has_diagonal(site) else [chunk]


def _kernel(site: Site, platform: str, mesh: AnyMesh) -> str:
    offline = isinstance(mesh, Mesh) and compiles_only(mesh.devices.flat[0])
    target = target_of(platform, mesh.abstract_mesh.abstract_device, offline)
    call = _calls(site)[-1]
    choice = choose(call, target)
    notes = [choice.reason] if choice.reason else []
    if choice.second == "pallas":
        notes.append(f"pallas for rows of over {MOST_ROUNDS * choice.packed} segments")
    if platform == "cuda" and not (target.capability or is_old_gpu(target)) and suits_cudnn(call):
        notes.append(
            "cudnn on a live GPU" if suits_cudnn(call, False) else "cudnn on a live Hopper"
        )
    where = " in a ring" * bool(site.axes("ring"))
    return choice.kernel + where + (f" ({'; '.join(notes)})" if notes else "")


def _scratch(site: Site, platform: str) -> int:
    calls, q = _calls(site), math.prod(site.operand_shape())
    narrow, kv = site.op.operands[0].itemsize, 2 * math.prod(_local_key_shape(site))
    held = max(scratch_bytes(call, platform) for call in calls)
    if site.axes("group"):  # this device's own K/V heads, and their gradients
        held += kv * narrow * (1 + _is_backward(site.op))
    if site.axes("ring"):  # the chunk that arrives, a hop's results, and sums wider than results
        results, arriving = (q + kv, kv) if _is_backward(site.op) else (q, 0)
        held += (kv + results) * narrow + (results * (narrow < 4) + arriving) * max(narrow, 4)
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
