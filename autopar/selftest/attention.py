"""Each attention kernel's values and gradients, against dense attention in float64 on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from autopar import ops
from autopar.errors import AutoparError
from autopar.ops.attention import KERNELS
from autopar.selftest.checks import Check, Result, Skipped, quick_options, relative_error

# A kernel rounds several times to bfloat16, by up to 2 ** -8 each. An accelerator also multiplies
# float32 as TF32 or bfloat16. A key too many or too few errs by far more.
ROUNDED, EXACT = 2**-5, 1e-4
_RESULTS = ("output", "dq", "dk", "dv")


class Case(NamedTuple):
    """Attention over segments of the given lengths. Each row has them in another order."""

    name: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool
    given_by: str | None = None  # "bounds" or "ids"; None for a single segment
    padding: int = 0  # tokens past the last bound
    dtype: str = "bfloat16"
    batch: int = 2
    v_dim: int | None = None
    window: tuple[int, int] | None = None
    softcap: float | None = None
    hides: str | None = None  # "keys" or "pairs": what a mask array hides, at random

    def operands(self) -> list[Any]:
        """q, k, v and the output's cotangent."""
        rng, tokens = np.random.default_rng(0), sum(self.lengths) + self.padding
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        return [
            rng.standard_normal((self.batch, tokens, *head), "f").astype(self.dtype)
            for head in zip(heads, [self.dim] * 2 + [self.v_dim or self.dim] * 2, strict=True)
        ]

    def mask_array(self) -> Any:
        """`[batch, 1, queries or 1, keys]`. The first keys are hidden, as left padding is."""
        tokens = sum(self.lengths)
        shape = self.batch, 1, tokens if self.hides == "pairs" else 1, tokens
        return (np.random.default_rng(0).random(shape) < 0.8) & (np.arange(tokens) >= 70)

    def segments(self) -> tuple[Any, Any]:
        """What the op is given, and the mask `[batch, query, key]` that it stands for."""
        lengths = np.stack([np.roll(self.lengths, row) for row in range(self.batch)])
        ids = np.stack([np.repeat(np.arange(row.size), row) for row in lengths]).astype(np.int32)
        if self.given_by == "ids":  # which need not lie together, and in the first row do not
            np.random.default_rng(0).shuffle(ids[0])
        mask = np.pad(ids[:, :, None] == ids[:, None], [(0, 0), *[(0, self.padding)] * 2])
        if self.window:
            mask = np.triu(np.tril(mask, self.window[1]), -self.window[0])
        if self.hides:
            mask &= self.mask_array()[:, 0]
        bounds = np.pad(lengths.cumsum(1, np.int32), [(0, 0), (1, 0)])
        return bounds if self.given_by == "bounds" else ids, np.tril(mask) if self.causal else mask

    def attend(self, q: Array, k: Array, v: Array, segments: Array, **options: Any) -> Array:
        options["causal"] = self.causal
        if self.given_by == "bounds":
            return ops.flash_attn_unpadded(q, k, v, segments, segments, **options)
        ids = segments if self.given_by else None
        options |= {"window": self.window, "softcap": self.softcap}
        mask = self.mask_array() if self.hides else None
        return ops.flash_attention(q, k, v, segment_ids=ids, mask=mask, **options)


_PACKED = (300, 1, 77, 190)
CASES = [
    Case("causal, grouped heads", (512,), 6, 2, 128, True),
    Case("packed, head dim 80", _PACKED, 4, 4, 80, False, "bounds"),
    Case("segment ids, causal", _PACKED, 6, 2, 128, True, "ids"),
    Case("padded, 40 segments", (23, 0, 9, 17) * 10, 4, 2, 64, True, "bounds", padding=87),
    Case("padded, head dim 80", _PACKED, 4, 2, 80, False, "bounds", padding=72, dtype="float32"),
    Case("window, head dims 192 and 128", (384,), 2, 1, 192, True, v_dim=128, window=(99, 0)),
    Case("soft cap, key padding", (384,), 2, 1, 128, True, softcap=2.0, hides="keys"),
    Case("mask array", (256,), 2, 1, 64, True, hides="pairs"),
]


def checks() -> Iterator[Check]:
    """Every host runs these by itself, on its first device."""
    for kernel in KERNELS[jax.default_backend()]:
        for case in CASES:
            name = f"attention by {kernel}: {case.name}, {case.dtype}"
            yield Check(name, functools.partial(compare, case, kernel))


def compare(case: Case, kernel: str) -> Result:
    operands, (segments, mask) = case.operands(), case.segments()
    run = forward_and_backward(functools.partial(case.attend, kernel=kernel))
    try:
        lowered = run.lower(*operands, segments)
    except AutoparError as reason:
        if "fails to compile" in str(reason):  # it should have taken the case
            raise
        raise Skipped(str(reason)) from None
    is_exact = case.dtype == "float32" and jax.default_backend() == "cpu"
    got = lowered.compile(quick_options())(*operands, segments)
    return Result(
        errors(got, dense(*operands, mask=mask, softcap=case.softcap)),
        EXACT if is_exact else ROUNDED,
    )


def forward_and_backward(attend: Callable[..., Array]) -> Any:
    def run(q: Array, k: Array, v: Array, dout: Array, segments: Array) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, segments), q, k, v)
        return out, *pullback(dout)

    return jax.jit(run)


def errors(got: Sequence[Any], want: Sequence[Any]) -> dict[str, float]:
    """That of the worst token, in the output and in each gradient."""

    def tokens(x: Any) -> Any:
        return np.asarray(x).astype(float).reshape(-1, *x.shape[2:])

    triples = zip(_RESULTS, got, want, strict=True)
    return {name: relative_error(tokens(a), tokens(b)) for name, a, b in triples}


def dense(*operands: Any, mask: Any, softcap: float | None = None) -> list[Any]:
    """The output and the three gradients. A query that sees no key gives 0."""
    q, k, v, dout = (x.astype(float).swapaxes(1, 2) for x in operands)
    (batch, heads, _, dim), kv_heads = q.shape, k.shape[1]
    k, v = (np.repeat(x, heads // kv_heads, axis=1) for x in (k, v))
    scores, slope = q @ k.mT / dim**0.5, 1.0
    if softcap:
        scores, slope = softcap * np.tanh(scores / softcap), np.cosh(scores / softcap) ** -2
    weights = np.exp(scores) * mask[:, None]  # no score is near overflowing
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = weights @ v
    dscores = slope * weights * (dout @ v.mT - np.sum(dout * out, -1, keepdims=True)) / dim**0.5
    dk, dv = (
        x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2)
        for x in (dscores.mT @ q, weights.mT @ dout)
    )
    return [x.swapaxes(1, 2) for x in (out, dscores @ k, dk, dv)]
