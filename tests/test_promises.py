"""What the release wrote still opens, and what it offered is still there."""

import json
import shutil
from pathlib import Path

import pytest

import autopar as ap
from autopar import training
from autopar.models import qwen2_vl as qwen
from tests import surface
from tests.support import make_mesh

RELEASED = Path(__file__).parent / "data" / "released"
SLOW_COMMANDS = ("calibrate", "demo")


def released(name):
    return json.loads((RELEASED / name).read_text())


def broken_calls(old, new):
    """The parameters by which a call that worked would now fail, or mean something else."""

    def parsed(rows):
        split = (
            (kind, *rest.partition("=")[::2]) for kind, rest in (r.split(" ", 1) for r in rows)
        )
        return {name: (at, kind, default) for at, (kind, name, default) in enumerate(split)}

    def still_works(name, at, kind, default):
        if name not in now:
            return False
        new_at, new_kind, new_default = now[name]
        takes_it = new_kind == kind or (new_kind == "positional_or_keyword" and "only" in kind)
        in_place = new_at == at or not kind.startswith("positional")
        return takes_it and in_place and default in ("", new_default)

    before, now = parsed(old), parsed(new)
    needed = [name for name, (_, kind, default) in now.items() if not default and "var" not in kind]
    changed = [name for name, row in before.items() if not still_works(name, *row)]
    return changed + [name for name in needed if name not in before]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, c=2, d=3: 0, []),
        (lambda a=0, b=1, *more, c=2, **options: 0, []),
        (lambda a, d=3, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=3: 0, ["b", "c"]),
        (lambda x, b, *, c=2: 0, ["a", "b", "x"]),
    ],
)
def test_which_changes_break_a_call(now, broken):
    before = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert broken_calls(before, surface.parameters(now)) == broken


def test_every_name_and_parameter_is_still_there():
    objects, faults = surface.public_objects(), {}
    for path, before in released("names.json").items():
        owner, _, attribute = path.partition(":")
        home = surface.attributes(objects[owner]) if attribute and owner in objects else objects
        if (name := attribute or owner) not in home:
            faults[path] = "is gone"
        elif before and (broken := broken_calls(before, surface.parameters(home[name]))):
            faults[path] = broken
    # The release marks `behaviour` as internal. True and False mean for `remat` what they did, and
    # its default now leaves the choice to the planner, which changes no value. CHANGELOG.md has
    # the upgrade step for `save_dtype`.
    job = ["remat", "save_dtype"]
    del faults["autopar.ops.attention.kernel_for"]  # which no doc named
    assert faults == {"autopar.Rule": ["behaviour"], "autopar.training.Job": job}


def test_every_flag_keeps_its_default():
    before, now = released("flags.json"), surface.flags()
    optional = {flag: default for flag, default in before.items() if default != "required"}
    assert before.keys() - now.keys() == set()
    changed = {"finetune --no-remat": "None", "finetune --save-dtype": "None"}
    assert {flag: now[flag] for flag in optional} == optional | changed
    needed = {flag for flag, default in now.items() if default == "required"}
    old_commands = {flag.split()[0] for flag in before}
    assert {flag for flag in needed if flag.split()[0] in old_commands} <= before.keys()


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_COMMANDS))
        for name in surface.JSON_COMMANDS
    ],
)
def test_every_json_key_is_still_printed(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    now = surface.json_keys(surface.JSON_COMMANDS[command])
    assert set(released("json_keys.json")[command]) - set(now) == set()


def test_a_hardware_file_gives_its_own_figures():
    path, figures = RELEASED / "hardware.json", released("hardware.json")
    plan = ap.parallelize(surface.mlp, make_mesh(data=2), hardware=str(path)).plan(
        *surface.ARGUMENTS
    )
    del figures["format"], figures["version"]
    assert {name: getattr(plan.hardware, name) for name in figures} == figures


def test_a_snapshot_still_matches(monkeypatch):
    monkeypatch.delenv("AUTOPAR_UPDATE_SNAPSHOTS", raising=False)
    ap.testing.assert_snapshot(surface.mlp_plan(), RELEASED / "snapshot.txt")


def figures(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [line[name] for line in lines for name in ("loss", "grad_norm", "weight_norm")]


@pytest.mark.slow
def test_a_run_resumes_as_it_would_have_in_the_release(tmp_path):
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    assert qwen.load(out)[0] == qwen.load_config(RELEASED / "model")
    job = training.Job(RELEASED / "model", RELEASED / "data.jsonl", out, 4, 2, from_scratch=True)
    training.finetune(job, make_mesh(data=1))
    kept = (RELEASED / "run" / "metrics.jsonl").read_text()
    assert (out / "metrics.jsonl").read_text().startswith(kept)  # with its speeds, so not redone
    wanted = figures(RELEASED / "metrics_after_4_steps.jsonl")
    assert figures(out / "metrics.jsonl") == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_a_run_goes_on_reading_its_records_as_the_release_did(tmp_path):
    """A new run reads all but the last of them differently, or refuses them."""
    stored, others = RELEASED / "misread", shutil.ignore_patterns("check*", "metr*")
    model = shutil.copytree(RELEASED / "run", tmp_path / "model", ignore=others)
    shutil.copy(stored / "chat_template.jinja", model)
    out = shutil.copytree(stored / "run", tmp_path / "run")
    for steps in (3, 4):  # from the release's checkpoint, and then from today's
        job = training.Job(model, stored / "data.jsonl", out, steps, 3, lora=1, max_pixels=256)
        training.finetune(job, make_mesh(data=1))
    assert (
        (out / "metrics.jsonl").read_text().startswith((stored / "run/metrics.jsonl").read_text())
    )
    wanted = figures(stored / "metrics_after_4_steps.jsonl")
    assert figures(out / "metrics.jsonl") == pytest.approx(wanted, rel=1e-5)
