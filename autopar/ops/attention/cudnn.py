"""cuDNN's attention, for NVIDIA GPUs.

Its packed form takes a fixed number of runs of tokens in each row, and writes nothing defined
outside them. `cu_seqlens` are such runs already. Tokens with segment ids are first sorted by id,
which keeps the order within a segment and so causality.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from autopar import compat
from autopar.ops.attention import residuals
from autopar.ops.attention.call import OPEN, Call, round_up
from autopar.ops.attention.mask import Mask, finite, merged, pad_tokens
from autopar.ops.attention.packing import Runs, causal_parts, numbered, runs_of, take
from autopar.ops.target import BLACKWELL, HOPPER, Target

SLOTS = 32  # segments of a row in one call, where nothing says how many there are
_MOST_LSE = 2**29  # cuDNN's log-sum-exp has a whole row for each slot: at most 2 GiB of them


def refusal(call: Call, target: Target) -> str | None:
    # JAX lets Blackwell have Hopper's wide heads, and the backward kernel then fails to compile.
    is_narrow = target.generation < HOPPER or (target.generation >= BLACKWELL and call.gradient)
    widest = 128 if is_narrow else 256
    if call.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cudnn takes bfloat16 or float16, not {call.dtype}"
    for dim in (call.dim, call.v_dim):
        if dim not in range(8, widest + 1, 8):
            return f"cudnn takes head dims that are multiples of 8, up to {widest}, not {dim}"
    if min(call.tq, call.tk) < 2:
        return "cudnn takes no single query or key"
    if reason := _refused_option(call, target):
        return reason
    if _is_dense(call):
        return None
    if call.causal and call.op not in ("flash_attention", "flash_attn_unpadded"):
        return "cudnn takes no causal mask but the diagonal, which a part of the queries lacks"
    if target.generation < HOPPER:
        return "cudnn takes segments, and odd or unequal lengths, only from Hopper on"
    if call.batch * max(call.tq, call.tk) * call.heads * _width(call) >= 2**31:
        return "cudnn's offsets of segments count at most 2**31 elements"
    return None


def _refused_option(call: Call, target: Target) -> str | None:
    if call.causal and call.padded:  # It would need a bias of tokens by tokens, and skip nothing.
        return "cudnn takes key padding only without causality"
    if call.window != OPEN:
        is_square = call.plain and call.causal and call.tq == call.tk
        if not is_square or call.window[0] is None or call.window[0] < 0 or call.mask:
            return "cudnn takes a window only if it is causal, square and the only mask"
    if call.v_dim != call.dim:
        fits = max(call.dim, call.v_dim) <= 128 or (call.dim, call.v_dim) == (192, 128)
        if not (fits and _is_dense(call) and target.generation >= HOPPER):
            return (
                "cudnn takes unequal head dims from Hopper on, to 128 or as 192 and 128, and "
                "without segments"
            )
    if call.mask and not compat.CUDNN_SKIPS_MASK_GRADIENT:
        return "cudnn would compute a gradient for the mask, before JAX 0.12.1"
    # JAX makes it a finite bias, and float16's least is within reach of the scores.
    fits = call.dtype == jnp.bfloat16 and _is_dense(call)
    if call.mask and not (fits and call.mask[1:] == (1, call.tq, call.tk)):
        return "cudnn takes a mask array in bfloat16, of queries by keys, for all heads alike"
    return None


def _is_dense(call: Call) -> bool:
    return call.plain and (call.tq == call.tk or not call.causal) and not _is_odd(call)


def _is_odd(call: Call) -> bool:
    """JAX refuses such lengths, so they get a token of padding."""
    return bool(call.tq % 2 or call.tk % 2)


def slots(call: Call) -> int:
    """How many segments of a row one call takes. With 1, JAX uses the form that is not packed."""
    if _is_dense(call):
        return 1
    room = _MOST_LSE // (call.batch * call.heads * call.tq)
    wanted = SLOTS if call.segments is None else min(call.segments, call.tq)
    if _needs_sorting(call) and wanted > room // 4:  # Rows seldom come near a bound on their ids.
        wanted = min(wanted, SLOTS)
    return max(2, min(wanted, call.tq, room))


def loops(call: Call) -> bool:
    """Whether a row may have more segments than one call takes."""
    return slots(call) < min(call.tq, call.tq if call.segments is None else call.segments)


def workspace(call: Call) -> int:
    """Bytes that cuDNN asks for. Its backward kernel sums dq in float32, and makes dk and dv for
    each query head, which the packed form sizes as float32 too."""
    if not call.gradient:
        return 0
    token, grouped = call.batch * call.heads * _width(call), call.heads > _kv_heads(call)
    dkv = grouped * 2 * token * call.tk * (call.dtype.itemsize if _is_dense(call) else 4)
    return token * call.tq * 4 + dkv + _lse_bytes(call)


def scratch(call: Call) -> int:
    """The workspace, and for segments the arrays that cuDNN reads and writes in place of ours."""
    if _is_dense(call):
        return workspace(call) + _lse_bytes(call) + math.prod(call.mask or [0]) * 2
    token, padded = (
        call.batch * _width(call) * call.dtype.itemsize,
        _width(call) > call.dim or _is_odd(call),
    )
    q, kv = token * call.tq * call.heads, 2 * token * call.tk * _kv_heads(call)
    read, written = (3 * q + kv, q + kv) if call.gradient else (q + kv, q)
    copied = read if _needs_sorting(call) or padded else kv * (_kv_heads(call) > call.kv_heads)
    return workspace(call) + _lse_bytes(call) + copied + written * (loops(call) or padded)


def _width(call: Call) -> int:
    """Unless the head dim is a multiple of 16, cuDNN sums dq in a whole row for each slot."""
    return call.dim if _is_dense(call) else round_up(call.dim, 16)


def _lse_bytes(call: Call) -> int:
    return call.batch * slots(call) * call.heads * call.tq * 4


def _kv_heads(call: Call) -> int:
    return call.kv_heads if _is_dense(call) or compat.CUDNN_PACKS_GROUPED_HEADS else call.heads


def _needs_sorting(call: Call) -> bool:
    return not call.plain and call.op != "flash_attn_unpadded"


class Library(NamedTuple):
    """JAX's calls of cuDNN's two kernels. `runs` are the queries' and the keys', or none."""

    scale: float
    call: Call

    def forward(
        self, qkv: Sequence[Array], runs: Sequence[Runs], causal: bool, **keep: Array
    ) -> Any:
        batch, tokens, heads, _ = qkv[0].shape
        rows = runs[0].starts.size if runs else batch
        return residuals.forward(
            self._attend(runs, causal, **keep), tuple(qkv), (rows, heads, tokens)
        )

    def backward(
        self, qkv: Sequence[Array], runs: Sequence[Runs], causal: bool, *saved: Array, **keep: Array
    ) -> Any:
        return residuals.backward(self._attend(runs, causal, **keep), tuple(qkv), *saved)

    def _attend(
        self, runs: Sequence[Runs], causal: bool, keep: Array | None = None
    ) -> residuals.Attend:
        left = self.call.window[0]
        if not runs and self.call.dim == self.call.v_dim:
            public: Any = partial(jax.nn.dot_product_attention, implementation="cudnn", mask=keep)
            window = None if left is None else (left, 0)
            return partial(public, scale=self.scale, is_causal=causal, local_window_size=window)
        function, kinds = compat.packed_cudnn_attention()
        length = None if left is None else left + 1
        function = partial(function, mask=keep, scale=self.scale, sliding_window_length=length)
        if not runs:
            return partial(function, mask_type=kinds.CAUSAL if causal else kinds.NO_MASK)
        layout = {}
        for name, side in zip(("q", "kv"), runs, strict=True):  # -1 marks what is not used
            starts, lengths = (jnp.where(side.lengths > 0, x, -1) for x in side)
            layout[f"{name}_seqlen"] = lengths
            layout[f"{name}_offsets"] = jnp.pad(starts, ((0, 0), (0, 1)), constant_values=-1)
        kind = kinds.PADDING_CAUSAL if causal else kinds.PADDING
        return partial(function, mask_type=kind, **layout)


def forward(
    call: Call, kernels: Any, q: Array, k: Array, v: Array, mask: Mask, **keep: Array
) -> Any:
    """`(out, lse)`. `kernels` is a Library, or something that stands in for one."""
    if _is_dense(call):
        out, lse = kernels.forward((q, k, v), (), call.causal, **keep)
        lse = lse.swapaxes(1, 2)
        if keep:  # A query that sees no key has JAX's large negative bias on all of them.
            alone = ~(lse > -(2.0**40))
            return jnp.where(alone[..., None], 0, out), jnp.where(alone, -jnp.inf, lse)
        return out, lse
    queries, keys = _orders(call, mask)
    qkv = _packed(call, queries.sort(q), keys.sort(k), keys.sort(v))

    def part(runs: Sequence[Runs], causal: bool) -> Any:
        out, table = kernels.forward(qkv, runs, causal)
        return runs[0].keep(out[:, : call.tq, :, : call.dim]), runs[0].by_token(table)[:, : call.tq]

    nothing = jnp.zeros_like(q), jnp.full(q.shape[:-1], -jnp.inf, jnp.float32)
    return [queries.restore(x) for x in _in_parts(call, queries, keys, part, merged, nothing)]


def backward(
    call: Call, kernels: Any, q: Array, k: Array, v: Array, mask: Mask, *saved: Array, **keep: Array
) -> Any:
    """`(dq, dk, dv)`, given `out`, `lse` and `dout`."""
    queries, keys = _orders(call, mask)
    out, lse, dout = map(queries.sort, saved)
    if _is_dense(call):
        lse = (finite(lse) if keep else lse).swapaxes(1, 2)
        return kernels.backward((q, k, v), (), call.causal, out, lse, dout, **keep)
    qkv = _packed(call, queries.sort(q), keys.sort(k), keys.sort(v))

    def cut(dq: Array, *dkv: Array) -> list[Array]:
        return [dq[:, : call.tq, :, : call.dim], *(x[:, : call.tk, :, : call.dim] for x in dkv)]

    def part(runs: Sequence[Runs], causal: bool) -> Any:
        own = _widened(call, out), runs[0].by_run(pad_tokens(lse, 2)), _widened(call, dout)
        dq, dk, dv = cut(*kernels.backward(qkv, runs, causal, *own))
        return runs[0].keep(dq), runs[1].keep(dk), runs[1].keep(dv)

    add = partial(jax.tree.map, jnp.add)
    nothing = tuple(map(jnp.zeros_like, cut(*qkv)))
    dq, *dkv = _in_parts(call, queries, keys, part, add, nothing)
    shared = (x.reshape(*k.shape[:3], -1, call.dim).sum(3) for x in dkv)
    return queries.restore(dq), *map(keys.restore, shared)


class _Order(NamedTuple):
    """An order of a row's tokens in which each segment lies together."""

    segment: Array  # in that order
    tokens: Array | None = None  # None if it is their own

    def sort(self, x: Array) -> Array:
        return x if self.tokens is None else take(x, self.tokens)

    def restore(self, x: Array) -> Array:
        return x if self.tokens is None else take(x, jnp.argsort(self.tokens))


