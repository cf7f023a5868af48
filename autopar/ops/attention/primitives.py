"""The attention primitives: one equation forward, and one backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from autopar.errors import AutoparError
from autopar.ops.attention.call import SAVED
from autopar.ops.attention.kernels import lower_attention
from autopar.ops.attention.mask import Mask, finite, merged
from autopar.ops.primitive import bind, define, like, spec_of, widened

_TANGENTS: dict[Primitive, Primitive] = {}


def _forward_types(q: ShapedArray, k: Any, v: Any, *_: Any, **params: Any) -> list[ShapedArray]:
    rows, spec = q.shape[:-1], spec_of(q)[:-1]
    out = like(q, (*rows, v.shape[-1]))
    if "bias" in params.get("arrays", ()):  # `merged` says why it has two terms
        return [out, like(q, (*rows, 2), widened(q.dtype), [*spec, None])]
    return [out, like(q, rows, jnp.float32, spec)]


def _backward_types(*operands: ShapedArray, dbias: bool = False, **_: Any) -> list[ShapedArray]:
    return [like(x) for x in (*operands[:3], *[operands[-1 - SAVED]] * dbias)]


def _shared(saved: int, operands: Sequence[Array], params: Any) -> range:
    """Where the mask and the bias are. Under vmap a bias's gradient is each example's own."""
    end = len(operands) - saved - len(params.get("wrt", ()))
    return range(end - len(params.get("arrays", ())), end - params.get("dbias", False))


def _tangents(
    primitive: Primitive,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *results: Array,
    **params: Any,
) -> Any:
    """Those of `out` and `lse`. The bias is the last operand, and has the fourth gradient."""
    inputs = [*tangents[:3], *[tangents[-1]] * ("bias" in params.get("arrays", ()))]
    wrt = tuple(i for i, t in enumerate(inputs) if not isinstance(t, ad.Zero | SymbolicZero))
    if not wrt:
        return [jnp.zeros_like(x) for x in results]
    params |= {"dbias": True} if 3 in wrt else {}
    moved = [inputs[i] for i in wrt]
    return bind(_TANGENTS[primitive], *primals, *results, *moved, wrt=wrt, **params)


def _define_pair(op: str) -> tuple[Primitive, Primitive]:
    """`op`: (q, k, v, *segments, *arrays) -> (out, lse), and `op_grad`: (..., out, lse, dout) ->
    dq, dk, dv, and with the param `dbias` the bias's gradient. The param `arrays` names them."""

    def primitive_of(name: str, compute: Any, types: Any, saved: int) -> Primitive:
        return define(
            name, compute, types, multiple_results=True, broadcasts=partial(_shared, saved)
        )

    forward_p = primitive_of(op, None, _forward_types, 0)
    backward_p = primitive_of(f"{op}_grad", None, _backward_types, SAVED)
    for primitive in (forward_p, backward_p):
        mlir.register_lowering(primitive, partial(lower_attention, primitive.name, "cpu"))
        for platform in ("cuda", "rocm", "tpu"):
            rule = partial(lower_attention, primitive.name, platform)
            mlir.register_lowering(primitive, rule, platform=platform)

    def refuse(*args: Any, **params: Any) -> NoReturn:
        raise AutoparError(
            f"{op} has a first reverse-mode derivative only (jax.grad, jax.vjp), and no "
            "forward-mode or second derivative. For those, use jax.nn.dot_product_attention."
        )

    # The tangents exist only to be transposed into the gradient op. Unlike a custom_vjp,
    # this leaves no wrapper around the forward equation, and the refusal can name the op.
    tangent_p = _TANGENTS[forward_p] = primitive_of(f"{op}_jvp", refuse, _forward_types, 2)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        out, lse = forward_p.bind(*primals, **params)
        return (out, lse), _tangents(forward_p, primals, tangents, out, lse, **params)

    def transpose(
        cotangents: Any, *operands: Any, wrt: tuple[int, ...], **params: Any
    ) -> list[Any]:
        dout, dlse = cotangents
        if not isinstance(dlse, ad.Zero):
            raise AutoparError(
                f"{op} has no derivative through its log-sum-exp, by which attention over a split "
                "sequence merges its parts. Take the gradient inside the parallelized function."
            )
        if isinstance(dout, ad.Zero):
            return [None] * len(operands)
        saved, moved = operands[: -len(wrt)], operands[-len(wrt) :]
        grads = bind(backward_p, *saved, dout, **params)
        pairs = zip(wrt, moved, strict=True)
        return [None] * len(saved) + [
            grads[i] if ad.is_undefined_primal(t) else None for i, t in pairs
        ]

    ad.primitive_jvps[forward_p] = jvp
    ad.primitive_transposes[tangent_p] = transpose
    ad.primitive_jvps[backward_p] = ad.primitive_jvps[tangent_p] = refuse
    return forward_p, backward_p


