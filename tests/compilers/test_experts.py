"""Grouped matmuls, ragged all-to-alls and 1F1B through the real GPU compiler."""

import os
import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiled.comparison import compare
from autopar.ops.grouped import choice
from benchmarks import scanned
from tests.compilers.test_kernels import needs_tokamax
from tests.planner.limited import array
from tests.transforms import mixtures

pytestmark = [pytest.mark.compilers, needs_tokamax]


def compiled(hardware, dtype, k=256):
    def both(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, *pull_back(y)

    step = ap.parallelize(both, ap.offline_mesh({"d": 1}, hardware))
    args = array(1024, k, dtype=dtype), array(16, k, 384, dtype=dtype), array(16, dtype="int32")
    return step.lower(*args).compile().as_text(), step.plan(*args)


@pytest.mark.parametrize(
    ("hardware", "dtype", "k", "mosaic"),
    [
        ("h100", "bfloat16", 256, 2),
        ("h100", "bfloat16", 200, 0),
        ("h100", "float32", 256, 0),
        ("a100", "bfloat16", 256, 0),
        ("b200", "float16", 256, 0),
    ],
)
def test_a_ragged_dot_and_its_gradients_are_three_kernels(hardware, dtype, k, mosaic):
    hlo, plan = compiled(hardware, dtype, k)
    kernels = Counter(re.findall(r'custom_call_target="(mosaic|triton)', hlo))
    assert (kernels["mosaic"], kernels["triton"], " while(" in hlo) == (mosaic, 3 - mosaic, False)
    assert all(("(mosaic " in name) != bool(mosaic) for name in plan.kernels.values())


def test_without_tokamax_it_says_that_it_loops_and_is_priced_so(monkeypatch):
    _, quick = compiled("h100", "bfloat16")
    monkeypatch.setattr(choice, "why_no_tokamax", lambda _: "no tokamax")
    with pytest.warns(ap.AutoparWarning, match="slow loop.*no tokamax"):
        hlo, slow = compiled("h100", "bfloat16", 320)
    assert " while(" in hlo and slow.step_seconds > 10 * quick.step_seconds
    assert [finding.kind for finding in slow.findings] == ["grouped matmul"]


def test_the_triton_kernels_give_the_right_values_in_tritons_interpreter():
    script = [sys.executable, "-m", "tests.compilers.interpreted_grouped"]
    subprocess.run(script, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_split_experts_exchange_ragged_rows_and_hold_what_is_forecast():
    sizes = {"router": (1024, 32), "up": (32, 1024, 8192), "down": (32, 8192, 1024), "skew": (32,)}
    layers = {name: array(4, *shape, dtype="bfloat16") for name, shape in sizes.items()}
    specs = {name: P(None, "e") if name in ("up", "down") else P() for name in sizes}

    def loss(layers, x):
        return jnp.sum(mixtures.scanned(mixtures.Mixture())(layers, x).astype(jnp.float32) ** 2)

    mesh, args = ap.offline_mesh({"e": 8}, "h100"), (layers, array(16384, 1024, dtype="bfloat16"))
    step = ap.parallelize(jax.grad(loss), mesh, (specs, P("e")), out_specs=specs)
    result = compare(step, args)
    assert "expert-parallel" in result.plan.strategy_name
    assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)
    assert result.plan.wire_bytes == pytest.approx(result.summary()["wire_bytes"], rel=0.05)


def test_1f1b_holds_what_is_forecast_whatever_the_count_of_micro_batches():
    def held(count):
        model = scanned.Scanned(8, 1024, 4096, vocab=4096, batch=count, seq=2048)
        mesh, pipeline = (
            ap.offline_mesh({"stage": 4}, "h100"),
            ap.Pipeline("stage", count, 1, "1f1b"),
        )
        step = ap.parallelize(scanned.train_step(), mesh, pipeline=pipeline, donate_argnums=0)
        result = compare(step, model.abstract_arguments())
        assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)
        return result.peak_bytes

    assert held(32) < 1.3 * held(8)
