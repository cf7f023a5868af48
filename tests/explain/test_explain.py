import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.models import qwen2_vl as qwen
from autopar.report import digest, names
from autopar.sizes import format_bytes, format_seconds
from tests.report import programs
from tests.report.programs import line_of, mlp_plan, nasty_plan, plan_of

LAYER, HEAD = (line_of(programs.__file__, comment) for comment in ("the layer", "the head"))


def assert_one_screen(text):
    lines = text.split("\n")
    assert len(lines) <= 45 and max(map(len, lines)) <= 120
    assert all(line.isprintable() for line in lines)


def test_the_screen_has_the_forecasts():
    plan = mlp_plan(hardware="v5e")
    text = plan.explain()
    assert "8 x v5e (data=2,model=4)" in text and "forecasts" in text
    assert f"{format_seconds(plan.step_seconds)} a step" in text
    assert f"{format_seconds(plan.overlapped_seconds)} with full overlap" in text
    assert f"{format_bytes(plan.peak_bytes)} of 15.7 GiB" in text
    assert f"Sent     {format_bytes(plan.wire_bytes)}: model" in text
    assert f"completes the partial sum from layer_*/dot_general at {LAYER}" in text
    assert re.search(r"3x +float32\[16,64\] +\[_, model\] +params/layers/\*/up\n", text)


def test_unrolled_layers_fold():
    text = mlp_plan(80).explain()
    assert_one_screen(text)
    assert re.search(r"80x .* params/layers/\*/up\n", text) and "layers/79" not in text


def test_folding_loses_no_byte():
    plan = mlp_plan(80)
    rows = digest.collectives(plan.collectives)
    assert len(rows) < 5 and sum(row.bytes for row in rows) == plan.wire_bytes


@pytest.mark.slow
def test_72b_fits_one_screen_with_its_fallbacks():
    config = qwen.preset("72b")
    step = ap.parallelize(
        jax.grad(lambda params, batch: qwen.loss(config, params, batch, remat=True)),
        AbstractMesh((32, 8), ("data", "model")),
        in_specs=(qwen.param_specs(config, fsdp="data"), P("data")),
        strategy="propagate",
        rules=ap.RULES.without("expand", "cos", "sin"),
    )
    params = jax.eval_shape(lambda: qwen.init(config, jax.random.key(0)))
    with pytest.warns(ap.AutoparWarning):
        plan = step.plan(params, qwen.abstract_batch(config, rows=256, seq=4096, patches=4096))
    text = plan.explain()
    assert_one_screen(text)
    assert all(word in text for word in ("MFU", "Kernels", "missing rule", "ap.custom_op"))
    assert len(plan.html()) < 1_000_000 and len(plan._repr_html_()) < 100_000


def test_names_cannot_break_lines_or_colour_the_terminal():
    plan, (axis,) = nasty_plan(), nasty_plan().mesh.axis_names
    assert_one_screen(plan.explain())
    questions = [{"scope": "*"}, {"why": "*"}, {"axis": axis}, {"axis": axis, "to": "*"}]
    for text in (plan.diff(mlp_plan()), *(plan.explain(**question) for question in questions)):
        assert r"\x1b[31m\n模型" in text and "\x1b" not in text


@pytest.mark.parametrize("fn", [lambda: None, lambda: jnp.zeros(())])
def test_an_empty_program_on_one_device(fn):
    plan = plan_of(fn, sizes={"data": 1})
    assert "Collectives: none" in plan.explain() and "None." in plan.html()


def test_scope_lists_every_op_once_for_all_layers():
    lines = mlp_plan().explain(scope="layer_*").split("\n")
    (tanh,) = (line for line in lines if "tanh" in line)
    assert re.fullmatch(
        rf"  3x +layer_\*/tanh +{LAYER} +float32\[8,64\] \[data, model\] <- .*", tanh
    )
    assert not any("sin" in line for line in lines)
    assert "layer_1/tanh" in mlp_plan().explain(scope="layer_1")


@pytest.mark.parametrize("path", ["params/layers/1/up", "1/up", "params['layers'][1]['up']"])
def test_why_an_argument_has_its_layout(path):
    lines = mlp_plan().explain(why=path).split("\n")
    assert lines[0] == "params/layers/1/up: float32[16,64] [_, model]"
    assert "'data' does not split it; pin" in lines[1]
    assert "'model' on dimension 1 is pinned" in lines[2]
    assert lines[3] == f"  read as [_, model] by layer_1/dot_general at {LAYER}"


def test_why_an_op_has_its_layout():
    text = mlp_plan().explain(why="layer_0/tanh")
    assert "'data' on dimension 0 follows from a pin: the spec for x" in text
    assert "'model' on dimension 1 follows from a pin: the spec for params['layers'][0]" in text
    assert "'model' holds a partial sum" in mlp_plan().explain(why="layer_0/dot_general")


def test_the_path_of_an_axis():
    lines = mlp_plan().explain(axis="data", to="head/sin").split("\n")
    assert lines[0] == f"'data' reaches head/sin at {HEAD}:" and lines[1].endswith("  x")
    broken = mlp_plan(without=("sin",))
    assert f"missing rule: head/sin at {HEAD}" in broken.explain(axis="data", to="sin")
    assert f"missing rule: head/sin at {HEAD}" in broken.explain(axis="data")


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"scope": "haed"}, "matches nothing. The nearest are: head"),
        ({"why": "params/layers/0/upp"}, "nearest are: params/layers/0/up"),
        ({"axis": "data", "to": "tan"}, "nearest are: .*tanh"),
        ({"axis": "batch"}, "'batch' is unknown"),
        ({"to": "sin"}, "one question"),
        ({"scope": "head", "why": "x"}, "one question"),
        ({"why": 3}, "takes text"),
    ],
)
def test_a_bad_question_says_what_to_ask(question, message):
    with pytest.raises(ap.AutoparError, match=message):
        mlp_plan().explain(**question)


def test_diff_shows_what_changed_and_nothing_else():
    assert mlp_plan().diff(mlp_plan()).endswith("The plans make the same decisions.")
    text = mlp_plan().diff(mlp_plan(tensor=None))
    assert "-   params/layers/*/up: float32[16,64] [_, model] (3x)" in text
    assert "+   params/layers/*/up: float32[16,64] [_, _] (3x)" in text
    assert "x: " not in text and re.search(r"sent .* -> +0 B", text)


def test_summary_is_json_and_repr_is_short():
    plan = mlp_plan()
    summary = json.loads(json.dumps(plan.summary(), allow_nan=False))
    assert sum(summary["bytes_by_axis"].values()) == summary["wire_bytes"] == plan.wire_bytes
    assert sum(summary["memory_by_kind"].values()) == summary["peak_bytes"] == plan.peak_bytes
    assert summary["memory_limit"] is None
    assert len(repr(plan)) < 100 and "forecast" in repr(plan)


def test_only_the_numbers_that_differ_are_starred():
    assert names.merged(["h/0/norm1", "h/12/norm1"]) == "h/*/norm1"


def test_a_name_that_reads_like_a_reports_own_words():
    tree, mesh = {"x of y.z": [jnp.ones((8, 8))] * 2}, AbstractMesh((2,), ("data",))
    plan = ap.parallelize(lambda state: state, mesh, P("data"), out_specs=P()).plan(tree)
    (row,) = digest.collectives(plan.collectives)
    assert row.value == "float32[8,8] [data, _] -> [_, _] of state/x of y.z/*"
    assert plan.collectives[0].value.endswith(" of state['x of y.z'][0]")
    assert plan.explain(why="state['x of y.z']").startswith("state/x of y.z/*: float32")
