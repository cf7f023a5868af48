"""Collectives behind compute: the compilers' flags, and what the schedule does for it."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar.cost import flags

HIDING = "xla_gpu_enable_latency_hiding_scheduler"


def options_on(mesh, **options):
    return ap.parallelize(jnp.sum, mesh, **options).plan(jnp.ones(8)).compiler_options


def test_a_plan_lists_its_chips_flags_under_the_callers_own():
    mesh = AbstractMesh((8,), ("d",))
    plan = ap.parallelize(jnp.sum, mesh, hardware="h100").plan(jnp.ones(8))
    assert plan.summary()["compiler_options"][HIDING] is True
    assert HIDING in plan.explain()
    assert options_on(mesh, hardware="h100", compiler_options={HIDING: False})[HIDING] is False
    fused = "xla_tpu_enable_async_collective_fusion"
    assert fused in options_on(mesh, hardware="v5e")
    assert fused not in options_on(mesh, hardware="v6e")


def test_a_flag_in_the_environment_is_not_overridden(monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", f"--{HIDING}=false")
    assert HIDING not in options_on(AbstractMesh((8,), ("d",)), hardware="h100")


def test_stand_ins_get_no_flags():
    assert options_on(jax.make_mesh((8,), ("d",)), hardware="v5e") == {}


def test_a_flag_that_the_compiler_refuses_is_dropped_with_a_warning(monkeypatch):
    monkeypatch.setitem(flags._BY_PLATFORM, "cpu", {"xla_no_such_flag": True, HIDING: True})
    step = ap.parallelize(jnp.sum, jax.make_mesh((8,), ("d",)))
    with pytest.warns(ap.AutoparWarning, match="refuses xla_no_such_flag, so"):
        assert jax.jit(lambda x: step(x) + 1)(jnp.ones(8)) == 9
    assert step.plan(jnp.ones(8)).compiler_options == {HIDING: True}
    assert step(jnp.ones(8)) == 8
