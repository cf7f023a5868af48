"""The reference workload: Qwen2-VL on a mesh equals transformers on one device."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.models.common import vision
from autopar.selftest.decoder import ADAM, with_adam
from tests.models.fixtures import TINY, reference, reference_inputs
from tests.support import make_mesh, sent_bytes

CHECK = {"through": "expand", "op": "flash_attn_unpadded"}
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def abstract_step(preset, rows, seq, patches, **options):
    config = qwen.preset(preset)
    params = jax.eval_shape(lambda: qwen.init(config, jax.random.key(0)))
    args = (
        (params, jax.eval_shape(ADAM.init, params)),
        qwen.abstract_batch(config, rows, seq, patches),
    )
    step = with_adam(lambda params, batch: qwen.loss(config, params, batch, **options))
    return step, args, ((qwen.param_specs(config), None), P("data"))


@pytest.mark.parametrize(
    ("data", "model", "strategy"),
    [(8, 1, "propagate"), (2, 4, "propagate"), (4, 2, "propagate"), (2, 4, "auto")],
)
@pytest.mark.slow
def test_logits_loss_and_gradients_match_the_reference(data, model, strategy):
    config, params = qwen.load(TINY)
    batch, want = qwen.make_batch(config, **reference_inputs(), rows=max(data, 4)), reference()

    def run(fn):
        specs = qwen.param_specs(config) if strategy == "propagate" else None
        mesh = make_mesh(data=data, model=model)
        step = ap.parallelize(fn, mesh, in_specs=(specs, P("data")), strategy=strategy)
        plan, compiled = step.plan(params, batch), step.lower(params, batch).compile(QUICK_COMPILE)
        results = compiled(*jax.device_put((params, batch), plan.in_shardings))
        assert plan.wire_bytes == pytest.approx(sent_bytes(compiled), rel=0.02)
        ap.testing.assert_reaches(plan, "data", **CHECK)
        return jax.device_get(results)

    logits = run(lambda params, batch: qwen.forward(config, params, batch))
    loss, grads = run(jax.value_and_grad(lambda params, batch: qwen.loss(config, params, batch)))

    real = want["attention_mask"] == 1
    np.testing.assert_allclose(np.asarray(logits)[:4, :48][real], want["logits"][real], atol=1e-4)
    np.testing.assert_allclose(loss, want["loss"], rtol=1e-6)
    named = qwen.to_hf(config, jax.device_get(grads))
    names = [name.removeprefix("grad.") for name in want if name.startswith("grad.")]
    assert len(names) == 7
    for name in names:
        np.testing.assert_allclose(named[name], want[f"grad.{name}"], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("preset", "sizes", "shape", "options"),
    [
        ("tiny", (2, 4), (4, 64, 128), {}),
        ("tiny", (4, 2), (8, 64, 128), {"remat": True}),
        ("7b", (8, 4), (8, 64, 64), {"dtype": jnp.bfloat16}),
        ("72b", (32, 8), (256, 4096, 1024), {"remat": True, "dtype": jnp.bfloat16}),
    ],
)
def test_both_axes_pass_through_expand_into_attention(preset, sizes, shape, options):
    step, args, specs = abstract_step(preset, *shape, **options)
    mesh = AbstractMesh(sizes, ("data", "model"))
    plan = ap.parallelize(step, mesh, in_specs=specs, strategy="propagate", donate_argnums=0).plan(
        *args
    )
    assert not plan.fallbacks
    for axis in mesh.axis_names:
        ap.testing.assert_reaches(plan, axis, **CHECK)


@pytest.mark.slow
def test_without_its_rule_the_expand_is_blamed():
    step, args, specs = abstract_step("tiny", 8, 64, 128)
    options = {"in_specs": specs, "strategy": "propagate", "rules": ap.RULES.without("expand")}
    with pytest.warns(ap.AutoparWarning, match="expand at .*vision.py"):
        plan = ap.parallelize(step, make_mesh(data=2, model=4), **options).plan(*args)
    lines = inspect.getsource(vision).splitlines()
    places = "|".join(str(number) for number, line in enumerate(lines, 1) if "ops.expand(" in line)
    for axis in ("data", "model"):
        with pytest.raises(
            AssertionError, match=rf"(?s)expand at \S*vision.py:({places})\b.*missing rule"
        ):
            ap.testing.assert_reaches(plan, axis, **CHECK)
    assert [loss.axis for loss in plan.losses if loss.op == "expand"].count("data") > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("hardware", "call"),
    [("h100", "__cudnn$fmha"), ("v5p", "tpu_custom_call")],
)
def test_the_whole_step_lowers_for_accelerators_with_their_kernels(hardware, call):
    step, args, specs = abstract_step("2b", 8, 1024, 1024, remat=True, dtype=jnp.bfloat16)
    mesh = AbstractMesh((4, 2), ("data", "model"))
    parallel = ap.parallelize(step, mesh, in_specs=specs, hardware=hardware, donate_argnums=0)
    kernels = parallel.plan(*args).kernels
    assert len(kernels) == 4
    assert set(kernels.values()) == {"splash" if hardware == "v5p" else "cudnn"}
    assert parallel.lower(*args).as_text().count(call) >= 4
