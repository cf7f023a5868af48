import runpy
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.support import import_nnx, ints
from tests.training.support import ROOT

EXAMPLES = [ROOT / "examples" / f"train_with_{name}.py" for name in ("optax", "nnx")]
KERAS = pytest.param(ROOT / "examples/train_with_keras.py", marks=pytest.mark.keras)


def printed_losses(text):
    return [float(line.split()[3]) for line in text.splitlines() if line.startswith("step ")]


@pytest.fixture(params=[*EXAMPLES, KERAS], ids=lambda path: path.stem)
def script(request):
    if "nnx" in request.param.name:
        import_nnx()
    return request.param


@pytest.fixture
def run(script, monkeypatch, capsys):
    def run(folder, steps):
        monkeypatch.setattr("sys.argv", [str(script), str(folder), str(steps)])
        monkeypatch.setattr("autopar.training.join_hosts", lambda: None)  # JAX has started
        runpy.run_path(str(script), run_name="__main__")
        return printed_losses(capsys.readouterr().out)

    return run


def test_an_example_is_short_and_learns_and_resumes(script, run, tmp_path):
    assert len(script.read_text().splitlines()) < (70 if "keras" in script.name else 60)
    unbroken = run(tmp_path / "unbroken", 20)
    assert unbroken[-1] < unbroken[0] / 2
    assert run(tmp_path / "broken", 3) + run(tmp_path / "broken", 20) == unbroken


@pytest.mark.long
@pytest.mark.parametrize("script", EXAMPLES, indirect=True, ids=lambda path: path.stem)
def test_an_example_has_the_same_losses_on_two_hosts(script, run, start, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    first = start(script, tmp_path / "out", 3).finish().output()
    rest = start(script, tmp_path / "out", 6).finish().output()
    np.testing.assert_allclose(printed_losses(first + rest), run(tmp_path / "one", 6), rtol=1e-3)


@pytest.fixture(scope="module")
def rl():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/rollouts_and_training.py")))


@pytest.mark.slow
def test_rollouts_earn_more_as_the_weights_are_trained(rl, capsys):
    rl.main()
    rewards = printed_losses(capsys.readouterr().out)
    assert rewards[0] < 0.2 and rewards[-1] > 0.8


def test_the_cache_gives_the_logits_that_training_sees(rl):
    params, tokens = rl.init(rl.Sizes())[0], ints(0, 16, 4, 8)
    cache, forward = [[np.zeros((4, 8, 4, 8), np.float32)] * 2] * 2, jax.jit(rl.forward)
    for at in range(8):
        logits, cache = forward(params, tokens[:, at, None], cache, at)
    np.testing.assert_allclose(logits[:, 0], forward(params, tokens)[0][:, -1], atol=1e-5)


def test_sampling_and_training_get_their_own_layouts_and_the_weights_move_once(rl):
    mesh = jax.sharding.AbstractMesh((2, 8), ("hosts", "gpus"))
    sizes = rl.Sizes(layers=2, heads=32, head=128, vocab=32768, rollouts=32, tokens=1024)
    sampling, learning, publishing = rl.build(mesh, sizes, hardware="h100")[1]
    assert sampling.strategy_name == "data-parallel over hosts (2), tensor-parallel over gpus (8)"
    assert "tensor" not in learning.strategy_name
    assert publishing.in_shardings[0] == learning.in_shardings[0][0]
    assert publishing.out_shardings == sampling.in_shardings[0]
    held = sampling.summary()["memory_by_role"]
    assert held["K/V cache"] == 2 * 2 * (32 * 1024 * 4096 * 2) // 16
    assert 0 < publishing.wire_bytes <= held["weights"]
    assert not any("weights" in each.purpose for each in sampling.collectives)
    assert "batch of 32 rows" in sampling.explain()
