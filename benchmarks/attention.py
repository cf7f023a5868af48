"""Check the attention ops' values on the device at hand, then time them beside JAX's attention.

    python benchmarks/attention.py

On a GPU the peer is cuDNN, with a dense mask for packed images. Elsewhere it is XLA's dense
attention, and on CPU the sizes are small. The exit status is 1 if any value is wrong.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from autopar import ops
from autopar.ops.attention import kernel_for

PLATFORM = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
DTYPE = jnp.float32 if PLATFORM == "cpu" else jnp.bfloat16
# Of the error's norm to the result's. Rounding one value to bfloat16 errs by up to 2 ** -8.
TOLERANCE = 1e-5 if PLATFORM == "cpu" else 2**-6


@dataclass(frozen=True)
class Case:
    """Packed attention over segments of the given lengths, or dense if there is only one."""

    name: str
    batch: int
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool
    scattered: bool = False  # the segments are given by ids, in a random order

    def operands(self) -> list[Array]:
        """q, k, v, a cotangent, and the segments for both sides: bounds or ids, and a mask."""
        rng, tokens = np.random.default_rng(0), sum(self.lengths)
        arrays = [
            jnp.asarray(rng.standard_normal((self.batch, tokens, heads, self.dim), "f"), DTYPE)
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        ]
        if len(self.lengths) == 1:
            return arrays
        ids = jnp.asarray(np.repeat(np.arange(len(self.lengths)), self.lengths))
        if self.scattered:
            ids = jnp.asarray(rng.permutation(np.asarray(ids)))
            return [*arrays, ids, ids[:, None] == ids]
        return [*arrays, jnp.asarray(np.cumsum([0, *self.lengths])), ids[:, None] == ids]

    def ours(self, q: Array, k: Array, v: Array, cu: Any = None, mask: Any = None) -> Array:
        if cu is None or self.scattered:
            return ops.flash_attention(q, k, v, segment_ids=cu, causal=self.causal)
        return ops.flash_attn_unpadded(q, k, v, cu, cu, causal=self.causal)

    def peer(self, q: Array, k: Array, v: Array, cu: Any = None, mask: Any = None) -> Array:
        cudnn = PLATFORM == "cuda" and q.dtype == jnp.bfloat16
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=self.causal, implementation="cudnn" if cudnn else "xla"
        )

    def kernel(self, operands: list[Array]) -> str:
        dense = len(self.lengths) == 1 or self.scattered
        op = "flash_attention" if dense else "flash_attn_unpadded"
        types = operands[:3] + operands[4:5] * (1 if dense else 2)
        name, reason = kernel_for(PLATFORM, op, types, {"causal": self.causal})
        return f"{name} ({reason})" if reason else name


CHECKED = [
    Case("packed", 2, (300, 1, 77, 190), 4, 4, 80, causal=False),
    Case("packed causal", 2, (300, 1, 77, 190), 4, 2, 64, causal=True),
    Case("packed causal", 2, (300, 1, 77, 190), 6, 2, 128, causal=True),
    Case("scattered", 2, (300, 77, 191), 6, 2, 128, causal=True, scattered=True),
    Case("many segments", 2, (23,) * 26, 4, 2, 64, causal=True, scattered=True),
    Case("dense causal", 2, (600,), 6, 2, 128, causal=True),
]
# The heads of Qwen2-VL's vision tower, on images of 224 to 896 pixels, and of its 7B decoder.
TIMED = [
    Case("packed images", 1, (4096, 256, 1024, 2304, 576, 3072, 1564, 784), 16, 16, 80, False),
    Case("dense causal", 4, (4096,), 28, 4, 128, causal=True),
]
TIMED_ON_CPU = [
    Case("packed images", 1, (1024, 64, 256, 576, 128), 4, 4, 80, causal=False),
    Case("dense causal", 1, (2048,), 4, 2, 128, causal=True),
]


def forward_and_backward(attend: Callable[..., Array]) -> Any:
    def run(q: Array, k: Array, v: Array, dout: Array, *segments: Array) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, *segments), q, k, v)
        return out, *pullback(dout)

    return jax.jit(run)


def error(got: Any, want: Any) -> float:
    """The largest relative error among the output and the three gradients."""
    pairs = [(np.float32(a), np.float32(b)) for a, b in zip(got, want, strict=True)]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def check(case: Case) -> bool:
    operands = case.operands()
    exact = [x.astype(jnp.float32) for x in operands[:4]] + operands[4:]
    with jax.default_matmul_precision("highest"):
        want = forward_and_backward(case.peer)(*exact)
    found = error(forward_and_backward(case.ours)(*operands), want)
    verdict = "ok" if found < TOLERANCE else "WRONG"
    print(f"  {case.name:14} dim {case.dim:3}  {case.kernel(operands)}: {found:.1e} {verdict}")
    return found < TOLERANCE


def race(case: Case, rounds: int) -> bool:
    operands = case.operands()
    sides = [forward_and_backward(f).lower(*operands).compile() for f in (case.ours, case.peer)]
    agree = error(*(side(*operands) for side in sides)) < 2 * TOLERANCE  # Each side rounds.
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side, samples in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(side(*operands))
            samples.append(time.perf_counter() - start)
    ours, peer = (statistics.median(samples) * 1e3 for samples in seconds)
    our_memory, peer_memory = (side.memory_analysis().temp_size_in_bytes >> 20 for side in sides)
    print(
        f"  {case.name:14} {case.kernel(operands)} {ours:.2f} ms, {our_memory} MiB; "
        f"peer {peer:.2f} ms, {peer_memory} MiB; {peer / ours:.2f}x as fast"
        + ("" if agree else "; VALUES DIFFER")
    )
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7 if PLATFORM == "cpu" else 50)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {jnp.dtype(DTYPE)}")
    print("Relative error of values and gradients, against dense float32 attention")
    results = [check(case) for case in CHECKED]
    print(f"Forward and backward: median time of {rounds} alternating rounds, and temporaries")
    results += [race(case, rounds) for case in (TIMED_ON_CPU if PLATFORM == "cpu" else TIMED)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
