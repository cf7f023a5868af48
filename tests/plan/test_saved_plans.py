"""A saved plan runs without a search, and only for what it was made for."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.plan.saving import SavedPlan
from tests.api.tiny import PARAMS, X, assert_same, lies, mlp, numpy_mlp, sgd
from tests.plan.released_plans import CASES, TRANSFORMED, planned
from tests.support import make_mesh

# Never write these files again: they stand for the plans that users have saved.
RELEASED = Path(__file__).parents[1] / "data" / "released" / "plans"
VERSION_1 = RELEASED / "mlp.json"
MEGATRON = ({"up": P(None, "model"), "down": P("model")}, P("data"))


def saved(path, fn, *args, **options):
    mesh = AbstractMesh((2, 4), ("data", "model"))
    ap.parallelize(fn, mesh, hardware="cpu", **options).plan(*args).save(path)
    return ap.load_plan(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


@pytest.mark.parametrize(
    "options",
    [
        {"in_specs": MEGATRON, "strategy": "propagate"},
        {"op_specs": {"up/tanh": P(("model", "data"), P.UNCONSTRAINED)}},
        {"memory_limit": "min", "hardware": "v5e"},
    ],
)
def test_round_trip_without_searching(mesh, path, options, searches):
    plan = ap.parallelize(sgd, mesh, donate_argnums=0, **options).plan(PARAMS, X)
    plan.save(path)
    loaded = ap.load_plan(path)
    step = ap.parallelize(sgd, mesh, plan=loaded, donate_argnums=0)
    again = step.plan(PARAMS, X)
    for figure in ("wire_bytes", "peak_bytes", "step_seconds"):
        assert getattr(again, figure) == getattr(loaded, figure) == getattr(plan, figure)
    assert (again.in_shardings, again.out_shardings) == (plan.in_shardings, plan.out_shardings)
    assert_same(step(PARAMS, X), jax.jit(sgd)(PARAMS, X))
    assert len(searches) == 1


def test_a_plan_itself_can_be_passed(mesh, searches):
    plan = ap.parallelize(mlp, AbstractMesh((2, 4), ("data", "model")), MEGATRON).plan(PARAMS, X)
    again = ap.parallelize(mlp, mesh, plan=plan).plan(PARAMS, X)
    assert (again.wire_bytes, again.hardware, len(searches)) == (plan.wire_bytes, plan.hardware, 1)


def test_another_process_makes_the_same_file_and_this_one_runs_it(mesh, path, searches):
    code = f"""
from tests.plan.test_saved_plans import *
saved({str(path)!r}, sgd, PARAMS, X, in_specs=(None, P("data")))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
    step = ap.parallelize(sgd, mesh, plan=ap.load_plan(path))
    assert_same(step(PARAMS, X), jax.jit(sgd)(PARAMS, X))
    assert searches == []
    ours = path.with_name("ours.json")
    saved(ours, sgd, PARAMS, X, in_specs=(None, P("data")))
    assert ours.read_bytes() == path.read_bytes()


def test_version_1_still_opens_and_runs(mesh, searches):
    plan = ap.load_plan(VERSION_1)
    step = ap.parallelize(mlp, mesh, plan=plan)
    result = step(PARAMS, X)
    assert_same(result, numpy_mlp())
    assert lies(result, mesh, P("data")) and searches == []
    assert step.plan(PARAMS, X).wire_bytes == plan.wire_bytes == 2 * 3 / 4 * X.nbytes / 2


def changed(path, original, **entries):
    """A file with other entries, and a valid checksum."""
    SavedPlan(ap.load_plan(original)._content | entries).save(path)
    return path


