"""Arguments that a function changes in place, held to `nnx.jit`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.report.outline import outline
from tests.api.tiny import assert_same
from tests.support import floats, import_nnx

nnx = import_nnx()
X = floats(16, 8)
ADAM = optax.adam(0.05, eps=1e-2)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.drop, self.last = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.again, self.last.kernel = self.first, self.first.kernel
        self.frozen = nnx.Variable(jnp.ones(8))

    def __call__(self, x):
        return self.last(self.again(self.drop(self.norm(self.first(x))))) * self.frozen[...]


def build():
    model = Net()
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), nnx.metrics.Average()


def train(model, optimizer, metric, x):
    loss, grads = nnx.value_and_grad(lambda m: ((m(x) - x) ** 2).mean())(model)
    optimizer.update(model, grads)
    metric.update(values=loss)
    return loss


def arrays(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return [np.asarray(plain(x)) for x in jax.tree.leaves(nnx.state(objects))]


@pytest.fixture(scope="module")
def trained():
    objects, step = build(), nnx.jit(train)
    return [step(*objects, X) for _ in range(3)], arrays(*objects)


@pytest.mark.parametrize("donate", [(), (0, 1, 2)])
def test_a_loop_trains_and_plans_once(mesh, trained, donate, searches, compilations):
    specs = (ap.by_path({"*/kernel/value": P(None, "model")}), None, None, P("data"))
    step, objects = ap.parallelize(train, mesh, specs, donate_argnums=donate), build()
    model, plan = objects[0], step.plan(*objects, X)
    losses = [step(*objects, X)]
    before = model.first.kernel.get_value()
    losses += [step(*objects, X) for _ in range(2)]
    assert_same((losses, arrays(*objects)), trained)
    assert (len(searches), sum("train" in name for name in compilations)) == (1, 1)
    assert before.is_deleted() == bool(donate)
    assert model.again is model.first and model.last.kernel is model.first.kernel
    assert [x.sharding for x in jax.tree.leaves(model)] == jax.tree.leaves(plan.in_shardings[0])
    assert plan.in_shardings[0].last.kernel.get_value().spec == P(None, "model")
    assert plan.out_shardings.spec == P()
    assert "updated/model/norm/mean/value: float32[8]" in "".join(outline(plan._view))


def test_the_compiled_function_updates_too(mesh):
    def count(counter, x):
        counter[...] += x.sum()
        return x * 2

    counter = nnx.Variable(jnp.float32(1))
    lowered = ap.parallelize(count, mesh, (None, P("data"))).lower(counter, X)
    compiled = lowered.compile()
    assert (
        isinstance(lowered, jax.stages.Lowered) and compiled.memory_analysis().output_size_in_bytes
    )
    assert_same((compiled(counter, X), counter[...]), (2 * X, 1 + X.sum()))


def test_attributes_change_come_and_go(mesh):
    class Probe(nnx.Module):
        def __init__(self):
            self.calls, self.spare, self.mode = jnp.zeros(()), nnx.Param(jnp.ones(2)), "train"

    def fn(x, *, probe):
        probe.calls, probe.mode = probe.calls + 1, "eval"
        probe.seen = nnx.Intermediate(x.sum(0))
        probe.renamed = probe.spare
        del probe.spare

    probe = Probe()
    spare = probe.spare
    assert ap.parallelize(fn, mesh, P("data"))(X, probe=probe) is None
    assert_same((probe.calls, probe.seen.get_value()), (np.float32(1), X.sum(0)))
    assert (probe.mode, hasattr(probe, "spare")) == ("eval", False) and probe.renamed is spare
    assert len(jax.tree.leaves(probe)) == 3


def test_a_returned_model_keeps_its_sharing_and_costs_no_second_copy(mesh):
    def decay(model):
        model.first.kernel[...] *= 0.5
        return model

    model = Net()
    wanted, step = np.asarray(model.first.kernel[...]) / 2, ap.parallelize(decay, mesh)
    assert len(jax.tree.leaves(step.trace(model).out_info)) == len(arrays(model))
    copy = step(model)
    assert copy.last.kernel is copy.first.kernel
    assert_same((copy.last.kernel[...], model.last.kernel[...]), (wanted, wanted))


def test_a_state_of_specs_and_an_object_that_is_no_pytree(mesh):
    class Opaque(nnx.Module, pytree=False):
        pass

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    specs = jax.tree.map(lambda x: P(*["data", "model"][: x.ndim]), nnx.state(model))
    step = ap.parallelize(lambda model, x: model(x), mesh, (specs, None))
    assert [
        s.spec for s in jax.tree.leaves(step.plan(model, X).in_shardings[0])
    ] == jax.tree.leaves(specs)
    with pytest.raises(ap.AutoparError, match="Opaque is not a pytree"):
        step(Opaque(), X)


def test_a_write_that_would_be_lost(mesh):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Counter:
        count: jax.Array

    def bump(counter):
        counter.count += 1
        return counter

    assert_same(ap.parallelize(bump, mesh)(Counter(X)).count, X + 1)
    with pytest.warns(ap.AutoparWarning, match=r"writes to a Counter .* at c\.count"):
        ap.parallelize(lambda c: bump(c).count.sum(), mesh).plan(Counter(X))
    with pytest.warns(ap.AutoparWarning, match=r"writes to a dict .* at d\['x'\]"):
        ap.parallelize(lambda d: d.update(x=d["x"] + 1), mesh).plan({"x": X})
