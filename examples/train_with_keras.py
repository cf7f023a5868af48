"""Trains keras-hub's Llama, unedited, to count, on one host or many. Run it again to resume.

pip install "keras<3.16" regex && pip install --no-deps keras-hub==0.32.0  # without TensorFlow
KERAS_BACKEND=jax JAX_NUM_CPU_DEVICES=8 python examples/train_with_keras.py OUT STEPS
"""

import sys

import jax
import keras
import numpy as np
import optax
from keras_hub.models import LlamaBackbone, LlamaCausalLM

import autopar as ap
from autopar import training

BATCH, TOKENS, VOCABULARY = 8, 128, 64
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def build():
    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 1, "hidden_dim": 64, "intermediate_dim": 128}
    backbone = LlamaBackbone(VOCABULARY, num_query_heads=4, num_key_value_heads=2, **sizes)
    return LlamaCausalLM(backbone, compile=False)


def init():
    weights = [variable.value for variable in build().trainable_variables]
    return weights, optimizer.init(weights)


def loss_fn(weights, tokens):
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((BATCH, TOKENS), bool)}
    logits, _ = model.stateless_call(weights, [], inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(state, tokens):
    weights, opt_state = state
    loss, grads = jax.value_and_grad(loss_fn)(weights, tokens)
    updates, opt_state = optimizer.update(grads, opt_state, weights)
    return (optax.apply_updates(weights, updates), opt_state), loss


training.join_hosts()
mesh = training.make_mesh({"data": jax.process_count(), "model": jax.local_device_count()})
step = ap.parallelize(train_step, mesh, in_specs=(None, jax.P("data")), donate_argnums=0)
with keras.StatelessScope(initialize_variables=False):  # no device has to hold all the weights
    model = build()
shapes, batch = jax.eval_shape(init), jax.ShapeDtypeStruct((BATCH, TOKENS + 1), "int32")
layout, by_rows = step.plan(shapes, batch).in_shardings

checkpoints, steps = training.Checkpoints(sys.argv[1]), int(sys.argv[2])
done = checkpoints.latest() or 0
state = checkpoints.restore(done, shapes, layout) if done else jax.jit(init, out_shardings=layout)()
with training.stop_signals() as asked_to_stop:
    for number in range(done + 1, steps + 1):
        rows = training.own_rows(by_rows, BATCH)  # each a function of the step and the row
        own = np.int32([np.arange(TOKENS + 1) + number + 7 * row for row in rows]) % VOCABULARY
        state, loss = step(state, training.from_own_rows(by_rows, BATCH, own))
        print(f"step {number} loss {float(loss):.6f}")
        if (stop := asked_to_stop()) or number % 100 == 0 or number == steps:
            checkpoints.save(number, state)
        if stop:
            break
