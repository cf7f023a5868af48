"""Help, exit codes, and what people type."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from autopar import AutoparError
from autopar.cli import main
from autopar.cli.common import parse_mesh, positive

ROOT = Path(__file__).parents[2]


def test_help_lists_the_commands_and_exit_codes(autopar):
    code, out, _ = autopar("--help")
    assert code == 0 and "exit codes" in out
    assert all(re.search(rf"^ +{name}\s+[A-Z]", out, re.MULTILINE) for name in main.COMMANDS)
    assert autopar("") == (2, out, "")


@pytest.mark.parametrize("command", ["", *main.COMMANDS])
def test_examples_in_the_help_parse(autopar, command):
    code, out, _ = autopar(f"{command} --help")
    examples = re.findall(r"^ +autopar ([a-z].*)", out.replace("\\\n", " "), re.MULTILINE)
    assert code == 0 and examples
    for example in examples:
        words = shlex.split(example.partition(" > ")[0], comments=True)
        assert main._parser(words[0]).parse_args(words).command == words[0]


def test_version_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "autopar", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert re.fullmatch(r"autopar .+, jax \d.+\n", done.stdout)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert {"autopar", "jax", "jaxlib"} & imported == {"autopar"}


@pytest.mark.parametrize(
    "text",
    ["data=2,model=4", "data=2 model=4", " data = 2, model = 4,", "data:2;model:4", "2x4", "2, 4"],
)
def test_meshes_as_people_type_them(text):
    assert list(parse_mesh(text).items()) == [("data", 2), ("model", 4)]


@pytest.mark.parametrize(
    "text", ["", "data", "data=0", "data=-2", "data=2.5", "a=2,a=2", "2x2x2", "a=4096,b=4096"]
)
def test_what_is_no_mesh(text):
    with pytest.raises(AutoparError, match="The mesh"):
        parse_mesh(text)


def test_counts():
    assert [positive(text) for text in ("4096", "4,096", "4k", "4K", "4_096")] == [4096] * 5
    for text in ("0", "-1", "1.5", "4,5", "many"):
        with pytest.raises(argparse.ArgumentTypeError):
            positive(text)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plam", "invalid choice"),
        ("plan qwen2-vl-9b --mesh data=2", "no preset '9b'"),
        ("plan llama --mesh data=2", "Unknown target 'llama'"),
        ("plan script.py", "Say which mesh"),
        ("plan script.py:pinned", "Give --mesh"),
        ("plan absent.py:build --mesh data=2", "no file absent.py"),
        ("plan script.py:biuld --mesh data=2", "no function 'biuld'.*build"),
        ("plan script.py:layer --mesh data=2", r"Cannot call layer\(w, x\)"),
        ("plan script.py:only_the_function --mesh data=2", r"must return \(fn, args\)"),
        ("plan script.py:mistaken --mesh data=2", r"script.py:28.*\n.*w @ x.*\nTypeError"),
        ("plan script.py --mesh data=2 --batch 4", "--batch is for a model"),
        ("plan script.py --mesh data=2 --devices 2", "not allowed with"),
        ("plan script.py --mesh data=2 --axes a,b", "--axes goes with --devices"),
        ("plan script.py --mesh data=2 --hardware h1000", "Unknown hardware"),
        ("plan script.py --mesh data=2 --hardware none.json", "Cannot read none.json"),
        ("plan script.py --mesh data=2 --memory-limit lots", "'lots' is not a size"),
        ("plan script.py --mesh data=2 --html no/plan.html", "folder does not exist"),
        ("plan script.py --mesh data=2 --save .", "it is a folder"),
        ("plan script.py --mesh data=2 --save script.py", "would overwrite"),
        ("check qwen2-vl-tiny --mesh dp=2", "no use for an axis named 'dp'"),
        ("check qwen2-vl-tiny --mesh fsdp=2 --batch 3", "2 does not divide 3"),
        ("check script.py --mesh data=1", "splits nothing"),
        ("check script.py --mesh data=2 --axis rows", "'rows' is unknown"),
        ("rules top-k", "Did you mean"),
        ("demo --without-rule expnad", "Did you mean expand"),
        ("demo --image script.py", "script.py"),
        ("demo" + " --image a.png" * 5, "at most 4"),
        ("demo --devices 9", "this host has 8"),
        ("calibrate --out machine.txt", "must end in .json"),
    ],
)
def test_a_mistake_gets_a_message_and_code_2(autopar, line, message):
    code, out, err = autopar(line)
    assert (code, out) == (2, "")
    assert re.search(message, err) and "Traceback" not in err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef build(:\n", r"broken.py:2 is not valid Python.*\n +def build\(:"),
        ("x = 1\nimport absent\n", r"broken.py:2.*\n +import absent\nModuleNotFoundError"),
        ("def build():\n    return 1 / 0\n", r"broken.py:2, in build\n.*\nZeroDivisionError"),
        ("\0", r"broken.py:1 is not valid Python"),
    ],
)
def test_an_error_in_a_script_shows_its_line(autopar, source, message):
    Path("broken.py").write_text(source)
    code, _, err = autopar("plan broken.py:build --mesh data=2")
    assert code == 2 and re.search(message, err)


def test_a_fault_of_autopars_own_keeps_its_traceback(autopar, monkeypatch):
    monkeypatch.setattr("autopar.cli.rules.FAMILIES", None)
    with pytest.raises(AttributeError):
        autopar("rules")
