"""Causal attention over a split sequence, of random sizes and masks."""

import dataclasses
import math

import numpy as np
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.fuzz.random_programs import MESHES
from tests.rules.running import sent, with_gradient
from tests.support import floats


def keys_stay_split_over(axes):
    """Rules that leave the search no other choice. At small sizes it would gather K and V."""

    def allows(site):
        ring = dict.fromkeys(axis.partition(".")[0] for axis in site.axes("ring"))  # or its parts
        return tuple(ring) == axes and not site.axes("group")

    return ap.RULES | {
        name: dataclasses.replace(rule, traits=rule.traits._replace(allows=allows))
        for name, rule in ap.RULES.items()
        if name.startswith("flash_att")
    }


def rings(rng):
    sizes = dict(zip("xyz", rng.choice(MESHES), strict=False))
    axes, ways = tuple(rng.sample(list(sizes), len(sizes))), math.prod(sizes.values())
    kind, tq = rng.choice(["dense", "segments", "packed"]), ways * rng.randint(1, 7)
    tk = tq if kind == "segments" or rng.random() < 0.5 else ways * rng.randint(1, 7)
    ids = np.array([[rng.randrange(3) for _ in range(tq)]], np.int32)
    q_bounds, k_bounds = (
        np.array([0, *sorted(rng.choices(range(tokens + 1), k=3))], np.int32) for tokens in (tq, tk)
    )

    def attend(q, k, v):
        if kind == "packed":
            return ap.ops.flash_attn_unpadded(q, k, v, q_bounds, k_bounds, causal=True)
        segments = ids if kind == "segments" else None
        return ap.ops.flash_attention(q, k, v, segment_ids=segments, causal=True)

    ring = tuple(axis for axis in axes[: rng.choice([0, 1, 3, 3])] if sizes[axis] > 1)
    queries, keys = P(None, axes), P(None, ring or None)
    args = floats(1, tq, rng.choice([1, 5]), 4), floats(1, tk, 1, 4), floats(1, tk, 1, 4, seed=1)
    print(f"{kind}, {tq} queries {queries} and {tk} keys {keys} on {sizes}")
    specs = (queries, keys, keys)
    sent(
        with_gradient(attend),
        args,
        specs,
        (queries, *specs),
        sizes,
        rules=keys_stay_split_over(ring),
    )
