import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.testing import assert_budget, assert_no_fallbacks, assert_same_result, assert_snapshot
from tests.report import programs
from tests.report.programs import line_of, mlp_plan, nasty_plan
from tests.support import floats, make_mesh


def test_same_result_spares_donated_arguments():
    def fn(state, mode, *, key):
        noise = lax.with_sharding_constraint(jax.random.normal(key, (8,)), P("data"))
        return {"w": getattr(jnp, mode)(state["w"]) + noise}, jax.random.split(key)

    mesh = jax.make_mesh((2, 4), ("data", "model"))  # Explicit
    state = {"w": jax.device_put(floats(8), NamedSharding(mesh, P("data")))}
    step = ap.parallelize(fn, mesh, static_argnums=1, donate_argnums=0)
    assert_same_result(step, state, "sin", key=jax.random.key(0))
    np.testing.assert_array_equal(state["w"], floats(8))


def test_same_result_catches_a_wrong_rule_and_names_the_leaf():
    running = ap.custom_op("a -> a")(jnp.cumsum)  # wrong: a prefix sum cannot be split freely
    step = ap.parallelize(
        lambda x: {"good": x + 1, "bad": running(x)},
        make_mesh(data=2),
        in_specs=P("data"),
        strategy="propagate",
    )
    with pytest.raises(AssertionError, match=r"^result\['bad'\] differs in 4 of [^\n]*$"):
        assert_same_result(step, floats(8))
    assert_same_result(step, floats(8), atol=100)


