"""What a run says of its records before step 1, and what `--dry-run` forecasts."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from autopar import AutoparError, Hardware, models, training
from autopar.api import limits
from autopar.cli.main import main
from autopar.training.reading import PICTURE_TOKENS, Reading
from tests.support import make_mesh
from tests.training.support import command

POD = ("--dry-run", "--hardware", "h100", "--mesh", "data=2")


def dry_run(job, capsys, *more, code=0):
    assert main([str(word) for word in [*command(job)[2:], *POD, "--json", *more]]) == code
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def add_record(job, answer, **fields):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]
    with job.data.open("a") as file:
        file.write(json.dumps({"messages": turns, **fields}) + "\n")


@pytest.mark.slow
def test_it_counts_all_files_and_writes_nothing(job, capsys):
    processor = models.Processor(job.model, max_pixels=job.max_pixels)
    examples = [processor.encode(record) for record in models.Conversations(job.data)]
    second = shutil.copy(job.data, job.data.with_name("second.jsonl"))
    add_record(job, "a" * 600, licence_id=7)
    job = replace(job, steps=None, epochs=1.5, batch=4, skip_long=True)
    figures, log = dry_run(job, capsys, "--data", second)

    tokens = 2 * sum(len(example.input_ids) for example in examples)
    labels = 2 * sum(int((example.labels != -100).sum()) for example in examples)
    counts = {"records": 8, "pictures": 8, "tokens": tokens, "labels": labels, "skipped": 1}
    assert figures.items() >= (counts | {"steps": 3, "unused_fields": ["licence_id"]}).items()
    assert f"8 records, 8 pictures, {tokens:,} tokens and {labels} labels" in log
    assert "Skipped 1 record over 512" in log and log.count("licence_id") == 1
    assert 0 < figures["token_padding"] < 0.5 and 0 < figures["patch_padding"] < 1
    assert figures["peak_bytes"] > 0 and figures["step_seconds"] > 0
    assert not job.out.exists()


@pytest.mark.slow
def test_advice_on_memory_is_in_the_commands_own_flags(job, capsys):
    job.data.write_text(job.data.read_text() * 10)
    add_record(job, "a" * 400)
    figures, log = dry_run(replace(job, batch=2, memory_limit="100kB"), capsys, code=1)
    assert figures["fits"] is False
    assert "--lora 16" in log and "--freeze-vision" in log and "memory_limit" not in log
    assert "memory is set by 1 record" in log and "line 41" in log


@pytest.mark.parametrize("asked", [None, 4000 * 3000])
def test_a_phone_photo_is_shrunk_unless_more_is_asked_for(job, asked):
    path = job.model / "preprocessor_config.json"
    limits = {"size": None, "min_pixels": 3136, "max_pixels": 12_845_056}
    path.write_text(json.dumps(json.loads(path.read_text()) | limits))
    Image.new("RGB", (4000, 3000)).save(job.data.parent / "pictures/astronaut.png")
    job = replace(job, max_pixels=asked, max_tokens=20_000)
    counts = Reading.of(job).processor(job).count(models.Conversations(job.data)[0])
    if asked:
        assert counts.patches > 60_000
    else:
        assert counts.shrunk == 1 and 0.9 < counts.patches / (4 * PICTURE_TOKENS) <= 1


@pytest.mark.slow
def test_a_run_asks_the_compiler_before_it_loads_weights_and_a_dry_run_never(job, monkeypatch):
    hardware = replace(Hardware.preset("cpu"), memory_bytes=2**30)
    mesh, job = make_mesh(data=2), replace(job, batch=2, steps=1, hardware=hardware)
    monkeypatch.setattr(limits.thresholds, "UNCHECKED", 1e-9)
    monkeypatch.setattr(limits.thresholds, "COMPILATIONS", 1)
    monkeypatch.setattr(limits, "_compiled_bytes", lambda _: 2**31)
    monkeypatch.delattr(models, "load")
    assert training.dry_run(job, mesh).figures["fits"]
    with pytest.raises(AutoparError, match=r"as compiled.*\n.*--lora"):
        training.finetune(job, mesh)
