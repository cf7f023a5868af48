"""What each attention kernel holds and does beyond the op's own operands and arithmetic."""

import math
from typing import NamedTuple

from autopar.ops.attention import blockwise, cudnn, splash
from autopar.ops.attention.call import OPEN, Call, round_up
from autopar.ops.attention.choice import choose
from autopar.ops.target import HOPPER, Target

# An estimate. On an H100 the FlashAttention-3 paper measures Triton at about 0.7 of cuDNN.
_TRITON_SPEED = 0.7


class Work(NamedTuple):
    """How a kernel's time differs from that of the platform's best."""

    slowdown: float = 1.0  # of its arithmetic
    moved_bytes: float = 0.0  # between its steps
    launches: float = 0.0


def work(kernel: str, call: Call, target: Target, live_share: float) -> Work:
    """`live_share` is the share of all pairs of a query and a key that the mask leaves."""
    if kernel == "blockwise" and target.platform != "cpu":
        return Work(1.0, *blockwise.traffic(call, live_share))
    if kernel not in ("pallas", "tokamax"):
        return Work()
    slowdown = 1 / _TRITON_SPEED if target.generation >= HOPPER else 1.0
    is_square = call.plain and call.tq == call.tk and call.window == OPEN
    skips = kernel == "pallas" or not call.gradient or is_square
    return Work(slowdown if skips or not live_share else slowdown / live_share)


def scratch_bytes(call: Call, platform: str) -> int:
    """What the op holds while it runs, beyond its operands and results. A GPU counts as a Hopper,
    whose kernels hold the most."""
    if 0 in (call.batch, call.tq, call.tk, call.heads):
        return 0
    return _SCRATCH[choose(call, Target(platform), tried=False).kernel](call)


def _pallas_scratch(call: Call) -> int:
    """Copies where tokens or the head dim need padding."""

    def padded(tokens: int, heads: int, block: int, dim: int) -> int:
        size = round_up(tokens, block) * round_up(dim, 16)
        return heads * size * call.dtype.itemsize * (size > tokens * dim)

    dims, block = (call.dim, call.v_dim), 64 if call.gradient else 128
    q, out = (padded(call.tq, call.heads, block, dim) for dim in dims)
    kv = sum(padded(call.tk, call.kv_heads, 64, dim) for dim in dims)
    lse = call.tq * call.heads * 4 * (1 + bool(call.bias))
    arrays = math.prod(call.mask or [0]) + 4 * math.prod(call.bias or [0])
    arrays *= bool(call.tq % block or call.tk % 64)
    if call.gradient:  # q, dout, K and V; and dq or else dk and dv, as two kernels run in turn
        return call.batch * (q + out + kv + max(q, kv) + 2 * lse) + arrays
    return call.batch * (q + out + kv + lse) + arrays


def _tokamax_scratch(call: Call) -> int:
    """K and V in sorted order, dk and dv for each query head, and the softmax's statistics."""
    kv = call.batch * call.tk * (call.dim + call.v_dim) * call.dtype.itemsize
    copied = call.gradient and (call.heads > call.kv_heads or not call.plain)
    rows = (2 + call.gradient) * call.batch * call.tq * call.heads * 4
    return kv * (call.kv_heads * (not call.plain) + call.heads * copied) + rows


_SCRATCH = {
    "cudnn": cudnn.scratch,
    "pallas": _pallas_scratch,
    "tokamax": _tokamax_scratch,
    "splash": splash.scratch,
    "blockwise": blockwise.scratch,
}
