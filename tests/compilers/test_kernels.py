"""Every attention kernel through the real TPU and GPU compilers, which need no device."""

import contextlib
import functools
import os
import re
import subprocess
import sys

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import compat
from autopar.ops.attention import choice, costs, cudnn, primitives
from autopar.ops.attention.call import call_of
from tests.fuzz.random_rings import keys_stay_split_over

pytestmark = [
    pytest.mark.compilers,
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

BF16, F16, F32 = "bfloat16", "float16", "float32"
FUSED, SEPARATE = {"fwd", "dkv"}, {"fwd", "dq", "dkv"}
TRITON = {"flash_forward", "flash_backward_dq", "flash_backward_dkv"}
CUDNN = {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}
TOKAMAX = {"triton_kernel_call"}
STAND_IN = {"cudnn_stand_in_forward", "cudnn_stand_in_backward"}

needs_tokamax = pytest.mark.skipif(sys.version_info < (3, 12), reason="tokamax needs Python 3.12")


@functools.cache
def mesh_of(hardware, devices=1):
    return ap.offline_mesh({"d": devices}, hardware)


def arrays(hardware, *types):
    whole = NamedSharding(mesh_of(hardware), P())
    return [jax.ShapeDtypeStruct(shape, dtype, sharding=whole) for shape, dtype in types]


def dense(q, k, v, ids=None):
    return ap.ops.flash_attention(q, k, v, segment_ids=ids, causal=True)


def packed(q, k, v, bounds):
    return ap.ops.flash_attn_unpadded(q, k, v, bounds, bounds, causal=True)


def with_gradients(attend):
    def run(q, k, v, *mask):
        out, pullback = jax.vjp(lambda *qkv: attend(*qkv, *mask), q, k, v)
        return out, *pullback(out)

    return run


def kernels_in(compiled):
    text = compiled.as_text().replace("fmhaScaleBiasSoftmax", "fmhaSoftmax")
    splash = re.findall(r"%splash_mha_(fwd|dq|dkv)\w*[.\d]* = .*tpu_custom_call", text)
    return set(splash) | {name for name in TRITON | CUDNN | TOKAMAX | STAND_IN if name in text}


def compiled_kernels(hardware, attend, tokens, dim, dtype, *masks):
    q, k = ((2, tokens, 4, dim), dtype), ((2, tokens, 2, dim), dtype)
    operands = arrays(hardware, q, k, k, *[((2, length), "int32") for length in masks])
    return kernels_in(jax.jit(with_gradients(attend)).lower(*operands).compile())


@pytest.mark.parametrize(
    ("hardware", "dim", "dtype"),
    [("v5e", dim, dtype) for dim in (64, 80, 128, 256) for dtype in (BF16, F32)]
    + [(tpu, *head) for tpu in ("v6e", "v5p") for head in ((80, BF16), (128, BF16), (256, F32))],
)
def test_splashs_largest_blocks_fit_with_segments_and_causality(hardware, dim, dtype):
    assert compiled_kernels(hardware, packed, 4096, dim, dtype, 9) == FUSED


@pytest.mark.parametrize(
    ("hardware", "tokens", "dim", "dtype", "kernels"),
    [
        ("v5e", 2**17, 128, BF16, SEPARATE),
        ("v6e", 2**14, 256, F32, SEPARATE),
        ("v5e", 2100, 72, BF16, FUSED),
        ("v6e", 5, 8, F32, FUSED),
        ("a100", 2100, 80, BF16, TRITON),
        ("h100", 4096, 128, F32, TRITON),
        ("h100", 5, 8, F16, CUDNN),
    ],
)
def test_long_short_and_uneven_rows(hardware, tokens, dim, dtype, kernels):
    assert compiled_kernels(hardware, dense, tokens, dim, dtype, tokens) == kernels


WINDOW, SQUARE = {"window": (255, 0)}, (2, 1, 1024, 1024)


@pytest.mark.parametrize(
    ("hardware", "dims", "options", "kernels"),
    [
        ("h100", (128, 128), WINDOW, CUDNN),
        ("h100", (256, 256), WINDOW, CUDNN),
        ("h100", (192, 128), {"causal": True}, CUDNN),
        ("h100", (64, 64), {"mask": SQUARE}, CUDNN),
        ("h100", (64, 64), {"mask": (2, 1, 1, 1024)}, CUDNN),
        ("h100", (128, 128), {"causal": True, "mask": (2, 1, 1, 1024)}, TRITON),
        ("h100", (256, 256), WINDOW | {"softcap": 50}, TRITON),
        ("h100", (128, 128), {"bias": SQUARE, "mask": (1, 4, 1024, 1)}, TRITON),
        pytest.param(
            "h100",
            (32, 16),
            WINDOW | {"mask": SQUARE, "kernel": "tokamax"},
            TOKAMAX,
            marks=needs_tokamax,
        ),
        ("v5e", (192, 128), WINDOW | {"softcap": 50}, FUSED),
    ],
)
def test_each_option_gets_a_fused_kernel(hardware, dims, options, kernels):
    types = {"mask": "bool", "bias": F32}
    given = {
        key: arrays(hardware, (options[key], types[key]))[0] for key in types if key in options
    }
    q, v = (((2, 1024, 4, dims[0]), BF16), ((2, 1024, 2, dims[1]), BF16))
    qkv = arrays(hardware, q, ((2, 1024, 2, dims[0]), BF16), v)
    run = with_gradients(lambda q, k, v, x: ap.ops.flash_attention(q, k, v, **options | x))
    assert kernels_in(jax.jit(run).lower(*qkv, given).compile()) == kernels


@pytest.mark.parametrize("hardware", ["v5e", "v6e", "h100"])
def test_blockwise_takes_what_the_others_do_not(hardware):
    with pytest.warns(ap.AutoparWarning, match="blockwise"):
        assert not compiled_kernels(hardware, packed, 1000, 264, F16, 9)


@pytest.mark.parametrize(
    ("hardware", "name", "kernels"),
    [
        ("v5e", "splash in a ring", FUSED),
        ("h100", "cudnn in a ring", CUDNN),
    ],
)
def test_a_causal_ring_compiles_to_the_kernel_that_its_plan_names(hardware, name, kernels):
    x, tokens = jax.ShapeDtypeStruct((1, 4096, 1, 128), BF16), P(None, "d")
    step = ap.parallelize(
        with_gradients(dense), mesh_of(hardware, 4), tokens, rules=keys_stay_split_over(("d",))
    )
    assert set(step.plan(x, x, x).kernels.values()) == {name}
    assert kernels_in(step.lower(x, x, x).compile()) == kernels


@needs_tokamax
def test_on_blackwell_wide_heads_get_their_gradient_from_tokamax():
    kernels = compiled_kernels("b200", dense, 256, 192, BF16)
    assert kernels == {"__cudnn$fmhaSoftmax"} | TOKAMAX


@needs_tokamax
def test_without_pallas_float32_gets_tokamax(monkeypatch):
    monkeypatch.setattr(compat, "PALLAS_HAS_TRITON", False)
    assert compiled_kernels("h100", dense, 128, 16, F32, 128) == TOKAMAX


@needs_tokamax
def test_tokamaxs_values_and_gradients_in_tritons_interpreter():
    script = [sys.executable, "-m", "tests.compilers.interpreted_tokamax"]
    subprocess.run(script, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_kernel_that_lowers_and_does_not_compile_gives_way(monkeypatch):
    monkeypatch.setattr(cudnn, "refusal", lambda *_: None)  # so Blackwell is asked for wide heads
    monkeypatch.setattr(choice, "why_no_tokamax", lambda _: "no tokamax")
    with pytest.warns(ap.AutoparWarning, match="blockwise.*cudnn kernel fails.*JaxRuntimeError"):
        assert compiled_kernels("b200", dense, 256, 136, BF16) == {"__cudnn$fmhaSoftmax"}


def test_a_compiler_without_cudnn_holds_the_same_memory(monkeypatch):
    def held():
        q, k = ((1, 8192, 28, 128), BF16), ((1, 8192, 4, 128), BF16)
        operands = arrays("h100", q, k, k, ((1, 8192), "int32"))
        compiled = jax.jit(with_gradients(dense)).lower(*operands).compile()
        return kernels_in(compiled), compiled.memory_analysis().temp_size_in_bytes

    kernels, real = held()
    monkeypatch.setattr(choice, "_lacks_cudnn", lambda _: True)
    assert (kernels, *held()) == (CUDNN, STAND_IN, pytest.approx(real, rel=0.02))


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("hardware", "shape", "dtype", "segments"),
    [
        pytest.param("v6e", (8, 4096, 32, 128), BF16, False, id="splash"),
        pytest.param("v5p", (2, 8192, 64, 128), BF16, True, id="splash-by-rows"),
        pytest.param("v5e", (8, 4096, 32, 128), F16, True, id="blockwise"),
        pytest.param("h100", (8, 4000, 16, 80), F32, True, id="pallas"),
        pytest.param("h100", (2, 4096, 32, 72), BF16, True, id="cudnn"),
    ],
)
def test_scratch_is_near_the_compilers_temporaries(hardware, shape, dtype, segments, gradient):
    q, k = (shape, dtype), ((*shape[:2], 8, shape[3]), dtype)
    saved = [q, (shape[:3], F32), q] * gradient
    operands = arrays(hardware, q, k, k, *[(shape[:2], "int32")] * segments, *saved)
    op = primitives.flash_attention_grad_p if gradient else primitives.flash_attention_p
    with pytest.warns(ap.AutoparWarning) if dtype == F16 else contextlib.nullcontext():
        lowered = jax.jit(functools.partial(op.bind, scale=0.1, causal=True)).lower(*operands)
    held = lowered.compile().memory_analysis().temp_size_in_bytes
    platform = ap.Hardware.preset(hardware).platform
    assert costs.scratch_bytes(
        call_of(op.name, operands, {"causal": True}), platform
    ) / held == pytest.approx(1, 0.25)
