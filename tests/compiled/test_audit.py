import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.cli.main import main
from autopar.compiled.inserted import inserted
from autopar.layouts.mesh import MeshShape
from tests.report.programs import line_of
from tests.support import floats, make_mesh


def placed(mesh, spec, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, spec))


def two_sums(x, y):
    a = jnp.sin(x).sum(0)  # the first sum
    b = jnp.cos(y).sum(0)  # the second sum
    return a, b


def test_combined_sums_keep_their_own_lines():
    mesh = make_mesh(data=2, model=4)
    found = ap.audit(two_sums, placed(mesh, P("model"), 8, 64), placed(mesh, P("model"), 8, 16))
    first, second = found.collectives
    assert (first.kind, first.axes, first.bytes) == ("all-reduce", ("model",), 2 * 3 / 4 * 64 * 4)
    assert first.source.endswith(line_of(__file__, "the first sum"))
    assert second.source.endswith(line_of(__file__, "the second sum"))
    assert found.xla_bytes == first.bytes + second.bytes == found.autopar_bytes
    assert repr(found).count(line_of(__file__, "the first sum")) == 2  # XLA's, and autopar's


def test_a_jitted_function_with_static_keyword_and_unused_arguments():
    def fn(iterations, x, unused, *, w):
        @jax.named_scope("mlp")
        def layer(x, _):
            return jnp.tanh(x @ w) @ w.T, None  # the loop

        return lax.scan(layer, x, length=iterations)[0]

    mesh = jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    jitted = jax.jit(fn, static_argnums=0, out_shardings=NamedSharding(mesh, P("data")))
    x, w = placed(mesh, P("data"), 8, 16), placed(mesh, P(None, "model"), 16, 256)
    found = ap.audit(jitted, 5, x, 1.0, w=w)
    (row,) = found.collectives
    assert (row.times, row.axes, row.op) == (5, ("model",), "mlp/dot_general")
    assert row.source.endswith(line_of(__file__, "the loop"))
    assert found.plan.collectives[0].source == row.source
    assert found.autopar_bytes == found.plan.wire_bytes == row.bytes


def test_an_explicit_mesh():
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    with jax.set_mesh(mesh):
        found = ap.audit(lambda x: jax.reshard(x * 2, P()), placed(mesh, P("data"), 8))
    assert found.xla_bytes == found.autopar_bytes == 16


def test_what_cannot_be_audited_says_why():
    with pytest.raises(ap.AutoparError, match="in_shardings"):
        ap.audit(jnp.sin, floats(8))
    with pytest.raises(ap.AutoparError, match="AbstractMesh"):
        ap.audit(jnp.sin, placed(AbstractMesh((2,), ("data",)), P("data"), 8))
    with pytest.raises(ap.AutoparError, match="plain or a jitted"):
        ap.audit(ap.parallelize(jnp.sin, make_mesh(data=2)), floats(8))


@pytest.mark.parametrize(
    ("groups", "axes"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", ("data",)),
        ("{}", ("data", "model")),
        ("[2,4]<=[8]", ("model",)),
        ("[4,2]<=[2,4]T(1,0)", ("data",)),
        ("mesh['x'=2,'y'=4] {'y'}", ("model",)),
        ("mesh['x'=8] {'x':(1)2}", ("data",)),
        ("mesh['x'=8] {'x':(2)4}", ("model",)),
        ("mesh['x'=1,'y'=4,'z'=2], device_ids=([2,4]T(1,0)) {'z'}", ("data",)),
    ],
)
def test_every_spelling_of_a_group_gives_its_axes(groups, axes):
    hlo = (
        "HloModule m, num_partitions=8\n\nENTRY %main (x: f32[4]) -> f32[4] {\n"
        "  %x = f32[4]{0} parameter(0)\n"
        f"  ROOT %y = f32[4]{{0}} all-reduce(%x), replica_groups={groups}, to_apply=%add\n}}"
    )
    (row,) = inserted(hlo, MeshShape({"data": 2, "model": 4}))
    assert (row.axes, row.source) == (axes, "")


SCRIPT = """\
import jax, numpy as np
def build(mesh):
    split = jax.NamedSharding(mesh, jax.P("data"))
    return jax.jit(lambda x: x.sum(0), in_shardings=split), (np.ones((8, 4), "float32"),)
"""


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own change to it is undone
    script = tmp_path / "modèle 一.py"
    script.write_text(SCRIPT)
    assert main(["audit", f"{script}:build", "--mesh", "data=2", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["xla_collectives"]
    assert (row["source"], row["bytes"], row["axes"]) == (f"{script}:4", 16, ["data"])
    for mistake in ([], ["--mesh", "data=16"], ["--devices", "1000000"]):
        assert main(["audit", str(script), *mistake]) == 2
