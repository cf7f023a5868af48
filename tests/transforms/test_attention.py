"""Attention in ordinary code: what is swapped for a kernel, and that values stay the user's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.transforms.attention import FlashAttention
from autopar.transforms.attention.sites import find_sites
from tests.support import floats, make_mesh, needs_triton
from tests.transforms.spellings import CHOICES, HEADS, NEAR_MISSES, drawn, plain, step_of

POD = AbstractMesh((8,), ("data",))
X = jax.ShapeDtypeStruct((8, 2048, 8, 64), jnp.bfloat16)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture
def everywhere(monkeypatch):
    """Swaps all that can be swapped, though at these sizes no kernel is quicker."""
    propose = FlashAttention.propose
    monkeypatch.setattr(FlashAttention, "propose", lambda *args: propose(*args)[-1:])


def agrees(fn, *args, mesh=None):
    """Gives the plan. A gradient may be a number where the function's own is NaN."""
    step = ap.parallelize(fn, mesh or make_mesh(a=1))
    (grads, out), (wanted_grads, wanted_out) = step(*args), jax.jit(fn)(*args)
    pairs = [(np.where(np.isnan(x), x, grads[name]), x) for name, x in wanted_grads.items()]
    for got, want in [(out, wanted_out), *pairs]:
        largest = np.abs(np.nan_to_num(want)).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-3 * max(largest, 1e-3))
    return step.plan(*args)


def sites_of(spelling):
    fn, *args = step_of(**spelling)
    return find_sites(ap.parallelize(fn, make_mesh(a=1), flash=False).plan(*args)._asked)


@pytest.mark.parametrize(
    ("name", "choice"), [(name, x) for name, own in CHOICES.items() for x in dict.fromkeys(own)]
)
def test_every_spelling_is_found(name, choice):
    assert {site.reason for site in sites_of(plain(**{"mask": "tril", name: choice}))} == {""}


@pytest.mark.parametrize(
    ("mask", "window", "has_segments"),
    [
        ("tril", (None, 0), False),
        ("numpy", (None, 0), False),
        ("a window", (17, 0), False),
        ("both ways", (8, 8), False),
        ("causal segments", (None, 0), True),
    ],
)
@pytest.mark.parametrize("hiding", ["where", "multiplied"])
def test_a_mask_that_a_kernel_knows_needs_no_array(mask, window, has_segments, hiding):
    (site,) = sites_of(plain(mask=mask, hiding=hiding))
    assert (site.logits.window, bool(site.logits.segments)) == (window, has_segments)
    assert not site.logits.seen[0] and site.logits.blind == "never"


@pytest.mark.parametrize("product", ["einsums", "matmuls", "grouped", "merged"])
def test_repeated_heads_reach_the_kernel_without_their_copies(product, everywhere):
    fn, *args = step_of(**plain(product=product, kv_heads=1))
    graph = ap.parallelize(fn, make_mesh(a=1)).plan(*args)._schedule.graph
    (kernel,) = (node.op for node in graph.nodes if node.op.name == "flash_attention")
    assert kernel.operands[0].size == HEADS * kernel.operands[1].size


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 16))])
def test_any_spelling_keeps_its_values(seed, everywhere):
    plan = agrees(*step_of(**drawn(seed)))
    assert bool(plan.kernels) == any(not site.reason for site in find_sites(plan._asked))


@pytest.mark.parametrize("hiding", ["added", *slow("where", "infinity", "as in BERT", "as floats")])
def test_a_query_that_sees_no_key_gets_what_the_code_gives_it(hiding, everywhere):
    spelling = plain(mask="causal padding", hiding=hiding, kv_heads=2)
    assert agrees(*step_of(**spelling), mesh=make_mesh(a=2, b=2)).kernels


@pytest.mark.parametrize("padding", [-1e35, *slow(-1e12, -np.inf)])
def test_a_bias_may_sink_the_keys_that_are_seen_below_those_that_are_not(padding, everywhere):
    assert agrees(*step_of(**plain(mask="tril", bias=(HEADS, 1, 1), padding=padding))).kernels


def test_a_mask_that_is_passed_in_as_a_bias_may_tie_with_hidden_keys():
    (site,) = sites_of(plain(mask="tril", bias=(HEADS, 1, 1), wrt="qkv"))
    assert "sees no key" in site.reason


@pytest.mark.parametrize("softmax", ["by logsumexp", "with no maximum"])
def test_a_softmax_that_goes_astray_on_a_hidden_row_is_left_so(softmax):
    (site,) = sites_of(plain(softmax=softmax, mask="causal padding"))
    assert "sees no key" in site.reason


@pytest.mark.slow
@pytest.mark.parametrize("softmax", NEAR_MISSES)
def test_a_near_miss_is_left_alone_or_keeps_its_values(softmax, everywhere):
    for seed in range(2):
        spelling = drawn(f"{softmax} {seed}", softmax=softmax, padding=0, wrapping="bare")
        spelling = spelling | {"keys": 128} if seed else plain(softmax=softmax)
        if any(not site.reason for site in sites_of(spelling)):
            agrees(*step_of(**spelling))


def scores_of(q, k, **options):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k, **options) / 8


def mixed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attend(q, k, v):
    return mixed(jax.nn.softmax(scores_of(q, k)), v)


def planned(attend, x=X, **options):
    def loss(qkv):
        return sum((y.astype("float32") ** 2).sum() for y in jax.tree.leaves(attend(*qkv)))

    return ap.parallelize(jax.grad(loss), POD, **{"hardware": "h100", **options}).plan([x] * 3)