flash_attention_p, flash_attention_grad_p = _define_pair("flash_attention")
flash_attn_unpadded_p, flash_attn_unpadded_grad_p = _define_pair("flash_attn_unpadded")
masked_attention_p, masked_attention_grad_p = _define_pair("masked_attention")
# Some queries against a run of consecutive keys, as in ring attention.
chunk_attention_p, chunk_attention_grad_p = _define_pair("chunk_attention")


def with_sinks(sinks: Array, *operands: Array, **params: Any) -> Array:
    """`flash_attention`, with one more logit for each head. No kernel needs to know: the sinks are
    merged like another chunk of keys, and the gradient op is given the merged `out` and `lse`."""

    def attend(sinks: Array, *operands: Array) -> tuple[Array, Array]:
        out, lse = bind(flash_attention_p, *operands, **params)
        own = jnp.stack([sinks, jnp.zeros_like(sinks)], -1) if lse.ndim == out.ndim else sinks
        own = jnp.broadcast_to(own.astype(lse.dtype), lse.shape)
        return merged((out, lse), (jnp.zeros_like(out), own))

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        out, lse = attend(*primals)
        moved = _tangents(flash_attention_p, primals[1:], tangents[1:], out, lse, **params)[0]
        if isinstance(tangents[0], SymbolicZero):
            return out, moved
        shape = (*out.shape[:-1], 1)
        logit, change = (
            jnp.broadcast_to(x[:, None].astype(lse.dtype), shape) for x in (primals[0], tangents[0])
        )
        for term in jnp.split(lse, 2, -1) if lse.ndim == out.ndim else [lse[..., None]]:
            logit -= finite(term)
        return out, moved - (out.astype(lse.dtype) * (jnp.exp(logit) * change)).astype(out.dtype)

    attention = jax.custom_jvp(lambda *operands: attend(*operands)[0])
    attention.defjvp(jvp, symbolic_zeros=True)
    return attention(sinks, *operands)


def forward(
    q: Array, k: Array, v: Array, mask: Mask, *, scale: float, causal: bool
) -> tuple[Array, Array]:
    """Attention under any Mask, by the platform's kernel: `(out, lse)`.

    A query that sees no key has `out` 0 and `lse` -inf. A derivative through `lse` is refused:
    code that merges chunks by it differentiates with `backward`.
    """
    out, lse = bind(masked_attention_p, q, k, v, *mask, scale=scale, causal=causal)
    return out, lse


def backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    out: Array,
    lse: Array,
    dout: Array,
    *,
    scale: float,
    causal: bool,
) -> tuple[Array, Array, Array]:
    """`(dq, dk, dv)`. Given one chunk of the keys, and `out` and `lse` of all, its share."""
    operands = (q, k, v, *mask, out, lse, dout)
    dq, dk, dv = bind(masked_attention_grad_p, *operands, scale=scale, causal=causal)
    return dq, dk, dv
