"""The attention primitives: one equation forward, and one backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from autopar.errors import AutoparError
from autopar.ops.attention.kernels import lower_attention
from autopar.ops.attention.mask import Mask
from autopar.ops.primitive import bind, define, like, spec_of


def _forward_types(q: ShapedArray, *_: ShapedArray, **params: Any) -> list[ShapedArray]:
    return [like(q), like(q, q.shape[:-1], jnp.float32, spec_of(q)[:-1])]


def _backward_types(*operands: ShapedArray, **params: Any) -> list[ShapedArray]:
    return [like(x) for x in operands[:3]]


def _define_pair(op: str) -> tuple[Primitive, Primitive]:
    """`op`: (q, k, v, *mask) -> (out, lse), and `op_grad`: (..., out, lse, dout) -> dq, dk, dv."""
    forward_p = define(op, None, _forward_types, multiple_results=True)
    backward_p = define(f"{op}_grad", None, _backward_types, multiple_results=True)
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
    tangent_p = define(f"{op}_jvp", refuse, _forward_types, multiple_results=True)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        out, lse = forward_p.bind(*primals, **params)
        wrt = tuple(i for i in range(3) if not isinstance(tangents[i], ad.Zero))
        moved = [tangents[i] for i in wrt]
        return (out, lse), bind(tangent_p, *primals, out, lse, *moved, wrt=wrt, **params)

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