def check_as_released(name, plan, mesh):
    fn, args, options = CASES[name]
    step = ap.parallelize(fn, mesh, plan=plan, donate_argnums=options.get("donate_argnums", ()))
    planned = step.plan(*args)
    shardings = jax.tree.leaves((planned.in_shardings, planned.out_shardings))
    specs = json.loads((RELEASED / "specs.json").read_text())[name]
    assert json.loads(json.dumps([list(sharding.spec) for sharding in shardings])) == specs
    assert_same(step(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("name", CASES)
def test_released_plans_keep_their_arguments_and_results(name, mesh, searches):
    with warnings.catch_warnings(record=True, action="always") as warned:
        check_as_released(name, ap.load_plan(RELEASED / f"{name}.json"), mesh)
    assert len([w for w in warned if "searched again" in str(w.message)]) == len(searches)


@pytest.mark.parametrize("name", CASES)
def test_a_released_plan_outlives_any_change_of_the_rewrites(name, mesh, path):
    plan = ap.load_plan(changed(path, RELEASED / f"{name}.json", program="as it once was"))
    with pytest.warns(ap.AutoparWarning, match="keep their layouts, and the rest is searched"):
        check_as_released(name, plan, mesh)


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="a plan is for the JAX that traced it")
@pytest.mark.parametrize("name", TRANSFORMED)
def test_each_transform_of_version_2_is_read_and_saved_again(name, path, searches):
    old = ap.load_plan(RELEASED / f"version_2_{name}.json")
    with warnings.catch_warnings(record=True, action="always") as warned:
        plan = planned(name, plan=old)
    assert (warned, searches, plan.wire_bytes) == ([], [], old.wire_bytes)
    assert len(plan._transforms) == len(old._content["rewrites"]) + old._content["holds"] > 0
    plan.save(path)
    assert planned(name, plan=ap.load_plan(path))._transforms == plan._transforms


@pytest.mark.parametrize("rate", [0.3, 0.5, 1.0])
@pytest.mark.parametrize("limit", [None, "min"])
def test_a_plan_outlives_a_change_of_a_constant(rate, limit, mesh, path, searches):
    """Also to one that equals another in the program, so that the two are merged."""

    def train(rate):
        def step(params, x):
            grads = jax.grad(lambda p: 0.5 * jnp.sum(mlp(p, x) ** 2))(params)
            return jax.tree.map(lambda w, g: 0.9 * w - rate * g, params, grads)

        return step

    plan = saved(path, train(0.1), PARAMS, X, in_specs=MEGATRON, memory_limit=limit)
    step = ap.parallelize(train(rate), mesh, plan=plan)
    assert_same(step(PARAMS, X), jax.jit(train(rate))(PARAMS, X))
    assert (step.plan(PARAMS, X).wire_bytes, len(searches)) == (plan.wire_bytes, 1)


@pytest.mark.parametrize(
    "entry",
    [
        {"name": "unknown"},
        {"name": "pad"},
        {"name": "pad", "dims": [[0, 0, 9]]},
        {"name": "expert groups", "groups": -1, "shares": 1},
        {"name": "recompute", "ops": [True], "constants": True},
    ],
)
def test_a_senseless_transform_is_damage(entry, path):
    saved(path, mlp, PARAMS, X)
    with pytest.raises(ap.AutoparError, match=r"damaged.*'transforms'"):
        ap.load_plan(changed(path, path, transforms=[entry]))


def test_a_plan_of_today_outlives_a_change_of_the_rewrites(mesh, path):
    fn, args, options = CASES["scanned"]
    plan = ap.parallelize(fn, mesh, **options).plan(*args)
    plan.save(path)
    loaded = ap.load_plan(changed(path, path, program="as it once was"))
    with pytest.warns(ap.AutoparWarning, match="searched again"):
        again = ap.parallelize(fn, mesh, plan=loaded, donate_argnums=0).plan(*args)
    assert (again.in_shardings, again.out_shardings) == (plan.in_shardings, plan.out_shardings)


SENSELESS = [None, -1, 1.5, "x", [], [None], [-1], [10**6], [[]], [["data", 0]], {}, [{"dims": 3}]]


@pytest.mark.parametrize("entry", list(ap.load_plan(VERSION_1)._content))
def test_senseless_content_with_a_valid_checksum(entry, mesh, path):
    harmless = [("op_specs", []), ("program", "x")]
    for value in (value for value in SENSELESS if (entry, value) not in harmless):
        with pytest.raises(ap.AutoparError):
            plan = ap.load_plan(changed(path, VERSION_1, **{entry: value}))
            ap.parallelize(mlp, mesh, plan=plan).plan(PARAMS, X)


def test_layouts_that_fit_no_value(mesh, path):
    content = ap.load_plan(VERSION_1)._content
    twice = [{"dims": [["data"], ["data"]], "partial": {}}] * len(content["layouts"])
    plan = ap.load_plan(changed(path, VERSION_1, layouts=twice))
    with pytest.raises(ap.AutoparError, match="uses a mesh axis twice"):
        ap.parallelize(mlp, mesh, plan=plan).plan(PARAMS, X)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_other_tools_have_saved_again(path, encoding):
    def whole_if_possible(text):  # as jq and JavaScript write numbers
        return int(float(text)) if float(text).is_integer() else float(text)

    content = json.loads(VERSION_1.read_text(), parse_float=whole_if_possible)
    path.write_text(json.dumps(content, indent=2, sort_keys=True), encoding, newline="\r\n")
    assert ap.load_plan(path) == ap.load_plan(VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged: it is not JSON"),
        (lambda text: "", "damaged: it is not JSON"),
        (lambda text: "[" * 10**5, "damaged: it is not JSON"),
        (lambda text: text.replace('["model"]', '["data"]', 1), "damaged: .* checksum"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "version 4, .* version 3"),
        (lambda text: "[]", "is not a plan"),
        (lambda text: '{"format": "autopar hardware"}', "is not a plan"),
    ],
)
def test_damaged_files(path, change, message):
    path.write_text(change(VERSION_1.read_text()))
    with pytest.raises(ap.AutoparError, match=message):
        ap.load_plan(path)


