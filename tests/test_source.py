"""The manual's map of the source is complete, and imports follow its order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAP = (ROOT / "docs/design.md").read_text(encoding="utf-8").partition("## The source")[2]
ROWS = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", MAP, re.MULTILINE))


def test_every_folder_and_single_file_is_named():
    entries = [path for path in (ROOT / "autopar").iterdir() if not path.name.startswith("_")]
    assert {path.name for path in entries if path.is_dir()} == ROWS.keys()
    assert [path for path in entries if path.suffix == ".py" and f"`{path.stem}`" not in MAP] == []


@pytest.mark.parametrize("folder", ROWS)
def test_a_folder_has_the_files_listed_and_imports_only_from_below(folder):
    files = list((ROOT / "autopar" / folder).rglob("*.py"))
    assert {file.stem for file in files} - {"__init__"} == set(re.findall(r"`(\w+)`", ROWS[folder]))
    above = list(ROWS)[: list(ROWS).index(folder)]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    assert set(re.findall(r"^ *from autopar\.(\w+)", text, re.MULTILINE)).isdisjoint(above)