@pytest.mark.parametrize("strategy", ["auto", "propagate"])
def test_a_swap_costs_what_the_op_does_and_is_listed(strategy):
    options = {"strategy": strategy, "in_specs": (P("data"),)}
    plan, by_hand = (planned(f, **options) for f in (attend, ap.ops.flash_attention))
    assert plan.step_seconds == pytest.approx(by_hand.step_seconds, rel=0.01)
    assert plan.peak_bytes <= by_hand.peak_bytes
    (swap,) = plan.summary()["swapped_attention"]
    assert swap["source"].startswith(__file__) and swap["kernel"] == "cudnn"
    assert re.search(r"test_attention.py:\d+\s+runs\s+as\s+cudnn", plan.explain())
    assert not by_hand.summary()["swapped_attention"]


def read_too(q, k, v):
    weights = jax.nn.softmax(scores_of(q, k))
    return mixed(weights, v), weights[..., 0]


def half_stopped(q, k, v):
    scores = scores_of(q, k)
    return mixed(jax.nn.softmax(scores + lax.stop_gradient(scores)), v)


def precise(q, k, v):
    q, k, v = (x.astype("float32") for x in (q, k, v))
    return mixed(jax.nn.softmax(scores_of(q, k, precision="highest")), v)


def twice_masked(q, k, v):
    lowest = jnp.finfo(q.dtype).min
    padding = (1 - (k[:, None, None, :, 0, 0] > 0).astype("int32").cumsum(-1).clip(0, 1)) * lowest
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores_of(q, k), lowest) + padding
    return mixed(jax.nn.softmax(scores), v)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (read_too, "read elsewhere"),
        (half_stopped, "not the softmax's own"),
        (precise, "precision"),
        (twice_masked, "sees no key"),
    ],
)
def test_a_finding_says_why_attention_stays_as_written(attend, reason):
    plan = planned(attend)
    (finding,) = (x for x in plan.findings if x.kind == "attention")
    assert not plan.kernels and reason in finding.text and finding.source.startswith(__file__)


@needs_triton
def test_a_mask_too_large_for_one_kernel_is_judged_by_a_devices_share():
    def masked(q, k, v):
        seen = q[:, None, :, None, 0, 0] > k[:, None, None, :, 0, 0]
        return mixed(jax.nn.softmax(scores_of(q, k) + jnp.where(seen, 0, -1e30)), v)

    plan = planned(masked, X.update(shape=(32, 8192, 2, 64)))
    assert plan.kernels and not plan.summary()["slow_attention"]


def test_float32_stays_float32(everywhere):
    graph = planned(attend, X.update(dtype=jnp.float32))._schedule.graph
    kernels = [node.op for node in graph.nodes if node.traits.kernel]
    assert {str(x.dtype) for op in kernels for x in op.operands[:3]} == {"float32"}


def test_a_kernel_that_is_slower_is_taken_only_to_fit():
    wide = X.update(shape=(8, 4096, 8, 264))  # too wide for any fused kernel
    roomy = planned(attend, wide)
    assert not roomy.kernels and any("not 264" in finding.text for finding in roomy.findings)
    tight = planned(attend, wide, memory_limit=roomy.peak_bytes // 2, recompute=False)
    assert tight.kernels and tight.step_seconds > roomy.step_seconds


@pytest.mark.slow
def test_forward_mode_and_second_derivatives_keep_their_values(everywhere):
    x = floats(1, 128, 2, 8)

    def fn(q):
        first = jax.grad(lambda q: (attend(q, x, q) ** 2).sum())
        second = jax.grad(lambda q: (first(q) ** 2).sum())(q)
        return {"q": second}, jax.jvp(lambda q: attend(q, q, q), (q,), (q,))[1]

    agrees(fn, x / 2)


def test_a_saved_plan_keeps_its_swaps(tmp_path):
    plan = planned(attend)
    plan.save(tmp_path / "plan.json")
    saved = ap.load_plan(tmp_path / "plan.json")
    assert planned(attend, plan=saved).kernels == plan.kernels != {}
    with pytest.raises(ap.AutoparError, match="flash=False"):
        planned(attend, plan=saved, flash=False)


def in_a_branch(attend, x):
    return lax.cond(x.sum() > 0, lambda: attend(x, x, x), lambda: attend(x, -x, x))


def in_a_shard_map(attend, x):
    own = jax.shard_map(attend, mesh=make_mesh(a=2), in_specs=P("a"), out_specs=P("a"))
    return own(x, x, x)


def with_saved_matmuls(attend, x):
    return jax.checkpoint(attend, policy=jax.checkpoint_policies.dots_saveable)(x, x, x)


def twice_on_one_mask(attend, x):
    return attend(attend(x, x, x), x, x)


@pytest.mark.parametrize(
    "wrap", [with_saved_matmuls, *slow(in_a_branch, in_a_shard_map, twice_on_one_mask)]
)
def test_what_is_around_it_changes_no_value(wrap, everywhere):
    def causal(q, k, v):
        return mixed(jax.nn.softmax(scores_of(q, k), where=jnp.tri(128, dtype=bool)), v)

    def loss(arrays):
        out = wrap(causal, arrays["x"])
        return (out**2).sum(), out

    plan = agrees(jax.grad(loss, has_aux=True), {"x": floats(2, 128, 2, 8)}, mesh=make_mesh(a=2))
    assert bool(plan.kernels) != (wrap is in_a_branch)  # whose gradient is another cond
