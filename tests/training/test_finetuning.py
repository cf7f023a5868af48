"""`finetune` in this process: what it learns, and how it stops."""

import json
import resource
import shutil
import signal
import threading
import time
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from autopar import AutoparError, thresholds, training
from autopar.cli.main import main
from autopar.models import qwen2_vl as qwen
from autopar.training.corpus import Corpus, survey
from tests.models import chats, fixtures
from tests.support import make_mesh
from tests.training.support import command, losses, make_job, metrics, plain_losses, saved_steps


def files(job):
    return {path: path.stat().st_mtime_ns for path in job.out.glob("*.*")}


def terminate_after_step(job, step):
    def watch():
        while len(metrics(job)) < step:
            time.sleep(0.005)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.slow
def test_the_tiny_model_learns_a_caption_for_each_picture_across_a_sigterm(tmp_path, capsys):
    job = make_job(tmp_path, batch=4, steps=40, dtype="bfloat16", freeze_vision=True)
    mesh = make_mesh(data=2)
    terminate_after_step(job, 2)
    with pytest.raises(training.Stopped):
        training.finetune(job, mesh)
    assert saved_steps(job) == [len(metrics(job))] and not (job.out / "config.json").exists()
    training.finetune(job, mesh)
    assert len(losses(job)) == job.steps
    with pytest.raises(AutoparError, match="holds no saved step"):
        training.export(job.model)

    before, after = (qwen.load(folder)[1] for folder in (job.model, job.out))
    jax.tree.map(np.testing.assert_array_equal, before["vision"], after["vision"])
    assert after["text"]["embed"].dtype == np.float32

    pictures = {name: job.data.parent / f"pictures/{name}.png" for name in fixtures.CAPTIONS}
    generator = training.Generator(job.out, make_mesh(model=8))
    for name, caption in fixtures.CAPTIONS.items():
        prompt = generator.processor.encode_prompt(fixtures.QUESTION, [pictures[name]])
        assert generator.answer(prompt) == caption
    stopped = tmp_path / "stopped"  # as a run is before it writes its model
    shutil.copytree(job.out / "checkpoints", stopped / "checkpoints")
    words = ["--model", stopped, "--image", pictures["cat"]]
    assert main(["generate", *map(str, words), "--prompt", fixtures.QUESTION]) == 0
    assert capsys.readouterr().out == "A cat.\n"
    assert training.export(stopped) == job.steps
    jax.tree.map(np.testing.assert_array_equal, qwen.load(stopped)[1], after)

    written = files(job)
    for steps in (job.steps, 1):
        training.finetune(replace(job, steps=steps), mesh)
    other = fixtures.make_model_folder(tmp_path / "other")
    qwen.save(other, qwen.load_config(other), after)
    (shorter := job.data.with_name("3.jsonl")).write_text(job.data.read_text().split("\n", 1)[1])
    for change, message in (
        ({"batch": 2}, "--batch is 2, not 4.*--accept-changes"),
        ({"seed": 1}, "--seed is 1, not 0"),
        ({"data": shorter}, "--data has other contents"),
        ({"model": other, "accept_changes": True}, "--model has other contents"),
        ({"freeze_vision": False}, "--freeze-vision is False, not True"),
    ):
        with pytest.raises(AutoparError, match=message):
            training.finetune(replace(job, steps=100, **change), mesh)
    assert files(job) == written


@pytest.mark.slow
def test_a_non_finite_loss_stops_the_run_and_saves_nothing(job):
    """The weights are sound, so only the guard on the loss can tell."""
    settings = json.loads((job.model / "preprocessor_config.json").read_text())
    (job.model / "preprocessor_config.json").write_text(json.dumps(settings | {"image_std": 1e-38}))
    job = replace(job, checkpoint_every=1, freeze_vision=True, remat=False)
    with pytest.raises(AutoparError, match="loss of step 1 is non-finite"):
        training.finetune(job, make_mesh(data=1))
    assert not saved_steps(job) and not metrics(job)


