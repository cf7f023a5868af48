"""JAX's own call of cuDNN: `jax.nn.dot_product_attention(implementation="cudnn")`.

Where autopar's flash attention computes the same, it takes the call's place, and so splits in all
of its ways. Any other call is split by batch rows and heads.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any

from jax import Array

from autopar.ir.program import Op
from autopar.layouts.mesh import MeshShape
from autopar.ops.attention import primitives
from autopar.spmd.examples import example
from autopar.spmd.rule import KernelUse, Rule, builtin
from autopar.spmd.signature import SUM, Label, Signature, Split, signature

# After q, k and v come these seven, empty if unused. The backward op then has lse, out and dout.
_BIAS, _LENGTHS, _OFFSETS, _PAGES, _SAVED = 3, 4, 6, 8, 10


def _is_backward(op: Op) -> bool:
    return "_bwd" in op.name


def _heads_first(op: Op) -> bool:
    return bool(op.params["layout"])


def _is_causal(op: Op) -> bool:
    return "CAUSAL" in op.params["mask_type"].name


def _tokens(op: Op) -> list[int]:
    return [value.shape[1 + _heads_first(op)] for value in op.operands[:2]]


def _sees_places(op: Op) -> bool:
    """Whether a result depends on where its row and head lie in the whole, as dropout's does."""
    params = op.params
    return bool(params["dropout_rate"] or params.get("score_mod") or op.operands[_PAGES].size)


def _derive(op: Op) -> Signature:
    (q, _, v), (tq, tk), backward = op.operands[:3], _tokens(op), _is_backward(op)
    heads = None if _sees_places(op) else "heads"
    # With offsets, the log-sum-exp has a row for each segment of the whole batch.
    batch = None if _sees_places(op) or op.operands[_OFFSETS].size else "batch"
    array: list[Label] = (
        [batch, heads, None, None] if _heads_first(op) else [batch, None, heads, None]
    )
    lse: list[Label] = [batch, heads, None]
    operands: list[list[Label]] = [[None] * value.ndim for value in op.operands]
    operands[:3] = [array] * 3
    if (bias := op.operands[_BIAS]).size:
        pairs = zip(lse, bias.shape, strict=False)
        operands[_BIAS] = [*(name if size > 1 else None for name, size in pairs), None]
    if batch and op.operands[_LENGTHS].size:
        operands[_LENGTHS:_OFFSETS] = [[batch]] * 2
    if backward:
        operands[_SAVED : _SAVED + 3] = lse, array, array
    results = [array, array, array, operands[_BIAS]] if backward else [array, lse]
    seen = min(tk / (1 + _is_causal(op)), op.params["sliding_window_length"] or tk)
    scores = q.size // q.shape[-1] * seen if tq else 0
    flops = (5 if backward else 2) * scores * (q.shape[-1] + v.shape[-1])
    # The gradient of a broadcast bias is a sum.
    summed: dict[Hashable, Split] = {"batch": SUM, "heads": SUM} if backward else {}
    return signature(op, operands, results[: len(op.results)], summed, flops=flops)


def _as_flash_attention(op: Op, mesh: MeshShape) -> Callable[..., Any] | None:
    (q, _, v), (tq, tk) = op.operands[:3], _tokens(op)
    has_more = any(value.size for value in op.operands[_BIAS:_SAVED]) or _sees_places(op)
    if has_more or op.params["sliding_window_length"] or q.shape[-1] != v.shape[-1]:
        return None
    if op.params["mask_type"].name not in ("NO_MASK", "CAUSAL") or (_is_causal(op) and tq != tk):
        return None  # cuDNN aligns a causal mask at the start, and flash attention at the end
    params = {"scale": float(op.params["scale"]), "causal": _is_causal(op)}

    def swapped(*arrays: Array) -> list[Array]:
        return [x.swapaxes(1, 2) if _heads_first(op) else x for x in arrays]

    def forward(*operands: Array) -> list[Array]:
        out, lse = primitives.flash_attention_p.bind(*swapped(*operands[:3]), **params)
        return [*swapped(out), lse.swapaxes(1, 2)][: len(op.results)]

    def backward(*operands: Array) -> list[Array]:
        lse, (q, k, v, out, dout) = operands[_SAVED], swapped(*operands[:3], *operands[-2:])
        saved = out, lse.swapaxes(1, 2), dout
        return swapped(*primitives.flash_attention_grad_p.bind(q, k, v, *saved, **params))

    return backward if _is_backward(op) else forward


class _MaskType(Enum):
    """For the example. JAX's own has no public name."""

    NO_MASK = 0


def _rule(shapes: str) -> Rule:
    options: dict[str, Any] = {"layout": 0, "dropout_rate": 0, "sliding_window_length": None}
    return builtin(
        example(shapes, mask_type=_MaskType.NO_MASK, **options),
        _derive,
        definition=_as_flash_attention,
        kernel=lambda *_: KernelUse("cudnn"),
        attends=True,
    )


_QKV, _OUT, _LSE = "2 8 4 16, 2 8 2 16, 2 8 2 16", "2 8 4 16", "2 4 8"
_OPERANDS = _QKV + ", 0" * (_SAVED - _BIAS)

RULES = {
    "dot_product_attention_fwd_wrapper": _rule(f"{_OPERANDS} -> {_OUT}, {_LSE}"),
    "dot_product_attention_bwd_wrapper": _rule(f"{_OPERANDS}, {_LSE}, {_OUT}, {_OUT} -> {_QKV}"),
}
