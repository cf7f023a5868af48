"""plan, check, rules, calibrate and demo."""

import json
import math
from pathlib import Path

import jax
import pytest
from jax.sharding import AbstractMesh

import autopar as ap
from autopar import progress
from autopar.cli import demo
from autopar.cost import calibration
from autopar.models import qwen2_vl as qwen
from autopar.training.placement import ParallelStep
from autopar.training.step import Recipe
from tests.models import chats

DOCS = Path(__file__).parents[2] / "docs"
TO_MATMUL = "--through expand --op dot_general"


def test_plan_as_text_json_page_and_file(autopar):
    line = "plan script.py:build --mesh data=2,model=4 --hardware v5e --memory-limit 1 GiB"
    code, out, _ = autopar(f"{line} --json --html plan.html --save plan.json")
    figures = json.loads(out)
    assert code == 0 and figures["forecast"] and figures["fits"]
    assert (figures["mesh"], figures["hardware"]) == ({"data": 2, "model": 4}, "v5e")
    assert figures["memory_limit"] == 2**30
    assert ap.load_plan("plan.json").peak_bytes == figures["peak_bytes"]
    assert Path("plan.html").read_text(encoding="utf-8").lower().startswith("<!doctype html")
    code, out, _ = autopar(line)
    assert code == 0 and "forecast" in out.lower() and "noise" not in out


def test_plan_keeps_a_scripts_options_unless_told_otherwise(autopar):
    own = json.loads(autopar("plan script.py:own_mesh --json").out)
    assert (own["mesh"], own["hardware"]) == ({"data": 4, "model": 2}, "cpu")
    assert own["strategy"] == "propagate"
    told = json.loads(autopar("plan script.py:own_mesh --json --mesh 8x2 --strategy auto").out)
    assert (told["mesh"], told["hardware"]) == ({"data": 8, "model": 2}, "h100")
    assert told["strategy"] == "auto"
    assert told["peak_bytes"] >= 4 * 4096**2  # the weight is still pinned whole


def test_plan_chooses_the_mesh(autopar):
    code, out, err = autopar("plan script.py:pinned --devices 128 --json")
    figures = json.loads(out)
    best, *_, last = figures["meshes"]
    assert code == 0 and "Mesh 2 of 8" in err
    assert best["mesh"] == figures["mesh"] and best["step_seconds"] == figures["step_seconds"]
    assert not last["fits"] and "128 does not divide 64" in last["reason"]
    assert "rows=2,columns=2" in autopar("plan script.py --devices 4 --axes rows,columns").out


@pytest.mark.parametrize("where", ["--mesh data=2", "--devices 2"])
def test_nothing_fits(autopar, where):
    code, out, err = autopar(f"plan script.py {where} --memory-limit 1MiB --json")
    assert code == 1 and "smallest peak" in err
    assert json.loads(out)["fits"] is False


