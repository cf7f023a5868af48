import runpy

import numpy as np
import pytest

from tests.support import import_nnx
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
