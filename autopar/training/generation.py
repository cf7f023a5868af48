"""Answers a prompt on a mesh, with the K/V cache and the vocabulary split."""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.training.hosts import together
from autopar.training.job import compute_type


class Generator:
    """A checkpoint, ready to answer. With several hosts, all must make the same calls.

    The weights are read at the first prompt, straight into the layout that decoding wants.

    Args:
        model: A folder or hub id.
        mesh: Every axis splits the cache and the vocabulary, as far as their sizes allow.
        max_new_tokens: An answer is cut off after so many.
        top_k: Draw from so many of the likeliest tokens. 1 is greedy.
        temperature: Below 1 sharpens the draw.
        dtype: Of weights and arithmetic. By default bfloat16, and on a CPU float32.
        max_pixels: Shrink pictures to this many.
        planning: `memory_limit` and `hardware`, as for `ap.parallelize`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        mesh: Mesh,
        *,
        max_new_tokens: int = 128,
        top_k: int = 1,
        temperature: float = 1.0,
        dtype: str | None = None,
        max_pixels: int | None = None,
        **planning: Any,
    ) -> None:
        self.processor = qwen.Processor(model, max_pixels=max_pixels)
        self._model, self._dtype, self._max_new_tokens = model, compute_type(dtype), max_new_tokens
        self._params: Any = None
        config = self.processor.config

        def prefill(params: Any, batch: Any) -> Any:
            seq = batch["input_ids"].shape[1]
            slots = math.ceil((seq + max_new_tokens) / mesh.size) * mesh.size
            return qwen.prefill(config, params, batch, slots - seq)

        def advance(params: Any, logits: Any, cache: Any, seed: Any) -> Any:
            key = jax.random.fold_in(jax.random.key(seed), cache["position"][0])
            token = qwen.sample(logits, key, top_k=top_k, temperature=temperature)
            return token, *qwen.decode_step(config, params, cache, token)

        heads = _axes_that_divide(mesh, config.text.num_key_value_heads)
        keys = P(None, None, tuple(axis for axis in mesh.axis_names if axis not in heads), heads)
        cache = {"keys": keys, "values": keys, "mask": P(), "position": P(), "slot": P()}
        logits = P(None, _axes_that_divide(mesh, config.text.vocab_size))
        self._specs = (logits, cache)
        self._prefill, self._advance = prefill, advance
        self._parallelize = functools.partial(ap.parallelize, mesh=mesh, **planning)

    def answer(self, prompt: qwen.Example, seed: int = 0) -> str:
        """The reply to `processor.encode_prompt(...)`."""
        return self.processor.decode([token for token, _ in self.tokens(prompt, seed)])

    def tokens(self, prompt: qwen.Example, seed: int = 0) -> Iterator[tuple[int, jax.Array]]:
        """Each token of the reply, its end included, with the split logits that gave it."""
        batch, number = qwen.collate(self.processor.config, [prompt]), np.uint32(seed % 2**32)
        if self._params is None:
            with together():
                self._load(batch, number)
        logits, cache = self._prefill(self._params, batch)
        for _ in range(self._max_new_tokens):
            token, following, cache = self._advance(self._params, logits, cache, number)
            yield (chosen := np.asarray(token).item()), logits
            if chosen in self.processor.stop_ids:
                return
            logits = following

    def _load(self, batch: Any, seed: Any) -> None:
        """Decoding takes most of the time, so its plan says where the weights lie."""
        config, specs = self.processor.config, self._specs
        shapes = jax.eval_shape(lambda: qwen.init(config, jax.random.key(0), self._dtype))
        table = "text/embed" if config.tie_word_embeddings else "text/head"
        advance = self._parallelize(
            self._advance,
            in_specs=(ap.by_path({table: P(specs[0][1])}), *specs, P()),
            out_specs=(P(), *specs),
            donate_argnums=2,
        )
        plan = advance.plan(shapes, *jax.eval_shape(self._prefill, shapes, batch), seed)
        layout = plan.in_shardings[0]
        _, self._params = qwen.load(self._model, self._dtype, layout)
        self._prefill = self._parallelize(self._prefill, in_specs=(layout, P()), out_specs=specs)
        self._advance = advance


def _axes_that_divide(mesh: Mesh, size: int) -> tuple[str, ...]:
    """Those with the most devices among them."""
    names = mesh.axis_names
    groups = (g for n in range(len(names) + 1) for g in itertools.combinations(names, n))
    ways = {group: math.prod(mesh.shape[axis] for axis in group) for group in groups}
    return max((group for group in ways if size % ways[group] == 0), key=ways.__getitem__)