@pytest.mark.long
def test_a_run_whose_optimizer_state_is_on_the_host_trains_and_resumes(job, monkeypatch):
    monkeypatch.setattr(thresholds, "LEAST_OFFLOAD", 1024)
    job, mesh = replace(job, hardware="h100", memory_limit="min"), make_mesh(data=1, model=2)
    plan = training.dry_run(job, mesh).plan
    assert plan.summary()["offloaded_bytes"]["state"] > 0
    training.finetune(replace(job, steps=2), mesh)
    training.finetune(job, mesh)
    np.testing.assert_allclose(losses(job), plain_losses(job, 4), rtol=1e-3)


@pytest.mark.long
def test_faults_leave_the_last_good_checkpoint_and_the_run_goes_on_from_it(tmp_path, caplog):
    job, mesh = make_job(tmp_path, steps=2, batch=2, checkpoint_every=1), make_mesh(data=2)
    training.finetune(job, mesh)
    job = replace(job, steps=4)
    with pytest.raises(AutoparError, match=r"step 3 is non-finite.*checkpoint is step 2"):
        training.finetune(replace(job, lr=1e30), mesh)
    assert "--lr is 1e+30, not 0.003" in caplog.text

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        with pytest.raises(AutoparError, match=r"Cannot save step 3.*File too large"):
            training.finetune(job, mesh)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert saved_steps(job) == [1, 2]

    with (job.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    picture = job.data.parent / "pictures/cat.png"
    picture.write_bytes((whole := picture.read_bytes())[:-300])
    with pytest.raises(AutoparError, match="line 2: Cannot use the picture"):
        training.finetune(job, mesh)
    assert saved_steps(job)[-1] == len(metrics(job))
    assert not (job.out / "checkpoints/sizes.npz").exists()

    picture.write_bytes(whole)
    training.finetune(job, mesh)
    np.testing.assert_allclose(losses(job), plain_losses(job, 4), rtol=1e-3)


@pytest.mark.long
def test_200_pictures_of_different_sizes_compile_a_handful_of_steps(job, caplog):
    rng, lines = np.random.default_rng(0), []
    for number in range(200):
        width, height = 20 + number * 2, int(rng.integers(20, 400))
        Image.new("RGB", (width, height), (number, 0, 0)).save(job.data.with_name(f"{number}.jpg"))
        turns = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": str(number)}]
        lines.append(json.dumps({"conversations": turns, "image": f"{number}.jpg"}) + "\n")
    job.data.write_text("".join(lines))
    job = replace(job, steps=100, batch=2, max_pixels=400 * 400, from_scratch=True)
    with jax.log_compiles():
        training.finetune(job, make_mesh(data=2, model=2))
    assert 2 <= caplog.text.count("Finished XLA compilation of jit(step)") <= 8
    assert sum(line["labels"] for line in metrics(job)) == sum(len(f"{n}.") for n in range(200))


@pytest.mark.transformers
def test_transformers_loads_the_result_and_has_the_next_steps_loss(job):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    job, mesh = replace(job, steps=2, batch=4), make_mesh(data=2)
    training.finetune(job, mesh)
    model, report = transformers.Qwen2VLForConditionalGeneration.from_pretrained(
        job.out, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    transformers.AutoImageProcessor.from_pretrained(job.out)

    processor, total, count = qwen.Processor(job.out, max_pixels=job.max_pixels), 0, 0
    for example in map(processor.encode, qwen.Conversations(job.data)):
        (picture,), labels = example.images, (example.labels != -100).sum()
        inputs = {"input_ids": [example.input_ids], "labels": [example.labels]}
        inputs["image_grid_thw"] = [picture.grid]
        if int(transformers.__version__.split(".")[0]) >= 5:
            inputs["mm_token_type_ids"] = [example.input_ids == processor.config.image_token_id]
        tensors = {name: torch.tensor(np.int64(rows)) for name, rows in inputs.items()}
        loss = model(pixel_values=torch.tensor(picture.pixel_values), **tensors).loss
        total, count = total + loss.item() * labels, count + labels
    training.finetune(replace(job, steps=3), mesh)
    np.testing.assert_allclose(losses(job)[2], total / count, rtol=1e-4)


def refusal(job, capsys, *more):
    assert main([str(word) for word in [*command(job)[2:], *more]]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not valid JSON"),
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no assistant turn"),
        ('{"messages": [{"role": "user", "content": "Hi"}], "image": "gone.png"}', "no picture"),
        ('{"messages": [{"role": "assistant", "content": "%s"}]}' % ("a" * 600), "limit is 512"),
    ],
)
def test_a_bad_last_record_is_named_before_any_step(job, capsys, line, message):
    job.data.write_text(job.data.read_text() * 5 + "\n" + line)
    error = refusal(job, capsys)
    assert "captions.jsonl, line 22: " in error and message in error
    assert not metrics(job)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP", "GIF"])
def test_a_truncated_picture_is_named_before_any_step(job, capsys, kind):
    path = job.data.parent / "pictures/rocket.png"
    Image.open(qwen.sample_pictures()["rocket"]).save(path, kind)
    qwen.Processor(job.model).measure(qwen.Conversations(job.data)[3])
    path.write_bytes(path.read_bytes()[:-300])
    assert "captions.jsonl, line 4: Cannot use the picture" in refusal(job, capsys)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--mesh", "data=3"], "has 3 devices, but JAX sees 8"),
        (["--merge", 4], "--merge must be at most --batch (3)"),
        (["--lr", "nan"], "--lr must be 0 or more"),
        (["--decay-steps", 2], "above --warmup"),
        (["--out", "file://folder"], "is a URL"),
        (["--epochs", 1], "gives the run two lengths"),
        (["--eval-every", 2], "needs --eval-data or --eval-fraction"),
        (["--lora-alpha", 2], "needs --lora RANK"),
        (["--lora-targets", "q_proj"], "needs --lora RANK"),
        (["--lora", 1, "--lora-targets", "lm_head"], "names no matrix"),
        (["--lora", 1, "--lora-targets", "merger", "--freeze-vision"], "leaves as it is"),
        (["--field", "question"], "must be NEW=OLD"),
        (["--field", "input=a", "input=b"], "no name twice"),
        (["--chat-template", "gone.jinja"], "Cannot read gone.jinja"),
        (["--json"], "goes with --dry-run"),
    ],
)
def test_bad_options_are_refused(job, capsys, words, message):
    assert message in refusal(job, capsys, *words)


