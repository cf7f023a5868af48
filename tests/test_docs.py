"""Every example of the manual runs, top to bottom on each page."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import jax.numpy as jnp
import pytest

from autopar.cli.main import _parser, main
from autopar.models import qwen2_vl as qwen
from tests.models.fixtures import make_model_folder
from tests.support import import_nnx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language="python"):
    """`py` is Python that needs a GPU's compiler: tests/compilers runs it."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    # Blank lines in front give a traceback the page's own line numbers.
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def commands(page, start="autopar"):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words[1:] for words in map(shlex.split, lines) if words[:1] == [start]]


def each_page(has, slow=lambda page: False):
    pages = [
        pytest.param(p, id=p.name, marks=[pytest.mark.slow] * slow(p)) for p in PAGES if has(p)
    ]
    return pytest.mark.parametrize("page", pages)


@pytest.fixture
def files(tmp_path, monkeypatch, quick_compilation):
    """Those that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("autopar.cli.finetune._cache_programs", lambda out: None)
    make_model_folder(tmp_path / "my_model")
    shutil.copyfile(qwen.sample_pictures()["cat"], "cat.png")
    Path("train.jsonl").write_text(blocks(ROOT / "docs/data.md", "json")[0].lstrip())
    Path("my_script.py").write_text(blocks(ROOT / "docs/cli.md")[0])


@each_page(blocks, slow=lambda page: page.stem == "finetuning")
def test_page_runs(page, files, monkeypatch):
    module = ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look there
    for block in blocks(page):
        if "import nnx" in block:
            import_nnx()
        exec(compile(block, str(page), "exec"), vars(module))
    if page.name == "README.md":  # plain JAX has evaluated the weights that came back split
        assert not any(w.is_fully_replicated for w in module.weights.values())
        assert jnp.isclose(module.after, module.step(module.weights, module.batch)[1], rtol=1e-4)


@each_page(commands, slow=lambda page: True)
def test_commands_run(page, files):
    assert [words for words in commands(page) if main(words)] == []


def test_the_command_for_slurm_parses():
    ((program, *words),) = commands(ROOT / "docs/pods.md", "srun")
    assert program == "autopar" and _parser(words[0]).parse_args(words).steps


@pytest.mark.slow
def test_the_tests_of_the_page_on_testing_pass(files):
    Path("test_page.py").write_text("".join(blocks(ROOT / "docs/testing.md")))
    subprocess.run([sys.executable, "-m", "pytest", "--fake-devices", "8"], check=True)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@each_page(prose)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        if not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]

    links = re.findall(
        r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))
    )
    assert [link for link in links if not leads_somewhere(*link)] == []
