"""Each family on a mesh equals transformers on one device."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import models
from autopar.models.common.checkpoints.hf_config import config_from_hf
from tests.models import families
from tests.models.test_configs import PUBLISHED
from tests.support import make_mesh

pytestmark = pytest.mark.slow
CHECK = {"through": "expand", "op": "flash_attn_unpadded"}


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("llama", "propagate"),
        ("qwen2", "auto"),
        ("qwen3", "propagate"),
        ("qwen2_5_vl", "propagate"),
        ("qwen2_5_vl", "auto"),
        ("qwen3_vl", "propagate"),
        ("qwen3_moe", "propagate"),
        ("qwen3_vl_moe", "auto"),
    ],
)
def test_logits_loss_and_gradients_match_the_reference(name, strategy):
    config, params = families.load(name)
    shape, apart = {"rows": 4, "sizes": families.sizes(name)}, families.examples(name)
    batch = models.make_batch(config, **families.inputs(name), **shape)
    specs = models.param_specs(config, fsdp="data") if strategy == "propagate" else None
    step = ap.parallelize(
        functools.partial(families.everything, config),
        make_mesh(data=4, model=2),
        in_specs=(specs, P("data")),
        strategy=strategy,
        compiler_options={"xla_backend_optimization_level": 0},
    )
    logits, *rest = step(params, batch)
    families.assert_matches_reference(name, logits, *rest)
    _, *rest = step(params, models.pack(config, [apart[:2], apart[2:]], **shape))
    families.assert_matches_reference(name, logits, *rest)
    plan = step.plan(params, batch)
    assert not plan.fallbacks
    if config.vision:
        ap.testing.assert_reaches(plan, "data", **CHECK)


@pytest.mark.parametrize("name", ["Qwen2.5-VL-7B", "Qwen3-VL-4B"])
def test_both_axes_reach_the_attention_of_a_published_tower(name):
    config = config_from_hf(PUBLISHED[name])
    params = jax.eval_shape(lambda: models.init(config, jax.random.key(0)))
    loss = functools.partial(models.loss, config, remat=True, dtype=jnp.bfloat16)
    mesh, specs = AbstractMesh((8, 4), ("data", "model")), models.param_specs(config)
    step = ap.parallelize(jax.grad(loss), mesh, in_specs=(specs, P("data")), strategy="propagate")
    plan = step.plan(params, models.abstract_batch(config, 8, 2048, 4096))
    assert not plan.fallbacks
    for axis in mesh.axis_names:
        ap.testing.assert_reaches(plan, axis, **CHECK)


def test_the_batch_reaches_the_attention_of_a_published_mixture_of_experts():
    config = models.qwen3_moe.preset("qwen3-vl-30b-a3b")
    params = jax.eval_shape(lambda: models.init(config, jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(params["text"])) == pytest.approx(30.5e9, rel=0.002)
    loss = functools.partial(models.loss, config, dtype=jnp.bfloat16)
    step = ap.parallelize(jax.grad(loss), AbstractMesh((8,), ("data",)), (None, P("data")))
    plan = step.plan(params, models.abstract_batch(config, 8, 4096))
    assert not plan.fallbacks
    ap.testing.assert_reaches(plan, "data", **CHECK)
