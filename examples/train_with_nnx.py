"""Trains a Flax NNX model, on one host or many. Run it again to resume.

JAX_NUM_CPU_DEVICES=8 python examples/train_with_nnx.py OUT STEPS
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap
from autopar import training

BATCH, WIDTH, HIDDEN = 64, 32, 512
adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def build():
    rngs = nnx.Rngs(0)
    up, down = nnx.Linear(WIDTH, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, WIDTH, rngs=rngs)
    model = nnx.Sequential(up, nnx.relu, nnx.Dropout(0.1, rngs=rngs), down)
    return model, nnx.Optimizer(model, adamw, wrt=nnx.Param)


def init():
    return nnx.state(build())


def train_step(state, x):
    model, optimizer = nnx.merge(graph, state, copy=True)
    loss, grads = nnx.value_and_grad(lambda m: optax.squared_error(m(x), abs(x)).mean())(model)
    optimizer.update(model, grads)
    return nnx.state((model, optimizer)), loss


training.join_hosts()
mesh = training.make_mesh({"data": jax.process_count(), "model": jax.local_device_count()})
step = ap.parallelize(train_step, mesh, in_specs=(None, jax.P("data")), donate_argnums=0)
graph, shapes = nnx.graphdef(nnx.eval_shape(build)), jax.eval_shape(init)
layout, by_rows = step.plan(shapes, jax.ShapeDtypeStruct((BATCH, WIDTH), "float32")).in_shardings

checkpoints, steps = training.Checkpoints(sys.argv[1]), int(sys.argv[2])
done = checkpoints.latest() or 0
state = checkpoints.restore(done, shapes, layout) if done else jax.jit(init, out_shardings=layout)()
with training.stop_signals() as asked_to_stop:
    for number in range(done + 1, steps + 1):
        rows = training.own_rows(by_rows, BATCH)  # each a function of the step and the row
        own = np.float32([np.random.default_rng([number, row]).normal(size=WIDTH) for row in rows])
        state, loss = step(state, training.from_own_rows(by_rows, BATCH, own))
        print(f"step {number} loss {float(loss):.6f}")
        if (stop := asked_to_stop()) or number % 100 == 0 or number == steps:
            checkpoints.save(number, state)
        if stop:
            break
