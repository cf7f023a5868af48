"""Checks tokamax's own kernels, behind our adapter, against dense attention.

It is a script, since TRITON_INTERPRET=1 must be set before Triton is imported.
"""

from functools import partial
from types import SimpleNamespace

import jax
import jax_triton
import numpy as np
import triton.language as tl
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter

from autopar import ops
from autopar.ops.attention import kernels as lowering
from autopar.ops.attention import tokamax
from tests.ops import reference
from tests.ops.test_kernels import CU_K, CU_Q, TK, TQ, check, operands


def interpreted(*arguments, kernel, out_type, grid, name, num_stages, num_warps, **constants):
    def run(arguments):
        results = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), out_type)
        arrays = jax.tree.map(np.ascontiguousarray, (*arguments, *jax.tree.leaves(results)))
        free = [name for name in kernel.arg_names if name not in constants]
        pointers = dict(zip(free, jax.tree.map(Pointer, arrays), strict=False))
        kernel[grid](**pointers, **constants)
        return results

    return jax.pure_callback(run, out_type, arguments)


class Pointer(SimpleNamespace):
    def __init__(self, array):
        super().__init__(dtype=array.dtype.name, data_ptr=lambda: array.ctypes.data)


def kernels(plain):
    return [
        lambda *arrays, f=f, **params: f(*arrays, **params, plain=plain)
        for f in (tokamax.forward, tokamax.backward)
    ]


def adapter(kernel, call, target, scale, _):
    options = {key: getattr(call, key) for key in ("causal", "plain", "window", "softcap")}
    return partial(tokamax.backward if call.gradient else tokamax.forward, scale=scale, **options)


def interpret():
    jax_triton.triton_call = interpreted
    # The interpreter would copy torch's tensors to the host and back.
    interpreter.GridExecutor._init_args_hst = lambda self, *arguments: arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    tl.constexpr.__rmod__ = lambda self, other: other % self.value  # which only it lacks


if __name__ == "__main__":
    interpret()
    seen = reference.packed_mask(CU_Q, CU_K, TQ, TK, True)
    qkv = operands(24, np.float32)
    check(kernels(False), qkv, "flash_attn_unpadded", (CU_Q, CU_K), seen, True, 2)

    ids, qkv = np.arange(140, dtype=np.int32).reshape(2, 70) % 3, operands(16, np.float32, 70, 70)
    check(kernels(False), qkv, "flash_attention", [ids], ids[:, :, None] == ids[:, None], False, 1)
    check(kernels(True), qkv, "flash_attention", (), np.tri(70, dtype=bool), True, 1)

    lowering.implementation = adapter
    # The interpreter has no libdevice.
    libdevice.tanh = lambda x: tl.tensor(
        type(x.handle)(np.tanh(x.handle.data), x.handle.dtype), x.type
    )
    qkv[2], mask = operands(32, np.float32, 70, 70)[2], reference.random_mask(2, 1, 70, 70)
    for options in (
        {"window": (9, 2), "segment_ids": ids, "mask": mask},
        {"causal": True, "mask": mask[:, :, :1]},
        {"causal": True, "mask": mask & mask[..., :1]},
    ):
        attends = (partial(f, **options) for f in (ops.flash_attention, reference.dense_attention))
        reference.assert_close(*(reference.with_gradients(f, *qkv) for f in attends))
    attends = ops.flash_attention, reference.dense_attention
    reference.assert_close(*(f(*qkv, softcap=1.5, window=(3, -2)) for f in attends))
