"""What an offline compile has in place of cuDNN, which XLA compiles only for a GPU at hand.

Each call takes and makes the arrays that cuDNN's would, its workspace included. So the program
around it, its schedule and its memory are those of a live GPU. It cannot run.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
from jax import Array

from autopar.ops.attention import cudnn
from autopar.ops.attention.call import Call
from autopar.ops.attention.packing import Runs


class StandIn(NamedTuple):
    call: Call

    def forward(
        self, qkv: Sequence[Array], runs: Sequence[Runs], causal: bool, **keep: Array
    ) -> Any:
        batch, tokens, heads, _ = qkv[0].shape
        lse = jax.ShapeDtypeStruct((batch * cudnn.slots(self.call), heads, tokens), "float32")
        out = jax.ShapeDtypeStruct((batch, tokens, heads, self.call.v_dim), self.call.dtype)
        return self._call("forward", [out, lse], qkv, runs, **keep)

    def backward(
        self, qkv: Sequence[Array], runs: Sequence[Runs], causal: bool, *saved: Array, **keep: Array
    ) -> Any:
        return self._call("backward", qkv, qkv, saved, runs, **keep)

    def _call(self, name: str, results: Sequence[Any], *operands: Any, **keep: Array) -> Any:
        bias = [x.astype(self.call.dtype) for x in keep.values()]
        workspace = jax.ShapeDtypeStruct((cudnn.workspace(self.call) // 1024, 1024), "uint8")
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*results, workspace)]
        call = jax.ffi.ffi_call(_registered(name), types, custom_call_api_version=2)
        return call(*jax.tree.leaves(operands), *bias)[:-1]


@cache
def _registered(name: str) -> str:
    """XLA compiles only a call whose function it knows. If this one is ever run, it aborts."""
    target = f"cudnn_stand_in_{name}"
    abort = jax.ffi.pycapsule(ctypes.CDLL(None).abort)
    jax.ffi.register_ffi_target(target, abort, platform="CUDA", api_version=0)
    return target
