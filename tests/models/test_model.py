import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models import fixtures
from tests.support import make_mesh

CONFIG = qwen.preset("tiny")
REFERENCE = fixtures.reference()
INPUTS = fixtures.reference_inputs()
SIZES = qwen.Sizes(seq=48, patches=80)


@fixtures.quick_jit
def _run(params, batch):
    loss, grads = jax.value_and_grad(qwen.loss, argnums=1)(CONFIG, params, batch)
    return qwen.forward(CONFIG, params, batch), loss, grads


def run(params, inputs):
    """Logits, loss and gradients. Every batch is padded alike, to share a compilation."""
    batch = qwen.make_batch(CONFIG, **inputs, rows=5, sizes=SIZES)
    return jax.device_get(_run(params, batch))


def equations(jaxpr, outer=""):
    for eqn in jaxpr.eqns:
        scope = "/".join(filter(None, (outer, str(eqn.source_info.name_stack))))
        yield scope, eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner, scope)


def abstract_params(config):
    return jax.eval_shape(lambda: qwen.init(config, jax.random.key(0)))


def test_logits_loss_and_gradients_match_transformers(tiny):
    logits, loss, grads = run(tiny[1], INPUTS)
    real = REFERENCE["attention_mask"] == 1
    np.testing.assert_allclose(logits[:4][real], REFERENCE["logits"][real], atol=1e-4, rtol=0)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(loss, REFERENCE["loss"], rtol=1e-6)
    grads = qwen.to_hf(CONFIG, grads)
    names = [key.removeprefix("grad.") for key in REFERENCE if key.startswith("grad.")]
    assert len(names) == 7
    for name in names:
        np.testing.assert_allclose(grads[name], REFERENCE[f"grad.{name}"], atol=1e-5, err_msg=name)


def test_masked_tokens_count_as_absent(tiny):
    holed = fixtures.mixed_inputs()
    real = holed["attention_mask"] == 1
    order = np.argsort(~real, axis=1, kind="stable")
    packed = {k: np.take_along_axis(holed[k], order, 1) for k in ("input_ids", "attention_mask")}
    logits, *rest = run(tiny[1], holed)
    packed_logits, *packed_rest = run(tiny[1], holed | packed)
    np.testing.assert_allclose(
        logits[:2, :17][real], packed_logits[:2, :17][packed["attention_mask"] == 1], atol=1e-4
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), rest, packed_rest)


def test_text_alone_gives_the_vision_tower_no_gradient(tiny):
    logits, loss, grads = run(tiny[1], {"input_ids": INPUTS["input_ids"][2:3, :19]})
    np.testing.assert_allclose(logits[0, :19], REFERENCE["logits"][2, :19], atol=1e-4)
    assert loss > 1
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads["vision"]))


def test_a_batch_without_labels_has_no_loss(tiny):
    _, loss, grads = run(tiny[1], INPUTS | {"labels": np.full((4, 48), -100)})
    assert loss == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


def test_bfloat16_with_remat_stays_near_float32(tiny):
    _, loss, grads = run(tiny[1], INPUTS)
    rough_fn = functools.partial(qwen.loss, CONFIG, remat=True, dtype=jnp.bfloat16)
    step = fixtures.quick_jit(jax.value_and_grad(rough_fn))
    rough_loss, rough_grads = jax.device_get(step(tiny[1], qwen.make_batch(CONFIG, **INPUTS)))
    assert rough_loss.dtype == np.float32
    assert 1e-5 < abs(rough_loss - loss) < 0.01 * loss
    for exact, rough in zip(jax.tree.leaves(grads), jax.tree.leaves(rough_grads), strict=True):
        assert rough.dtype == np.float32
        assert np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact)


def test_remat_keeps_less_for_the_backward_pass():
    config = qwen.preset("2b")

    def kept(remat):
        def pullback(params, batch):
            return jax.vjp(lambda params: qwen.loss(config, params, batch, remat=remat), params)[1]

        saved = jax.eval_shape(
            pullback, abstract_params(config), qwen.abstract_batch(config, 8, 2048)
        )
        return sum(leaf.size for leaf in jax.tree.leaves(saved))

    assert kept(remat=True) < kept(remat=False) / 4


def test_every_op_lies_in_the_scope_of_a_tower():
    config = qwen.preset("72b")
    traced = jax.make_jaxpr(functools.partial(qwen.loss, config))(
        abstract_params(config), qwen.abstract_batch(config, 8, 2048)
    )
    found = [(scope, eqn.primitive.name) for scope, eqn in equations(traced.jaxpr)]
    assert {scope.split("/")[0] for scope, _ in found} == {"vision", "text"}
    assert found.count(("vision/rotary", "expand")) == 2
    assert not any(name.startswith("scatter") for _, name in found)


@pytest.mark.parametrize(
    ("name", "vision", "text"),
    [  # as transformers counts them
        ("2b", 665_271_296, 1_543_714_304),
        ("7B", 675_759_104, 7_615_616_512),
        ("72b", 699_356_672, 72_706_203_648),
    ],
)
def test_presets_have_the_published_parameter_counts(name, vision, text):
    counts = {
        tower: sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))
        for tower, tree in abstract_params(qwen.preset(name)).items()
    }
    assert counts == {"vision": vision, "text": text}


def test_random_weights_start_near_a_uniform_guess(tiny):
    assert tiny[0] == CONFIG
    params = fixtures.quick_jit(qwen.init, static_argnums=0)(CONFIG, jax.random.key(0))
    assert run(params, INPUTS)[1] == pytest.approx(math.log(256), abs=0.1)
    mlp = jax.device_get(params["text"]["layers"]["mlp"])
    assert not np.array_equal(mlp["gate"], mlp["up"])


@pytest.mark.parametrize(("name", "ways"), [("tiny", 4), ("2b", 4), ("7b", 4), ("72b", 8)])
def test_param_specs_divide_the_weights_and_split_the_bulk(name, ways):
    config, mesh = qwen.preset(name), AbstractMesh((2, ways), ("data", "model"))
    params, specs = abstract_params(config), qwen.param_specs(config, fsdp="data")
    local = jax.tree.map(
        lambda leaf, spec: math.prod(NamedSharding(mesh, spec).shard_shape(leaf.shape)),
        params,
        specs,
    )
    assert local["text"]["embed"] * mesh.size == params["text"]["embed"].size
    whole = sum(leaf.size for leaf in jax.tree.leaves(params))
    assert sum(jax.tree.leaves(local)) < whole / mesh.size * (2 if name == "tiny" else 1.05)
    assert specs["vision"]["blocks"]["attn"]["qkv"] == P(None, "data", None, "model", None)


def test_init_under_jit_makes_only_each_devices_shards():
    config, mesh = qwen.preset("7b"), make_mesh(data=2, model=4)
    specs = qwen.param_specs(config, fsdp="data")
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    init = fixtures.quick_jit(qwen.init, static_argnums=0, out_shardings=shardings)
    compiled = init.lower(config, jax.random.key(0)).compile()
    assert (
        compiled.memory_analysis().temp_size_in_bytes
        < compiled.memory_analysis().output_size_in_bytes
    )


def test_bad_requests_are_named(tiny):
    with pytest.raises(AutoparError, match="no preset '3b'"):
        qwen.preset("3b")
    with pytest.raises(AutoparError, match="different mesh axes"):
        qwen.param_specs(CONFIG, tensor="x", fsdp=("x", "y"))
    with pytest.raises(AutoparError, match=r"vision/patch_embed: it has shape \(1176, 48\)"):
        qwen.forward(qwen.preset("2b"), tiny[1], qwen.make_batch(CONFIG, **INPUTS))
