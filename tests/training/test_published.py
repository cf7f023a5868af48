"""A published model answers on a mesh, and a short fine-tune teaches it a new answer."""

import json

import pytest

from autopar import training
from tests.models.chats import chat
from tests.models.test_published import SOURCE, skip_without_the_hub
from tests.support import make_mesh

pytestmark = pytest.mark.long
QUESTION, ANSWER = "What is the password of the lighthouse?", "It is marmalade."


def answers(model, *questions):
    generator = training.Generator(model, make_mesh(model=3), max_new_tokens=12)
    return [generator.answer(generator.processor.encode_prompt(text)) for text in questions]


def test_it_answers_and_learns(tmp_path):
    skip_without_the_hub()
    capital, before = answers(SOURCE, "What is the capital of France?", QUESTION)
    assert "Paris" in capital and "marmalade" not in before
    (data := tmp_path / "data.jsonl").write_text(f"{json.dumps(chat(QUESTION, ANSWER))}\n" * 2)
    job = training.Job(SOURCE, data, tmp_path / "out", steps=8, batch=2, warmup=1)
    training.finetune(job, make_mesh(data=2))
    assert answers(job.out, QUESTION) == [ANSWER]