def test_a_long_search_shows_progress_without_a_terminal(autopar, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert "Planning: " in autopar("plan script.py --mesh data=2").err


@pytest.mark.filterwarnings("default::autopar.AutoparWarning")
def test_check_a_script(autopar):
    line = f"check script.py:pinned --mesh data=4,model=1 {TO_MATMUL}"
    code, out, _ = autopar(line)
    assert code == 0 and "ok: 'data' passes through expand into dot_general" in out
    code, out, err = autopar(f"{line} --without-rule expand --json")
    (verdict,) = json.loads(out)["axes"]
    assert code == 1 and not verdict["reaches"] and "script.py:12" in verdict["text"]
    assert err.count("autopar: warning: expand at") == 1


def test_check_qwen(autopar):
    code, out, _ = autopar("check qwen2-vl-7b --mesh data=8,model=4 --json")
    verdicts = {verdict["axis"]: verdict["reaches"] for verdict in json.loads(out)["axes"]}
    assert (code, verdicts) == (0, {"data": True, "model": True})


@pytest.mark.slow
def test_plan_forecasts_the_step_that_finetune_runs(autopar):
    line = "plan qwen2-vl-tiny --mesh data=2 --hardware cpu --batch 3 --seq 64 --patches 16 --json"
    figures = json.loads(autopar(line).out)
    recipe = Recipe.without_files(qwen.preset("tiny"), batch=3, hardware="cpu")
    plan = ParallelStep(recipe, AbstractMesh((2,), ("data",)), 4, qwen.Sizes(64, 16)).plan
    for name in ("peak_bytes", "wire_bytes", "step_seconds"):
        assert figures[name] == getattr(plan, name)


@pytest.mark.parametrize("options", ["", "--lora 2 --grad-accum 2"])
@pytest.mark.slow
def test_plan_takes_a_models_folder_and_agrees_with_a_dry_run(autopar, options):
    chats.make_folder(Path("model"), "llama")
    Path("data.jsonl").write_text(f"{json.dumps(chats.chat('Q' * 20))}\n" * 4)
    shared = f"--mesh data=2 --hardware h100 --batch 4 --json {options}"
    run = json.loads(autopar(f"finetune --model model --data data.jsonl --dry-run {shared}").out)
    ((seq, _),) = (shape.values() for shape in run["shapes"])
    planned = json.loads(autopar(f"plan model --seq {seq} {shared}").out)
    assert run["rows"] == 4 and planned["tokens"] == 4 * seq
    assert planned["peak_bytes"] == run["peak_bytes"]
    assert planned["step_seconds"] == pytest.approx(run["step_seconds"], rel=0.02)


@pytest.mark.slow
def test_plan_qwen_72b(autopar):
    line = "plan qwen2-vl-72b --mesh data=32,model=8 --hardware h100 --batch 256 --seq 4096 --json"
    code, out, _ = autopar(line)
    figures = json.loads(out)
    assert code == 0 and figures["fallbacks"] == 0 and 0 < figures["mfu"] < 1
    assert 12 * 72e9 / 256 < figures["peak_bytes"] <= 80e9  # float32 weights and two moments


def test_rules(autopar):
    listed = json.loads(autopar("rules --json").out)["rules"]
    assert {name: row["rule"] for name, row in listed.items()} == {
        name: repr(rule) for name, rule in ap.RULES.items()
    }
    code, out, _ = autopar("rules topk")
    assert code == 0 and repr(ap.RULES["topk"]) in out and "dot_general" not in out


def test_the_table_of_ops_is_current(autopar):
    page = (DOCS / "ops_table.md").read_text(encoding="utf-8")
    assert page == autopar("rules --markdown").out, "Run `make docs`."


@pytest.mark.parametrize("devices", [1, 4])
def test_calibrate_writes_hardware_that_plans(autopar, monkeypatch, devices):
    monkeypatch.setattr(
        calibration, "_ON_CPU", calibration.Workload(32, "float32", 2**12, 2**12, 1)
    )
    code, out, _ = autopar(f"calibrate --devices {devices} --out here.json")
    hardware, preset = ap.Hardware.load("here.json"), ap.Hardware.preset("cpu")
    assert code == 0 and out.count("  measured") == (2 if devices == 1 else 4)
    assert hardware.flops != preset.flops and math.isfinite(hardware.flops)
    assert (hardware.link_bandwidth == preset.link_bandwidth) == (devices == 1)
    figures = json.loads(autopar("plan script.py --mesh data=2 --hardware here.json --json").out)
    assert figures["hardware"] == "cpu, measured"


def test_calibration_turns_times_into_the_cost_models_rates(monkeypatch):
    def seconds(mesh, work, shape, *_):
        return {(10, 10): 2.0, (1000,): 3.0, (4,): 1.0, (100,): 7.0}[shape]

    monkeypatch.setattr(calibration, "_seconds", seconds)
    workload = calibration.Workload(10, "float32", 4000, 400, 1)
    hardware, _ = calibration.calibrate(jax.devices()[:4], workload)
    assert (hardware.flops, hardware.memory_bandwidth) == (1000, 4000)
    assert (hardware.link_bandwidth, hardware.link_latency) == (2 * 3 / 4 * 400 / 6, 1 / 4)


@pytest.mark.filterwarnings("default::autopar.AutoparWarning")
@pytest.mark.slow
def test_demo_without_the_rule_for_expand(autopar):
    code, out, _ = autopar("demo --without-rule expand")
    assert code == 1 and out.count("\n== ") == 1  # it stops before the second plan, and training
    assert "missing rule" in out and "common/vision.py:" in out


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 4])  # CI runs the installed command on 8
def test_demo(autopar, devices):
    picture = qwen.sample_pictures()["rocket"]
    Path("mine.png").write_bytes(picture.read_bytes())
    code, out, _ = autopar(f"demo --devices {devices} --image mine.png --steps 3 --json")
    figures = json.loads(out)
    assert code == 0 and math.prod(figures["mesh"].values()) == devices
    assert [v["reaches"] for verdicts in figures["checks"].values() for v in verdicts] == [True] * 3
    reference = figures["losses"].pop("one device")
    assert reference[-1] < reference[0]
    assert list(figures["losses"].values()) == [pytest.approx(reference, rel=1e-4)] * 2


@pytest.mark.slow
def test_demo_ends_with_a_caption_that_it_learned_and_a_command(autopar):
    code, out, _ = autopar("demo --devices 2")
    *_, caption, _, _, command = out.splitlines()
    assert code == 0 and caption.strip() == repr(f"The {next(iter(qwen.sample_pictures()))}.")
    assert command.strip().startswith("autopar plan") and out.count("\nThis shows") == 4


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [1.001, math.nan])
def test_demo_fails_if_a_loss_differs(autopar, monkeypatch, wrong):
    losses = {"one device": [2.0, 1.0], "automatic": [2.0, wrong]}
    monkeypatch.setattr(demo, "_compiled", lambda *_: {})
    monkeypatch.setattr(demo, "_train", lambda *_: (losses, {}))
    code, out, _ = autopar("demo")
    assert code == 1 and "FAILED: the losses differ" in out