def test_missing_files_and_folders(tmp_path):
    for absent in (tmp_path / "none.json", tmp_path):
        with pytest.raises(ap.AutoparError, match="Cannot read the plan"):
            ap.load_plan(absent)
    (tmp_path / "file").touch()
    for unwritable in (
        tmp_path / "no" / "plan.json",
        tmp_path / "file" / "plan.json",
        tmp_path,
        "",
    ):
        with pytest.raises(ap.AutoparError, match="Cannot write the plan"):
            ap.load_plan(VERSION_1).save(unwritable)
    assert [left.name for left in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("fn", "x", "options", "message"),
    [
        (mlp, X[:4], {}, r"x was float32\[8,16\], and is now float32\[4,16\]"),
        (lambda p, x: jnp.sin(x @ p["up"]) @ p["down"], X, {}, "another program"),
        (mlp, X, {"mesh": {"data": 4, "model": 2}}, "mesh data=2,model=4, not data=4,model=2"),
        (mlp, X, {"in_specs": (None, P("model"))}, "the spec for x asks for"),
        (mlp, X, {"out_specs": P("model")}, "the spec for result asks for"),
        (mlp, X, {"rules": ap.RULES.without("tanh")}, "does not fit up/tanh"),
        (mlp, X, {"memory_limit": 100}, "No plan fits in 100 B"),
    ],
)
def test_refused_for_anything_else(fn, x, options, message, path):
    plan = saved(path, mlp, PARAMS, X, in_specs=MEGATRON, out_specs=P("data"), strategy="propagate")
    options = {**options, "mesh": make_mesh(**options.get("mesh", {"data": 2, "model": 4}))}
    with pytest.raises(ap.AutoparError, match=message):
        ap.parallelize(fn, plan=plan, **options).plan(PARAMS, x)


def test_refused_when_a_constraint_has_changed(mesh, path):
    def constrained(spec):
        return lambda x: lax.with_sharding_constraint(x, spec)

    plan = saved(path, constrained(P("data")), X)
    with pytest.raises(ap.AutoparError, match=r"test_saved_plans\.py:\d+ asks for"):
        ap.parallelize(constrained(P("model")), mesh, plan=plan).plan(X)


def test_refused_when_a_shard_map_cuts_otherwise():
    """The blocks have the same shapes either way, but not the same contents."""
    mesh = make_mesh(a=2, b=2)

    def flipped(spec):
        return jax.shard_map(lambda x: x + lax.axis_index("a"), in_specs=spec, out_specs=spec)

    plan = ap.parallelize(flipped(P(("a", "b"))), mesh).plan(X)
    with pytest.raises(ap.AutoparError, match=r"shard_map asks for"):
        ap.parallelize(flipped(P(("b", "a"))), mesh, plan=plan).plan(X)
