from autopar.ops.attention import blockwise
from autopar.ops.attention.mask import mask_of
from autopar.ops.primitive import lower
import math
from functools import partial


def run(op, kernel, q, k, v, *rest, scale, causal):
    batch = q.shape[:-3]
    q, k, v, *rest = (x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in (q, k, v, *rest))
    grad = op.endswith("_grad")
    operands, saved = (rest[:-3], rest[-3:]) if grad else (rest, [])
    mask = mask_of(op, operands, q.shape[:1], q.shape[1], k.shape[1])
    results = (kernel.backward if grad else kernel.forward)(
        q, k, v, mask, *saved, scale=scale, causal=causal
    )
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def lower_attention(op, platform, context, *values, **params):
    return lower(partial(run, op, blockwise), context, *values, **params)
