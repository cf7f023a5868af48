"""A mistake gets an AutoparError that names the place, the sizes and the fix."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.sizes import format_bytes, parse_bytes
from tests.api.tiny import PARAMS, X, mlp
from tests.support import make_mesh

BAD_OPTIONS = [
    ({"in_specs": (None, P("batch"))}, r"for x: .*unknown mesh axis 'batch'.*data=2,model=4"),
    ({"in_specs": (P("data", "data"), None)}, r"params\['down'\].*'data' twice"),
    ({"in_specs": (None, P(None, None, "data"))}, r"for x: .*3 entries.*\(8, 16\).*rank 2"),
    ({"in_specs": (P(),)}, r"1 entries, but the call has 2 .*\(params, x\)"),
    ({"in_specs": ({"up": P()}, None)}, r"does not fit params.*\(up\).*\(down, up\)"),
    ({"in_specs": (None, {"a": P()})}, r"does not fit x.*one array"),
    ({"in_specs": {"x": P()}}, r"in_specs does not fit"),
    ({"in_specs": (None, "data")}, r"for x: expected a PartitionSpec.*'data'"),
    ({"in_specs": (None, ("data", None))}, r"does not fit x"),
    ({"in_specs": (ap.by_path({"upp": P()}), None)}, r"params: .*'upp' matches nothing.*up"),
    ({"out_specs": (P(), P())}, r"out_specs does not fit result"),
    ({"out_specs": P("rows")}, r"for result: .*unknown mesh axis 'rows'"),
    ({"kwarg_specs": {"y": P()}}, r"kwarg_specs names 'y'.*params, x"),
    ({"kwarg_specs": {"x": P()}}, r"'x', which was passed by position"),
    ({"kwarg_specs": P("data")}, r"kwarg_specs must be a dict"),
    ({"op_specs": {"up/dot": P()}}, r"'up/dot' matches nothing.*up/dot_general"),
    ({"op_specs": {"up/tanh": P("rows")}}, r"up/tanh.*tiny\.py:\d+.*unknown mesh axis"),
    ({"op_specs": {1: P()}}, r"op_specs must be a dict from names"),
    ({"strategy": "fsdp"}, r"'auto' or 'propagate', not 'fsdp'"),
    ({"strategy": ["auto"]}, r"'auto' or 'propagate'"),
    ({"memory_limit": "lots"}, r"memory_limit: 'lots' is not a size"),
    ({"memory_limit": -1}, r"memory_limit: -1 is not a size"),
    ({"memory_limit": 80}, r"No plan fits in 80 B.*smallest peak"),
    ({"hardware": "h1000"}, r"Unknown hardware 'h1000'.*h100"),
    ({"rules": {"tanh": "a -> a"}}, r"ap\.Rule"),
    ({"plan": "plan.json"}, r"ap\.load_plan"),
    ({"static_argnums": 2}, r"static_argnums has 2, but the function has 2"),
    ({"static_argnums": "x"}, r"static_argnums takes .*static_argnames"),
    ({"donate_argnames": 0}, r"donate_argnames takes .*donate_argnums"),
    ({"donate_argnums": 1.5}, r"donate_argnums takes"),
    ({"static_argnames": "y"}, r"static_argnames names 'y'"),
    ({"static_argnums": 0}, r"static argument 0 is a dict, which is not hashable"),
    ({"static_argnums": 1, "donate_argnames": "x"}, r"both static and donated"),
    ({"static_argnums": -1, "donate_argnums": 1}, r"both static and donated"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_bad_options(mesh, options, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.parallelize(mlp, mesh, **options).plan(PARAMS, X)


def test_hardware_on_an_unknown_platform():
    with pytest.raises(ap.AutoparError, match=r"cpu, cuda, rocm or tpu.*'GPU'"):
        dataclasses.replace(ap.Hardware.preset("h100"), platform="GPU")


def test_dimension_that_does_not_divide(mesh):
    with pytest.raises(ap.AutoparError, match=r"for x: .*\(6, 16\).*4 does not divide 6.*Pad"):
        ap.parallelize(mlp, mesh, (None, P("model")))(PARAMS, X[:6])


def test_sharding_on_another_mesh(mesh):
    other = NamedSharding(make_mesh(data=8), P("data"))
    with pytest.raises(ap.AutoparError, match=r"mesh data=8, but .* data=2,model=4"):
        ap.parallelize(mlp, mesh, (None, other)).plan(PARAMS, X)


@pytest.mark.parametrize("not_a_mesh", [None, {"data": 8}, (2, 4)])
def test_no_mesh(not_a_mesh):
    with pytest.raises(ap.AutoparError, match=r"jax\.make_mesh"):
        ap.parallelize(mlp, not_a_mesh)


def test_decorator_without_the_keyword(mesh):
    with pytest.raises(ap.AutoparError, match=r"@ap\.parallelize\(mesh=mesh\)"):
        ap.parallelize(mesh)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[: x.argmax()].sum(),
        lambda x: [x for _ in range(x.argmax())],
        lambda x: x[x > 0],
        lambda x: np.sin(x),
    ],
)
def test_python_needs_a_traced_value(mesh, fn):
    line = f"test_errors.py:{fn.__code__.co_firstlineno}"
    with pytest.raises(ap.AutoparError, match=rf"{line}: .*Use lax.*static_argnums"):
        ap.parallelize(fn, mesh)(X)


@pytest.mark.parametrize("spec", [P("rows"), P("data", "data"), P(None, None, "data")])
def test_bad_constraint_names_its_line(mesh, spec):
    with pytest.raises(ap.AutoparError, match=r"test_errors\.py:\d+"):
        ap.parallelize(lambda x: lax.with_sharding_constraint(x, spec), mesh).plan(X[:6])


def test_argument_that_is_no_array(mesh):
    step = ap.parallelize(lambda x, options: x, mesh)
    with pytest.raises(ap.AutoparError, match=r"options\['modes'\] is a set.*nor hashable"):
        step(X, {"modes": {"fast"}})
    with pytest.raises(ap.AutoparError, match=r"options is a Foreign.*jnp\.asarray"):
        step(X, type("Foreign", (), {"__array__": lambda self: X})())
    with pytest.raises(ap.AutoparError, match=r"result\[1\] is a Box.*pytree"):
        ap.parallelize(lambda x: (x, dataclasses.make_dataclass("Box", ["x"])(x)), mesh)(X)
    with pytest.raises(ap.AutoparError, match=r"options .*int32"):
        step(X, 2**40)
    with pytest.raises(ap.AutoparError, match=r"options is a Ref .* cannot move"):
        step(X, jax.new_ref(jnp.asarray(X)))


def test_what_cannot_run(mesh):
    with pytest.raises(ap.AutoparError, match=r"ShapeDtypeStruct cannot be run"):
        ap.parallelize(jnp.sin, mesh)(jax.ShapeDtypeStruct((8,), np.float32))
    with pytest.raises(ap.AutoparError, match=r"AbstractMesh has no devices"):
        ap.parallelize(jnp.sin, AbstractMesh((8,), ("data",)))(X)


def test_the_functions_own_errors_pass_unchanged(mesh):
    with pytest.raises(TypeError, match="contracting dimensions"):
        ap.parallelize(lambda x: x @ x, mesh)(X)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        *((text, 80 * 10**9) for text in ("80GB", "80 gb", "80e9", "80,000,000,000", "80_000 MB")),
        *((text, 80 * 2**30) for text in ("80GiB", " 80 GiB ", "80g", "80Gi", "80\u00a0GiB")),
        ("1.5k", 1536),
        ("8e+10", 80 * 10**9),
        ("512 bytes", 512),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_type_them(size, count):
    assert parse_bytes(size) == count
    assert parse_bytes(format_bytes(count)) == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize(
    "size", ["", "GB", "1,5GB", "-1GB", "0", "80 GB/s", "1e999", "8 0GB", True, None, b"8", 10**400]
)
def test_what_is_no_size(size):
    with pytest.raises(ap.AutoparError, match="is not a size"):
        parse_bytes(size)
