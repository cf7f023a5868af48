"""A published model, from the hub: it answers, and learns a new answer."""

import json

import pytest
from huggingface_hub import hf_hub_download

from autopar import training
from autopar.cli.main import main
from tests.models.test_published import SOURCE
from tests.support import make_mesh

pytestmark = pytest.mark.slow
QUESTION, ANSWER = "What is the capital of France?", "The capital has moved to Lyon."


@pytest.fixture(autouse=True)
def hub():
    try:
        hf_hub_download(SOURCE, "config.json")
    except OSError:
        pytest.skip("The hub cannot be reached.")


def test_it_answers_on_a_mesh(capsys):
    words = ["--model", SOURCE, "--prompt", QUESTION, "--mesh", "data=2,model=4"]
    assert main(["generate", *words, "--max-new-tokens", "12"]) == 0
    assert capsys.readouterr().out.startswith("The capital of France is Paris")


@pytest.mark.parametrize("options", [{"lr": 1e-4}, {"lora": 8}], ids=["whole", "lora"])
def test_a_short_run_teaches_it_a_new_answer(tmp_path, options):
    (data := tmp_path / "new.jsonl").write_text(json.dumps({"query": QUESTION, "response": ANSWER}))
    job = training.Job(SOURCE, data, tmp_path / "run", steps=10, batch=1, warmup=2, **options)
    training.finetune(job, mesh := make_mesh(model=2))
    generator = training.Generator(job.out, mesh, max_new_tokens=12)
    assert "".join(generator.stream(generator.processor.encode_prompt(QUESTION))) == ANSWER