def test_preview_sets_what_is_learned_apart(job, capsys, tmp_path):
    (table := job.data.with_name("a.csv")).write_text(
        'id,question,answer,file_name\n1,"What\x1b?","A\ncat.",pictures/cat.png\n2,No,picture,gone.png'
    )
    (template := tmp_path / "plain.txt").write_text(chats.REASONING.replace("loop.last", "false"))
    fields = ["prompt=question", "response=answer", "image=file_name"]
    job = replace(job, data=table, field=fields, chat_template=template, max_pixels=3136)
    assert main([str(word) for word in [*command(job)[2:], "--preview", 1]]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{table}, line 2: 37 tokens, 7 learned",
        f"image {table.parent}/pictures/cat.png: 150 x 100, seen as 56 x 28",
        "not used: id",
        r"        | <|im_start|>user\n",
        r"        | <|vision_start|><|image_pad|>*2<|vision_end|>What\x1b?<|im_end|>\n",
        r"        | <|im_start|>assistant\n",
        r"LEARNED > A\n",
        "LEARNED > cat.<|im_end|>",
        r"        | \n",
        "",
    ]
    assert not job.out.exists()


def test_the_samples_of_a_record_are_counted_and_held_out_together(job, tmp_path):
    turns = [chats.user("Q"), chats.assistant("<think>R</think>A")]
    job.data.write_text("\n".join(json.dumps({"messages": turns * n}) for n in (3, 3, 1)))
    processor = qwen.Processor(job.model, chat_template=chats.REASONING, max_tokens=70)
    data = qwen.Conversations(job.data)
    corpus = Corpus.of(processor, data, found := survey(processor, data, skip_long=True))
    assert found.skipped == 2 and corpus.numbers.tolist() == [0, 0, 1, 1, 2]
    assert [len(corpus.example(at).input_ids) for at in range(5)] == [39, 62, 39, 62, 39]
    for seed in range(4):
        rest, held = corpus.split(0.3, seed)
        assert len({*held.numbers}) == 1 and {*held.numbers}.isdisjoint(rest.numbers)


def test_epochs_count_records_also_after_the_batch_has_changed(job):
    assert replace(job, steps=None, epochs=2, batch=16).last_step(80, done=10, seen=80) == 15
