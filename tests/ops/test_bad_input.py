import jax
import numpy as np
import pytest

from autopar import AutoparError, ops

X, Q, K, CU = (
    np.ones((2, 3), "f"),
    np.ones((2, 6, 4, 8), "f"),
    np.ones((2, 6, 2, 8), "f"),
    [0, 2, 6],
)


def merge(params=X, batch=X, loss=lambda w, x: w.sum(), steps=2):
    return ops.grad_merge(loss, steps)(params, batch)


BAD = {
    "size for each of its 2 dimensions": lambda: ops.expand(X, (3,)),
    "new leading dimension": lambda: ops.expand(X, (-1, 2, 3)),
    "dimension 1 of size 3 cannot become 4": lambda: ops.expand(X, (2, 4)),
    "cannot become -2": lambda: ops.expand(X[:1], (-2, 3)),
    "shape must be a sequence": lambda: ops.expand(X, 3),
    "each size in shape must be a Python int": lambda: ops.expand(X, (2.0, 3)),
    "x must be an array, not NoneType": lambda: ops.expand(None, (1,)),
    "k is 4, but must be from 0 to 3": lambda: ops.topk(X, 4),
    "k is -1": lambda: ops.topk(X, -1),
    "make it static": lambda: jax.jit(ops.topk)(X, 1),
    "largest must be True or False": lambda: ops.topk(X, 1, largest="no"),
    "complex64, which has no order": lambda: ops.topk(X * 1j, 1),
    "log_softmax: axis 2 is out of range": lambda: ops.log_softmax(X, 2),
    "cummin: axis -3 is out of range": lambda: ops.cummin(X, -3),
    "'int32' or 'int64', not 'float32'": lambda: ops.cummax(X, dtype="float32"),
    "tokens, heads, dim": lambda: ops.flash_attention(X, X, X),
    "v shaped like k": lambda: ops.flash_attention(Q, K, Q),
    "share their batch dimensions": lambda: ops.flash_attention(Q[:1], K, K),
    "2 query heads must be a multiple of the 4": lambda: ops.flash_attention(K, Q, Q),
    "one floating-point type": lambda: ops.flash_attention(Q.astype("float16"), K, K),
    "scale must be a finite": lambda: ops.flash_attention(Q, K, K, scale=np.inf),
    "multiply q by it": lambda: jax.jit(ops.flash_attention)(Q, K, K, scale=1.0),
    "causal must be True or False": lambda: ops.flash_attention(Q, K, K, causal=None),
    "window must be a pair": lambda: ops.flash_attention(Q, K, K, window=4),
    "For an open side, pass None": lambda: ops.flash_attention(Q, K, K, window=(-1, -1)),
    "side of window must be a Python int": lambda: ops.flash_attention(Q, K, K, window=(1.5, 0)),
    "softcap must be a finite": lambda: ops.flash_attention(Q, K, K, softcap=0),
    "one float for each of the 4": lambda: ops.flash_attention(Q, K, K, sinks=np.zeros(2)),
    "A mask holds bools": lambda: ops.flash_attention(Q, K, K, mask=np.ones(6, int)),
    "bias is bool": lambda: ops.flash_attention(Q, K, K, bias=np.ones(6, bool)),
    "does not broadcast to": lambda: ops.flash_attention(Q, K, K, bias=np.ones((2, 6))),
    "segment_ids must hold integers": lambda: ops.flash_attention(Q, K, K, segment_ids=X),
    "segment_ids has 3 tokens, q 6": lambda: ops.flash_attention(Q, K, K, segment_ids=CU),
    "must lie between": lambda: ops.flash_attention(Q, K, K, segment_ids=np.arange(6) << 32),
    "broadcast to q's batch": lambda: ops.flash_attn_unpadded(Q, K, K, [CU] * 3, CU),
    "2 segments and cu_seqlens_k has 1": lambda: ops.flash_attn_unpadded(Q, K, K, CU, [0, 6]),
    "cu_seqlens_q must rise": lambda: ops.flash_attn_unpadded(Q, K, K, [0, 4, 2], CU),
    "at most the 6 tokens": lambda: ops.flash_attn_unpadded(Q, K, K, CU, [0, 2, 7]),
    "steps must be 1 or more": lambda: merge(steps=0),
    "loss_fn must be a function": lambda: merge(loss=3),
    "2 rows of batch do not make 3": lambda: merge(steps=3),
    r"batch\['b'\] has shape \(3, 2\), and": lambda: merge(batch={"a": X, "b": X.T}),
    r"batch\[0\] has shape \(\)": lambda: merge(batch=[1.0, X]),
    "holds no array": lambda: merge(batch={}),
    r"params\['n'\] is int32": lambda: merge(params={"n": 1}),
    r"one float scalar, not float32\[2,3\]": lambda: merge(loss=lambda w, x: w),
    "one float scalar, not tuple": lambda: merge(loss=lambda w, x: (w.sum(), x)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_says_what_is_wrong(message):
    with pytest.raises(AutoparError, match=message):
        BAD[message]()