def test_a_function_that_names_its_mesh_needs_a_reference():
    mesh = make_mesh(data=2)
    total = jax.shard_map(
        lambda x: lax.psum(x.sum(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    step = ap.parallelize(total, mesh)
    with pytest.raises(ap.AutoparError, match="reference="):
        assert_same_result(step, floats(8))
    assert_same_result(step, floats(8), reference=jnp.sum)
    with pytest.raises(AssertionError, match="but on one device PyTreeDef"):
        assert_same_result(step, floats(8), reference=lambda x: [x.sum()])
    with pytest.raises(ap.AutoparError, match=r"ap\.parallelize"):
        assert_same_result(total, floats(8))


def test_the_reference_runs_on_one_device_whatever_the_constraints():
    mesh, devices = make_mesh(data=2), []
    table = jax.device_put(floats(8, seed=1), NamedSharding(mesh, P("data")))

    @jax.checkpoint
    def layer(x, _):
        return lax.with_sharding_constraint(jnp.sin(x) * table, table.sharding), None

    def watched(x):
        y = lax.scan(layer, x, length=2)[0]
        jax.debug.inspect_array_sharding(y, callback=lambda s: devices.append(len(s.device_set)))
        return y

    step = ap.parallelize(lambda x: lax.scan(layer, x, length=2)[0], mesh)
    with jax.set_mesh(mesh):
        assert_same_result(step, floats(8), reference=watched)
    assert devices == [1]


def test_a_budget_is_exact_and_shows_where_it_went():
    plan = mlp_plan()
    assert_budget(plan, wire_bytes=plan.wire_bytes, peak_bytes=plan.peak_bytes)
    assert_budget(mlp_plan(tensor=None), wire_bytes=0, peak_bytes="1 MB")
    with pytest.raises(AssertionError, match="by 1 B") as caught:
        assert_budget(plan, wire_bytes=plan.wire_bytes - 1, peak_bytes="1g")
    assert line_of(programs.__file__, "the layer") in str(caught.value)
    with pytest.raises(AssertionError, match=r"(?s)peak_bytes is.*params/layers/\*/up"):
        assert_budget(plan, peak_bytes=plan.peak_bytes - 1)


@pytest.mark.parametrize("budget", [{}, {"wire_bytes": "lots"}, {"peak_bytes": float("nan")}])
def test_a_budget_that_could_not_fail_is_an_error(budget):
    with pytest.raises(ap.AutoparError):
        assert_budget(mlp_plan(), **budget)


def test_no_fallbacks():
    assert_no_fallbacks(mlp_plan())
    with pytest.raises(
        AssertionError, match=rf"tanh at {line_of(programs.__file__, 'the layer')} \(3x"
    ):
        assert_no_fallbacks(mlp_plan(without=("tanh",)))


@pytest.fixture
def update(monkeypatch):
    """Calls assert_snapshot with the switch on, and leaves it off."""

    def run(plan, path):
        with monkeypatch.context() as patch:
            patch.setenv("AUTOPAR_UPDATE_SNAPSHOTS", "1")
            assert_snapshot(plan, path)
        return path

    monkeypatch.delenv("AUTOPAR_UPDATE_SNAPSHOTS", raising=False)
    return run


def test_a_missing_snapshot_fails_until_it_is_asked_for(tmp_path, update):
    path = tmp_path / "plans" / "mlp.txt"
    with pytest.raises(AssertionError, match="AUTOPAR_UPDATE_SNAPSHOTS=1"):
        assert_snapshot(mlp_plan(), path)
    assert not path.exists()
    assert_snapshot(mlp_plan(), update(mlp_plan(), path))


SNAPSHOT = """\
autopar plan snapshot, version 1
mesh data=2,model=4
arguments
  w: float32[16,4] [model, _]
  x: float32[8,16] [data, model]
results
  result: float32[8,4] [data, _]
heavy ops
  (no scope): dot_general float32[8,16] [data, model], float32[16,4] [model, _]
collectives
  (no scope): all-reduce(model) sends 96 bytes (1x)
fallbacks
"""


@functools.cache
def product(*out):
    specs = {"in_specs": (P("data", "model"), P("model")), "out_specs": P("data", *out)}
    return programs.plan_of(lambda x, w: x @ w, (8, 16), (16, 4), **specs)


def test_the_format_has_no_path_and_no_line_number(tmp_path, update):
    assert update(product(), tmp_path / "plan.txt").read_bytes() == SNAPSHOT.encode()


@pytest.mark.parametrize(
    "saved",
    [
        SNAPSHOT.replace("\n", "\r\n").encode("utf-8-sig"),
        SNAPSHOT.replace("\n", " \n\n").replace("  ", "\t").rstrip().encode(),
        SNAPSHOT.encode("utf-16"),
    ],
    ids=["windows", "white space", "utf-16"],
)
def test_a_snapshot_reads_the_same_however_it_was_saved(tmp_path, update, saved):
    (tmp_path / "plan.txt").write_bytes(saved)
    assert_snapshot(product(), tmp_path / "plan.txt")


def test_a_changed_plan_fails_with_the_lines_that_changed(tmp_path, update):
    path = update(product(), tmp_path / "plan.txt")
    with pytest.raises(AssertionError) as caught:
        assert_snapshot(product("model"), path)
    assert str(caught.value).split("\n")[1:-1] == [
        "  results",
        "-   result: float32[8,4] [data, _]",
        "+   result: float32[8,4] [data, model]",
        "  collectives",
        "-   (no scope): all-reduce(model) sends 96 bytes (1x)",
        "+   (no scope): reduce-scatter(model) sends 48 bytes (1x)",
    ]
    assert path.read_text() == SNAPSHOT


def test_odd_names_survive_a_snapshot(tmp_path, update):
    assert_snapshot(nasty_plan(), update(nasty_plan(), tmp_path / "plan.txt"))


def test_another_file_is_never_overwritten(tmp_path, update):
    path = tmp_path / "plan.json"
    path.write_text('{"format": "autopar plan"}')
    with pytest.raises(ap.AutoparError, match="not a plan snapshot"):
        update(product(), path)
    assert path.read_text() == '{"format": "autopar plan"}'


def test_another_version_is_named_and_can_be_replaced(tmp_path, update):
    path = tmp_path / "plan.txt"
    path.write_text(SNAPSHOT.replace("version 1", "version 2"))
    with pytest.raises(ap.AutoparError, match="version 2"):
        assert_snapshot(product(), path)
    assert update(product(), path).read_text() == SNAPSHOT
