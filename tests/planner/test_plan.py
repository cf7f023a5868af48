"""How much work the planner does, in counts, and what it must never lose by doing less."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar.planner import evaluation
from autopar.schedule import verifier
from autopar.transforms.tiling.loops import Loops
from benchmarks.scanned import Scanned, train_step
from tests.planner.limited import array, mlp
from tests.transforms.mixtures import Mixture, weights


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


def plan(fn, args, sizes, **options):
    mesh = AbstractMesh(sizes, tuple("abc"[: len(sizes)]))
    return ap.parallelize(fn, mesh, hardware="h100", **options).plan(*args)


def test_a_tight_limit_takes_few_evaluations_and_only_the_winner_is_verified(monkeypatch):
    monkeypatch.delenv("AUTOPAR_VERIFY_ALL")
    priced = counted(monkeypatch, evaluation, "Solution")
    verified = counted(monkeypatch, verifier, "_Verifier")
    model = Scanned(80, 8192, 28672, 64, 8, 128256, batch=64, seq=8192)
    found = plan(train_step(), model.abstract_arguments(), (8, 8), donate_argnums=0)
    assert found.recomputed and len(priced) <= 6 and len(verified) == 1


def test_chunks_that_fail_in_one_layer_are_not_tried_in_the_others(monkeypatch):
    def tries(layers):
        def loss(ws, x):
            for w in ws:
                scores = jnp.tanh((x @ w) @ x.T)
                x = x + jnp.sort(jnp.sort(scores, 0), 1) @ x
            return x.sum()

        calls = counted(monkeypatch, Loops, "around")
        args = [array(64, 64)] * layers, array(4096, 64)
        with pytest.raises(ap.AutoparError, match="No plan fits"):
            plan(loss, args, (2,), memory_limit="20MB")
        return len(calls)

    assert 0 < tries(12) == tries(4)


@pytest.mark.parametrize(
    ("fn", "args", "limit"),
    [
        (jax.grad(mlp), ([(array(8192, 8192),) * 2] * 3, array(2**19, 8192)), "3GB"),
        (Mixture(), (weights(64, 1024, 1024), array(2**20, 1024)), None),
    ],
)
def test_a_finer_mesh_is_no_worse(fn, args, limit):
    def seconds(*sizes):
        return plan(fn, args, sizes, memory_limit=limit).step_seconds

    assert seconds(4, 2, 8) <= 1.001 * min(seconds(8, 8), seconds(4, 16))
