"""Trains a model of your own, on one host or many. Run it again to resume.

JAX_NUM_CPU_DEVICES=8 python examples/train_with_optax.py OUT STEPS
"""

import sys

import jax
import numpy as np
import optax

import autopar as ap
from autopar import training

BATCH, WIDTH, HIDDEN = 64, 32, 512
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def init():
    up, down, key = jax.random.split(jax.random.key(0), 3)
    draw = jax.nn.initializers.lecun_normal()
    params = {"up": draw(up, (WIDTH, HIDDEN)), "down": draw(down, (HIDDEN, WIDTH))}
    return params, optimizer.init(params), key


def loss_fn(params, x, key):
    hidden = jax.nn.relu(x @ params["up"])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9  # dropout
    return optax.squared_error(hidden @ params["down"], abs(x)).mean()


def train_step(state, x):
    params, opt_state, key = state
    key, dropout = jax.random.split(key)
    loss, grads = jax.value_and_grad(loss_fn)(params, x, dropout)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state, key), loss


training.join_hosts()
mesh = training.make_mesh({"data": jax.process_count(), "model": jax.local_device_count()})
step = ap.parallelize(train_step, mesh, in_specs=(None, jax.P("data")), donate_argnums=0)
shapes = jax.eval_shape(init)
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
