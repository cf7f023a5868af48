"""`autopar selftest` passes where all is right, and fails for each kind of fault."""

import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from autopar import ops
from autopar.cli import selftest
from autopar.ops.attention import choice
from autopar.selftest import attention, collectives, qwen
from autopar.selftest.checks import Check, Result, Row, row_of, worst_of
from tests.support import make_mesh
from tests.training.support import Processes

PADDED = attention.Case("padded", (150, 0, 106), 4, 2, 80, True, "bounds", padding=32)


@pytest.fixture
def only(autopar, monkeypatch):
    """Runs the command with these checks in place of its own."""

    def run(*checks, words="--json"):
        monkeypatch.setattr(selftest, "_checks", lambda _: checks)
        code, out, _ = autopar(f"selftest {words}")
        return code, json.loads(out)["checks"] if words else out

    return run


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, g: (g * 1.05,))


def rounding_kernel(q, k, v, bounds, _, *, causal, kernel):
    """Dense attention that rounds its weights to bfloat16, as a GPU's kernels do."""
    tokens = jnp.arange(q.shape[1])
    ids = (tokens[:, None] >= bounds[:, None]).sum(-1)
    mask = (ids[:, :, None] == ids[:, None])[:, None]
    out = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal)
    return out * (tokens < bounds[:, -1:])[..., None, None]


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (lambda q, k, v, cu: (q, k, v, cu), None),
        (lambda q, k, v, cu: (q, k, v, cu.at[1, -1].add(1)), "output, dv"),
        (lambda q, k, v, cu: (q, steeper(k), v, cu), "dk"),
        (lambda q, k, v, cu: (q, k, v.at[0, 0, 0, 0].add(np.nan), cu), "output, dq, dk"),
    ],
)
def test_rounding_passes_and_a_wrong_kernel_fails(only, monkeypatch, fault, wrong):
    def kernel(q, k, v, bounds, _, **options):
        return rounding_kernel(*fault(q, k, v, bounds), None, **options)

    monkeypatch.setattr(ops, "flash_attn_unpadded", kernel)
    code, [row] = only(Check("attention", lambda: attention.compare(PADDED, "any")))
    assert (code, row["note"]) == ((1, f"Wrong: {wrong}.") if wrong else (0, ""))


def test_a_kernel_that_refuses_a_case_is_skipped_and_one_that_breaks_fails(only, monkeypatch):
    check = Check("attention", lambda: attention.compare(PADDED, "cudnn"))
    code, [row] = only(check)
    assert (code, row["status"]) == (0, "skipped") and "cpu has no cudnn kernel" in row["note"]

    monkeypatch.setitem(choice.KERNELS, "cpu", ("cudnn", "blockwise"))
    monkeypatch.setattr(choice, "_refusal", lambda *_: None)
    code, [row] = only(check)
    assert code == 1 and "fails to compile" in row["note"]


def test_a_wrong_collective_fails(only, monkeypatch):
    psum, mesh = lax.psum, make_mesh(data=2, model=2)
    monkeypatch.setattr(lax, "psum", lambda x, axes: psum(x, axes[-1]))
    code, [row] = only(next(collectives.checks(mesh)))
    assert (code, row["note"]) == (1, "Wrong: bfloat16 over data+model, float32 over data+model.")


def test_one_small_wrong_gradient_fails_though_the_losses_agree():
    def history(last):
        moments = [np.full(1000, 10.0), np.ones(4), np.full(4, last)]
        return [{"loss": 5.0, "grad_norm": 300.0, "moments": moments}]

    errors = qwen._errors(history(1.0), history(2.0))
    assert errors == {"losses": 0, "gradient norm": 0, "gradients": 0.5}


def test_a_crash_is_a_row_of_the_table_and_the_rest_go_on(only):
    def crash():
        raise RuntimeError("no | such\nstream")

    checks = Check("first", crash), Check("second", lambda: Result({"x": 1e-6}, 1e-4))
    code, out = only(*checks, words="")
    assert code == 1 and f"jax={jax.__version__}" in out and "devices: cpu=8" in out
    assert "| first  | FAILED |         |         | RuntimeError: no \\| such stream |\n" in out
    assert "| second | ok     | 1.0e-06 | 1.0e-04 |" in out and "1 ok, 0 skipped, 1 FAILED" in out


def test_a_hang_ends_with_the_table(autopar, monkeypatch, capsys):
    ended, codes = threading.Event(), []

    def hang():
        ended.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(selftest, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(selftest, "_checks", lambda _: [Check("all-gather", hang)])
    monkeypatch.setattr("os._exit", lambda code: (codes.append(code), ended.set()))
    assert "| all-gather | FAILED |" in autopar("selftest").out and codes == [1]


def test_one_host_that_fails_fails_the_row():
    wrong = row_of(Check("x", lambda: Result({"dq": 0.5}, 0.1)))
    found = worst_of([Row("x", "ok", error=0.01), wrong, Row("x", "skipped")])
    assert found == Row("x", "FAILED", "On host 1: Wrong: dq.", 0.5, 0.1)


WITHOUT_QWEN = """
import sys
from autopar.cli import main
from autopar.selftest import attention, qwen, speed
del attention.CASES[:-1]
qwen.checks, speed.ON_CPU = lambda mesh: [], speed.Decoder(1, 32, 64, 4, 4, 64, 1, 16)
sys.exit(main.main())
"""


@pytest.mark.slow
def test_it_passes_on_two_hosts(tmp_path):
    """CI runs the whole of it on one host, from the wheel."""
    words = ["-c", WITHOUT_QWEN, "selftest", "--json", "--fake-devices", "2"]
    processes = Processes(tmp_path / "logs", words, hosts=2)
    try:
        log = processes.finish().output(0)
    finally:
        processes.kill()
    report, _ = json.JSONDecoder().raw_decode(log[log.index('{\n  "version"') :])
    assert report["passed"] and (report["processes"], report["devices"]) == (2, {"cpu": 4})
    assert [row["status"] for row in report["checks"]] == ["ok"] * 11
    assert report["checks"][-1]["seconds"].keys() == {"autopar", "jit", "forecast"}
