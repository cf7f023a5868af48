"""What the real compilers make of FSDP's collectives under the plan's own flags."""

import jax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.compiled.comparison import peak_bytes
from autopar.compiled.hlo import Module, compiled_collectives
from autopar.selftest.decoder import RECIPES
from benchmarks import scanned
from benchmarks.gpu_replay import replay

pytestmark = [
    pytest.mark.compilers,
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

LARGE = 2**23  # bytes
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")


def is_matmul_or_kernel(module, statement):
    callees = (module.computations[name] for name in statement.called("calls"))
    within = [statement, *(each for callee in callees for each in callee)]
    return any(each.opcode in ("dot", "custom-call") for each in within)


def hidden(module, body):
    """For each large collective, whether a matmul or a kernel lies between its start and done."""
    found = {}
    for at, start in enumerate(body):
        if start.opcode.removesuffix("-start") in COLLECTIVES and max(start.sizes()) >= LARGE:
            done = next(i for i, each in enumerate(body) if start.name in each.inputs())
            is_async = start.opcode.endswith("-start") and '"is_sync":true' not in start.rest
            between = body[at + 1 : done]
            found[start.name] = is_async and any(is_matmul_or_kernel(module, s) for s in between)
    return found


@pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="its XLA leaves the gather of k and v, 16 MiB, only the residual's sum to hide behind",
)
def test_on_an_h100_every_large_collective_of_a_layer_has_work_to_hide_behind():
    model = scanned.Scanned(8, 4096, 14336, heads=32, kv_heads=8, vocab=32768, batch=16, seq=4096)
    mesh = ap.offline_mesh({"data": 8, "model": 1}, "h100")
    step = ap.parallelize(
        scanned.train_step(keep=("q", "k", "v", "out")),
        mesh,
        in_specs=model.specs(mesh, RECIPES["FSDP"]),
        donate_argnums=0,
    )
    module = Module(step.lower(*model.abstract_arguments()).compile().as_text())
    loops = [each for each in module.computations[module.entry] if each.opcode == "while"]
    forward, backward = (hidden(module, module.computations[x.called("body")[0]]) for x in loops)
    assert len(forward) >= 5
    assert any(name.startswith("reduce-scatter") for name in backward)
    assert [name for name, is_hidden in (forward | backward).items() if not is_hidden] == []


def test_on_an_h100_offloaded_residuals_and_state_leave_the_gpu_and_hold_up_only_the_update():
    model = scanned.Scanned(8, 8192, 28672, heads=64, kv_heads=8, vocab=8192, batch=8, seq=8192)
    mesh, args = ap.offline_mesh({"data": 8}, "h100"), model.abstract_arguments()
    for limit, kind in (("26GiB", "activations"), ("13GiB", "state")):
        step = ap.parallelize(scanned.train_step(), mesh, memory_limit=limit, donate_argnums=0)
        plan, compiled = step.plan(*args), step.lower(*args).compile()
        offloaded, spent = plan.summary()["offloaded_bytes"], replay(compiled.as_text())
        assert offloaded[kind] > 2**30
        assert plan.peak_bytes == pytest.approx(peak_bytes(compiled, "cuda"), rel=0.1)
        assert spent.total() < 1.05 * plan.step_seconds
        assert offloaded["state"] or spent["waiting"] < 0.05 * spent.total()


@pytest.mark.parametrize(("hardware", "devices"), [("v5p", 64), ("v6e", 16), ("tpu7x", 16)])
def test_over_a_whole_torus_a_gather_and_a_reduce_scatter_stay_what_they_are(hardware, devices):
    step = ap.parallelize(
        lambda x, w: x.T @ lax.tanh(x @ w),
        ap.offline_mesh({"d": devices}, hardware),
        in_specs=(P("d"), P("d")),
        out_specs=P("d"),
        strategy="propagate",
    )
    shapes = (devices * 4096, 1024), (1024, 1024)
    text = step.lower(*(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes)).compile().as_text()
    assert sorted(each.kind for each in compiled_collectives(text)) == list(COLLECTIVES[:2])
