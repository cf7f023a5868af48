"""One step of fine-tuning, written for one device."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from autopar import ops
from autopar.models import qwen2_vl as qwen
from autopar.training.job import Job, compute_type

Tree = dict[str, Any]


class Recipe:
    """AdamW over float32 weights. A state is `{"params": ..., "optimizer": ..., "step": ...}`."""

    def __init__(self, config: qwen.Config, job: Job) -> None:
        self.config, self.job, self.dtype = config, job, compute_type(job.dtype)
        # Adam's best rate falls with the width: 1e-3 for the tiny model, and 1.8e-5 for 7B.
        self.peak_rate = 0.064 / config.text.hidden_size if job.lr is None else job.lr
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(job.clip),
            optax.adamw(self.rate, b2=0.95, weight_decay=job.weight_decay, mask=_matrices),
        )

    @classmethod
    def without_files(cls, config: qwen.Config, **options: Any) -> "Recipe":
        """The step of a run with these options of `Job`, where no run is to be made."""
        return cls(config, Job(model="", data="", out="", steps=1, **options))

    def rate(self, done: Any) -> jax.Array:
        """It does not depend on `steps`, so a run that is extended equals one that was longer."""
        warmup, end = self.job.warmup, self.job.decay_steps
        rate: jax.Array = self.peak_rate * jnp.minimum((done + 1) / max(warmup, 1), 1)
        if end is None:
            return rate
        decay = optax.cosine_decay_schedule(1, end - warmup, 0.1)
        return rate * jnp.asarray(decay(jnp.maximum(done - warmup, 0)))

    def start(self, params: Tree) -> Tree:
        optimizer = self._optimizer.init(self._trained(params))
        return {"params": params, "optimizer": optimizer, "step": jnp.int32(0)}

    def state_shapes(self) -> Tree:
        shapes: Tree = jax.eval_shape(lambda: self.start(qwen.init(self.config, jax.random.key(0))))
        return shapes

    def step(self, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
        job, params, labels = self.job, state["params"], _count_labels(batch)

        def loss(trained: Tree, rows: Tree) -> jax.Array:
            mean = qwen.loss(
                self.config, params | trained, rows, remat=bool(job.remat), dtype=self.dtype
            )
            # So weighted, the mean over micro-batches is the mean over all the step's labels.
            return mean * (job.merge * _count_labels(rows) / jnp.maximum(labels, 1))

        trained = self._trained(params)
        gradient = ops.grad_merge(loss, job.merge) if job.merge > 1 else jax.value_and_grad(loss)
        value, grads = gradient(trained, batch)
        with jax.named_scope("optimizer"):
            updates, optimizer = self._optimizer.update(grads, state["optimizer"], trained)
            trained = optax.apply_updates(trained, updates)
            figures = {
                "loss": value,
                "grad_norm": optax.tree.norm(grads),
                "weight_norm": optax.tree.norm(trained),
                "learning_rate": self.rate(state["step"]),
                "tokens": batch["attention_mask"].sum(),
                "labels": labels,
            }
        state = {"params": params | trained, "optimizer": optimizer, "step": state["step"] + 1}
        return state, figures

    def _trained(self, params: Tree) -> Tree:
        return {"text": params["text"]} if self.job.freeze_vision else params


def _count_labels(batch: Tree) -> jax.Array:
    return jnp.sum(batch["targets"] >= 0)


def _matrices(params: Tree) -> Any:
    """Layers are stacked, so a leaf's name tells what it is, and its rank does not."""
    return jax.tree.map_with_path(
        lambda path, _: not path[-1].key.endswith(("scale", "bias")), params
    )