def _orders(call: Call, mask: Mask) -> list[_Order]:
    sides = mask.q_segment, mask.k_segment
    if not _needs_sorting(call):
        return [_Order(segment) for segment in sides]
    if call.op == "flash_attention" and not call.padded:
        return [_Order(jnp.sort(sides[0]), jnp.argsort(sides[0]))] * 2
    return [_Order(jnp.sort(segment), jnp.argsort(segment)) for segment in sides]


def _packed(call: Call, q: Array, *kv: Array) -> list[Array]:
    """q, k and v with the heads that the packed form needs."""
    repeated = (jnp.repeat(x, _kv_heads(call) // call.kv_heads, 2) for x in kv)
    return [_widened(call, x) for x in (q, *repeated)]


def _widened(call: Call, x: Array) -> Array:
    return jnp.pad(pad_tokens(x, 2), [(0, 0)] * 3 + [(0, _width(call) - call.dim)])


def _in_parts(
    call: Call,
    queries: _Order,
    keys: _Order,
    part: Callable[[Sequence[Runs], bool], Any],
    join: Callable[[Any, Any], Any],
    nothing: Any,
) -> Any:
    """Joins `part` of all segments. That is one call, unless `loops` or keys outnumber queries."""
    number = numbered(queries.segment)
    count, size = number.max(1) + 1, slots(call)

    def some(first: Array | int) -> Any:
        wanted = first + jnp.arange(size, dtype=jnp.int32)
        runs = runs_of(number, queries.segment, keys.segment, wanted)
        if not call.causal or _needs_sorting(call) or call.window != OPEN:
            return part(runs, call.causal)
        square, rest = causal_parts(*runs)
        more = rest[0].lengths.any()
        return lax.cond(more, lambda x: join(x, part(rest, False)), tuple, part(square, True))

    if loops(call):
        rounds = -(-count.max() // size)
        return lax.fori_loop(0, rounds, lambda n, done: join(done, some(n * size)), nothing)
    if not _needs_sorting(call):
        return some(0)
    # A row with more segments than `max_segments` promised must not pass for a right one.
    return [jnp.where(jnp.expand_dims(count > size, range(1, x.ndim)), jnp.nan, x) for x in some(0)]
