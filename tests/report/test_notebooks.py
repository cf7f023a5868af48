"""The notebooks run, and read well unrun. `jupyter execute --inplace FILE` saves new outputs."""

import re
from pathlib import Path

import pytest

from tests.models.test_published import skip_without_the_hub

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def assert_reads_well(notebook):
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and not [output for output in outputs if output.output_type == "error"]
    shown = [output.get("data", {"text/plain": output.get("text")}) for output in outputs]
    text = "".join(part for each in shown for kind, part in each.items() if "text" in kind)
    assert not re.findall(r"(?<![\w*<./])/\w+/[\w./-]+|ipykernel_\d+", text)  # a machine's path


def test_none_is_missing():
    assert len(NOTEBOOKS) == 6


@each_notebook
def test_saved_with_outputs(path):
    assert_reads_well(nbformat.read(path, as_version=4))


def marked(path):
    mark = pytest.mark.long if "lora" in path.stem else pytest.mark.slow
    return pytest.param(path, marks=mark, id=path.stem)


@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS])
def test_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    if "lora" in path.stem:
        skip_without_the_hub()
    notebook = nbformat.read(path, as_version=4)
    assert_reads_well(nbclient.execute(notebook, cwd=tmp_path, timeout=600))
