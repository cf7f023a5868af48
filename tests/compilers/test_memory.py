"""Small programs on which XLA for GPUs is apt to hold more than their schedules show."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiled.comparison import compare
from tests.cost import decoding
from tests.planner.limited import array
from tests.transforms.mixtures import Mixture, scanned

pytestmark = pytest.mark.compilers


def head(table, x, labels):
    """As our models have it: float32 logits from bfloat16 operands."""
    logits = jnp.einsum("bsm,vm->bsv", x, table, preferred_element_type=jnp.float32)
    is_label = jnp.arange(len(table)) == labels[..., None]
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(-1)
    return losses.mean(), losses


@pytest.mark.parametrize("triton", [True, False])
def test_logits_are_forecast_when_their_losses_are_gathered_along_the_sequence(triton):
    half, specs = jnp.bfloat16, (P("data"), P(None, "model"), P(None, "model"))
    args = array(65536, 2048, dtype=half), array(8, 4096, 2048, dtype=half)
    step = ap.parallelize(
        jax.value_and_grad(head, (0, 1), has_aux=True),
        ap.offline_mesh({"data": 2, "model": 4}, "h100"),
        in_specs=specs,
        out_specs=(P(), specs[:2]),
        strategy="propagate",
        compiler_options={"xla_gpu_enable_triton_gemm": triton},
    )
    result = compare(step, (*args, array(8, 4096, dtype=jnp.int32)))
    assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)


def test_experts_are_forecast_when_each_device_has_several_blocks_of_tokens():
    sizes = {"router": (1024, 32), "up": (32, 1024, 2048), "down": (32, 2048, 1024)}
    sizes |= {"skew": (32,), "bias": (32, 2048)}
    weights = {name: array(4, *shape, dtype=jnp.bfloat16) for name, shape in sizes.items()}
    layers, specs = scanned(Mixture()), {name: P() for name in sizes}
    specs |= {"up": P(None, "data", None, "model"), "down": P(None, "data", "model")}
    step = ap.parallelize(
        jax.value_and_grad(lambda p, x: jnp.sum(layers(p, x).astype(jnp.float32) ** 2)),
        ap.offline_mesh({"data": 4, "model": 2}, "h100"),
        in_specs=(specs, P(("data", "model"))),
        out_specs=(P(), specs),
    )
    result = compare(step, (weights, array(32768, 1024, dtype=jnp.bfloat16)))
    assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)


def test_a_default_plan_that_compiles_too_large_gives_way_to_one_that_fits():
    """With the mean loss unused, XLA makes the losses and the logits' gradient in one kernel,
    which cannot write over the logits. The forecast does not know that."""
    half, mesh = jnp.bfloat16, ap.offline_mesh({"data": 8}, "h100")
    args = array(32768, 512, dtype=half), array(64, 1024, 512, dtype=half)
    args += (array(64, 1024, dtype=jnp.int32),)
    hardware = dataclasses.replace(ap.Hardware.preset("h100"), memory_bytes=1.8 * 2**30)
    step = ap.parallelize(jax.grad(head, (0, 1), has_aux=True), mesh, hardware=hardware)
    first = step.plan(*args)
    held = step.lower(*args).compile().memory_analysis().peak_memory_in_bytes
    assert held <= hardware.memory_bytes and step.plan(*args).peak_bytes < first.peak_bytes


@pytest.mark.parametrize("donated", [(), 0])
@pytest.mark.parametrize("name", ["stack", "loop"])
def test_a_cache_that_every_layer_updates(name, donated):
    fn, cache = decoding.STEPS[name]
    step = ap.parallelize(fn, ap.offline_mesh({"d": 8}, "h100"), donate_argnums=donated)
    result = compare(step, (cache, decoding.ROW, decoding.POSITION))
    assert result.plan.peak_bytes == pytest.approx(result.peak_bytes, rel=0.1)
