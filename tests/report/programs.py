"""Small programs to report on. None needs a device."""

import functools
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap


def plan_of(fn, *shapes, sizes=None, **options):
    """Each of `shapes` is a shape, or a dict of them."""
    sizes = sizes or {"data": 2, "model": 4}
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    args = (jax.tree.map(_floats, s, is_leaf=lambda s: isinstance(s, tuple)) for s in shapes)
    return ap.parallelize(fn, mesh, **{"strategy": "propagate"} | options).plan(*args)


def _floats(shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(file, comment):
    """The line that ends in this comment, as reports spell it."""
    path = Path(file)
    lines = enumerate(path.read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if line.endswith(f"  # {comment}"))
    return f"{path.parent.name}/{path.name}:{number}"


def mlp(params, x):
    for index, layer in enumerate(params["layers"]):
        with jax.named_scope(f"layer_{index}"):
            x = jnp.tanh(x @ layer["up"]) @ layer["down"]  # the layer
    with jax.named_scope("head"):
        return jnp.sin(x)  # the head


@functools.cache
def mlp_plan(layers=3, tensor="model", without=(), **options):
    """Megatron's split: each layer leaves one sum over `tensor`."""
    params = {"layers": [{"up": (16, 64), "down": (64, 16)}] * layers}
    specs = (ap.by_path({"*/up": P(None, tensor), "*/down": P(tensor)}), P("data"))
    with warnings.catch_warnings(action="ignore", category=ap.AutoparWarning):
        rules = ap.RULES.without(*without)
        return plan_of(mlp, params, (8, 16), in_specs=specs, rules=rules, **options)


NASTY = "</script><img src=x onerror=\"document.title='run'\">&amp; $x$ \x1b[31m\n模型"


@functools.cache
def nasty_plan():
    """Every name that a user chooses is hostile to markup and to terminals."""

    def fn(params):
        with jax.named_scope(NASTY):
            return {NASTY: ap.custom_op(name=NASTY)(jnp.sin)(params[NASTY])}

    axis = '<i a="'
    with warnings.catch_warnings(action="ignore", category=ap.AutoparWarning):
        return plan_of(fn, {NASTY: (8,)}, sizes={axis: 2}, in_specs=P(axis))
