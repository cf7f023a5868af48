"""Any loop that the rules allow keeps the values: in random programs, and op by op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopar as ap
from autopar.rules import FAMILIES
from autopar.spmd.graph import Boundary, Graph
from autopar.transforms.tiling.cuts import Cut, cut_step
from autopar.transforms.tiling.loops import Loop
from tests.rules.table import TABLE
from tests.support import floats, make_mesh
from tests.transforms.tiled import Case, dropout


def _flat(x, w):
    return jnp.tanh(x.reshape(-1, 6) @ w).reshape(x.shape)


def _summing_scan(x, w):
    def step(carry, scale):
        y = jnp.tanh(carry @ w) * scale
        return y, y.sum()

    return lax.scan(step, x, jnp.arange(1.0, 3.0))[0]


_own = ap.custom_op("b s k, k n -> b s n", name="own")(lambda x, w: x @ w)
# Each takes and gives [8, 4, 6], and treats every row of the batch alone.
PARTS = [
    _flat,
    _summing_scan,
    _own,
    lambda x, w: jax.nn.softmax(x @ w),
    lambda x, w: x * lax.broadcasted_iota(jnp.float32, x.shape, 0) / 8,
    lambda x, w: x + jnp.arange(32.0).reshape(8, 4, 1) / 32,
    lambda x, w: dropout(x.reshape(32, 6), jax.random.key(1)).reshape(x.shape),
    lambda x, w: jnp.concatenate([x[..., 2:], -x[..., :2]], -1) + jnp.roll(x, 1, 1),
    lambda x, w: jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
    lambda x, w: x + w[jnp.argmax(x, -1)],
    lambda x, w: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: dropout(x, jax.random.key(2))),
    lambda x, w: lax.cond(w[0, 0] < 0, lambda: x @ w, lambda: x * w[1]),
    lambda x, w: jax.checkpoint(_flat)(x, w),
    lambda x, w: lax.conv_general_dilated(
        x, jnp.stack([w, w.T]), [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    lambda x, w: jnp.cumsum(x, 1) * lax.top_k(x, 2)[0][..., 1:],
    lambda x, w: lax.dynamic_update_slice_in_dim(x, jnp.sin(x[:, :2]), jnp.argmax(w[0]) % 2, 1),
    lambda x, w: jnp.tile(x[:, ::2], (1, 2, 1)),
    lambda x, w: jax.nn.softmax(x @ x.mT) @ x,
]
# And these do not.
MIXING = [
    lambda x, w: x - x.mean(0),
    lambda x, w: x + x[::-1],
    lambda x, w: x.reshape(4, 8, 6).swapaxes(0, 1),
    lambda x, w: x * lax.dynamic_slice_in_dim(x, jnp.argmax(w[0]), 1),
    lambda x, w: lax.scan(lambda c, row: (c + row @ w, c), x[0], x)[1],
]


@pytest.mark.parametrize("seed", range(9))
def test_any_loop_of_a_random_program_keeps_its_values(seed):
    rng = np.random.default_rng(seed)
    mixes = seed % 3 == 2
    parts = [
        *(PARTS[i % len(PARTS)] for i in (2 * seed, 2 * seed + 1)),
        rng.choice(MIXING if mixes else PARTS),
    ]
    rng.shuffle(parts)

    def loss(w, x):
        x = x @ w
        for part in parts:
            x = part(x, w)
        y = jnp.tanh(x @ w)
        return (y**2).mean() + 0.1 * (w**2).sum(), (y.max(), y.sum(-1), (y > 0).sum())

    case = Case(
        jax.value_and_grad(loss, (0, 1), has_aux=True),
        floats(6, 6, seed=seed) / 3,
        floats(8, 4, 6),
        split=(1,),
    )
    whole = [x for x in case.loops().micro_batches if x.start == (case.program.inputs[1], 0)]
    assert whole or mixes
    if whole:
        case.cut((whole[0], 2))
    for _ in range(3):
        loops = case.loops()
        values = [y for op in case.program.walk() for y in op.results if y.ndim]
        found = [loop for y in rng.choice(values, 20) for loop in loops.around(y)]
        loop = max(found, key=lambda loop: len(loop.ops), default=None)
        if loop:
            case.cut(
                (
                    loop,
                    rng.choice([n for n in range(2, loop.size + 1) if loop.size % n == 0]).item(),
                )
            )
    case.check(1e-4)


def steps_of(node):
    """One for each factor along which the node can run in pieces."""
    shapes = enumerate(node.signature.shapes)
    cuts = [(i, Cut(dim, s)) for i, shape in shapes for dim in range(len(shape)) for s in (1, 2, 3)]
    steps = (cut_step(node, array, cut, ap.RULES) for array, cut in cuts)
    return list(dict.fromkeys(filter(None, steps)))


NO_CODE_OF_THEIR_OWN = ("casts_and_broadcasting_operands", "eigenvalues", "products")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TABLE if name not in NO_CODE_OF_THEIR_OWN])
def test_each_rule_is_right_about_the_rows_that_its_op_can_run_on(name):
    """Every op that has per-device code of its own becomes a loop alone."""
    fn, args, family = TABLE[name]
    case = Case(fn, *args, mesh=make_mesh(data=1))
    whole, want = case.program, case.run()
    nodes = Graph(whole, Boundary(), ap.RULES, case.shape).nodes
    ours = (
        n for n in nodes if n.traits.local and n.op.name in FAMILIES[family] and n.op in whole.ops
    )
    choices = {node.op: steps for node in ours if (steps := steps_of(node))}
    for turn in range(min(max(map(len, choices.values())), 3)):
        loops = []
        for op, steps in choices.items():
            step = steps[(turn * len(steps) // 3 if len(steps) > 3 else turn) % len(steps)]
            made = dict(zip(op.results, step.results, strict=True))
            wanted = {(op, i): share for i, share in enumerate(step.operands)}
            counted = frozenset([op] if step.by_position else [])
            loop = Loop(
                (op.results[0], 0),
                step.size,
                {},
                op.origin,
                whole,
                (op,),
                tuple(made),
                made,
                wanted,
                counted,
            )
            loops.append((loop, next(n for n in range(2, step.size + 1) if step.size % n == 0)))
        case.program = whole
        for got, expected in zip(case.cut(*loops).run(), want, strict=True):
            if jnp.issubdtype(got.dtype, jnp.inexact):
                slack = 100 * float(jnp.finfo(got.dtype).eps) if got.itemsize > 2 else 2e-2
                np.testing.assert_allclose(
                    np.complex128(got), np.complex128(expected), rtol=slack, atol=slack
                )
            else:
                assert (got == expected).all()
