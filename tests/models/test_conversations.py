import base64
import json
import pickle

import grain
import numpy as np
import pytest

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models import fixtures

CAT = "pictures/cat.png"
IMAGE = "<|vision_start|>" + "<|image_pad|>" * 20 + "<|vision_end|>"
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
QUESTION, ANSWER = "这是什么？ ما هذا\u2028", "Un chat 🐈"  # noqa: RUF001


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return qwen.Processor(fixtures.make_model_folder(tmp_path_factory.mktemp("model")))


@pytest.fixture
def path(tmp_path):
    return fixtures.make_caption_data(tmp_path / "data")


def spelled(ids):
    return fixtures.spelled(ids)


def chat(question, answer=ANSWER, **fields):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns, **fields}


def dumps(record, **options):
    return json.dumps(record, ensure_ascii=False, **options)


def written(path, *records):
    path.write_text("\n".join(map(dumps, records)), encoding="utf-8")
    return qwen.Conversations(path)


TEXT = {"type": "text", "text": QUESTION}
INLINE = (
    "data:image/png;base64," + base64.b64encode(qwen.sample_pictures()["cat"].read_bytes()).decode()
)
STYLES = {
    "marker": chat(f"<image>{QUESTION}", images=[CAT]),
    "no marker": chat(QUESTION, images=CAT, videos=None),
    "parts": chat([{"type": "image", "image": CAT}, TEXT], [{"type": "text", "text": ANSWER}]),
    "parts and a list": chat([{"type": "image", "text": None}, TEXT], images=[{"path": CAT}]),
    "data URL": chat([{"type": "image_url", "image_url": {"url": INLINE}}, TEXT]),
    "Windows": chat(QUESTION, images=[r".\pictures\cat.png"]),
    "Windows drive": chat(QUESTION, images=[r"C:\Users\me\data\pictures\cat.png"]),
    "LLaVA": {
        "image": CAT,
        "conversations": [
            {"from": "human", "value": f"<image>\n{QUESTION}"},
            {"from": "gpt", "value": ANSWER},
        ],
    },
}


@pytest.mark.parametrize("record", STYLES.values(), ids=STYLES)
def test_every_style_gives_qwens_template(processor, path, record):
    example = processor.encode(written(path, record)[0])
    assert spelled(example.input_ids) == (
        f"{SYSTEM}<|im_start|>user\n{IMAGE}{QUESTION}<|im_end|>\n"
        f"<|im_start|>assistant\n{ANSWER}<|im_end|>\n"
    )
    assert spelled(example.labels[example.labels != -100]) == f"{ANSWER}<|im_end|>"
    wanted = qwen.prepare_image(processor.config, path.parent / CAT, processor.image_settings)
    np.testing.assert_array_equal(example.images[0].pixel_values, wanted.pixel_values)


def test_many_turns_with_pictures_and_a_video(processor, path):
    record = chat("a<image>b<video>", "c", images=[CAT, "pictures/rocket.png"], system="s")
    record["messages"] += chat("<image>d", "<image>")["messages"]
    conversation = written(path, record | {"video": [CAT] * 3})[0]
    example = processor.encode(conversation)
    assert spelled(example.input_ids).startswith(
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user"
    )
    assert spelled(example.labels[example.labels != -100]) == "c<|im_end|><image><|im_end|>"
    assert [item.grid for item in example.images] == [(1, 8, 10), (1, 4, 6)]
    assert [item.grid for item in example.videos] == [(2, 8, 10)]
    batch = qwen.collate(processor.config, [example])
    assert batch["cu_seqlens"][0, :6].tolist() == [0, 80, 160, 240, 264, 264]
    assert processor.measure(conversation) == qwen.batch_sizes(processor.config, batch)


def test_a_prompt_is_a_training_example_up_to_its_answer(processor, path):
    example = processor.encode(qwen.Conversations(path)[1])
    prompt = processor.encode_prompt(fixtures.QUESTION, images=[path.parent / CAT])
    start = (example.labels != -100).argmax()
    np.testing.assert_array_equal(prompt.input_ids, example.input_ids[:start])
    assert processor.decode(example.input_ids[start:]) == fixtures.CAPTIONS["cat"]


def test_special_tokens_typed_by_a_user_stay_text(processor):
    typed = "".join(fixtures.SPECIAL_TOKENS)
    for own in (processor, pickle.loads(pickle.dumps(processor))):
        example = own.encode(chat(typed, typed))
        assert example.labels[example.labels != -100].tolist() == [*typed.encode(), 250]
        assert example.input_ids[example.input_ids >= 248].tolist() == [249, 250] * 3


def test_collating_what_grain_reads_equals_make_batch(processor, path):
    source = pickle.loads(pickle.dumps(qwen.Conversations(path)))
    examples = list(grain.MapDataset.source(source).map(processor.encode))
    seq = max(len(example.input_ids) for example in examples)

    def padded(rows, fill):
        return [[*row, *[fill] * (seq - len(row))] for row in rows]

    wanted = qwen.make_batch(
        processor.config,
        input_ids=padded([example.input_ids for example in examples], 248),
        attention_mask=padded([[1] * len(example.input_ids) for example in examples], 0),
        labels=padded([example.labels for example in examples], -100),
        pixel_values=np.concatenate([example.images[0].pixel_values for example in examples]),
        image_grid_thw=[example.images[0].grid for example in examples],
        rows=6,
    )
    np.testing.assert_equal(qwen.collate(processor.config, examples, rows=6), wanted)


RECORDS = [chat(QUESTION * number) for number in (1, 2, 3)]
LAYOUTS = {
    "lines": ("\n" + "\n \n".join(map(dumps, RECORDS)) + "\n\n", [2, 4, 6]),
    "array": (dumps(RECORDS), [1, 1, 1]),
    "indented array": (dumps(RECORDS, indent=1) + "\n", [2, 14, 26]),
    "indented records": ("\n".join(dumps(record, indent=1) for record in RECORDS), [1, 13, 25]),
}


@pytest.mark.parametrize(("text", "lines"), LAYOUTS.values(), ids=LAYOUTS)
def test_files_read_alike_however_they_were_saved(tmp_path, text, lines):
    path = tmp_path / "chats.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            path.write_text(text, encoding=encoding, newline=newline)
            found = [(each.turns[0].parts, each.origin) for each in qwen.Conversations(path)]
            assert found == [
                ((QUESTION * number,), f"{path}, line {line}")
                for number, line in enumerate(lines, start=1)
            ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "hello"}, 'under "messages" or "conversations"'),
        ({"messages": [{"role": "judge", "content": ""}]}, "one of system, "),
        ({"messages": [{"role": "user", "content": "hi"}]}, "no assistant turn"),
        (chat(None), "must be a string or a list"),
        (chat([{"type": "audio"}]), "must be text, an image or a video"),
        (chat("<image><image>", images=[CAT]), r"2 <image> marker.*lists 1"),
        (chat("<image>", images=["dog.png"]), "no picture 'dog.png'"),
        (chat("<image>", images=[r"C:\elsewhere\pictures\cat.png"]), "no picture"),
        (chat("<image>", images=["captions.jsonl"]), "not in one of the formats"),
        (chat("<image>", images=["http://localhost/cat.png"]), "not fetched"),
        (chat("<video>", video="film.mp4"), "no video 'film.mp4'"),
        (chat("<video>", video=[CAT] * 60), "limit is 512"),
        (chat("word " * 200), "limit is 512"),
        (chat("\ud83d"), "surrogate"),
        (b'{"messages": [', "not valid JSON"),
        (b"{} {}", "more after the record"),
        ('{"messages": "é"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(processor, path, record, message):
    with path.open("ab") as file:
        file.write(
            b"\n" + (record if isinstance(record, bytes) else json.dumps(record).encode()) + b"\n"
        )
    with pytest.raises(AutoparError, match=rf"captions\.jsonl, line 6: .*{message}"):
        processor.encode(qwen.Conversations(path)[4])


@pytest.mark.parametrize(
    ("text", "message"),
    [(" \n", "no records"), ("[]", "no records"), ("[\n{},\n{", "line 3"), ("[{}", "closing ]")],
)
def test_a_bad_file_is_named(path, text, message):
    opened_before = qwen.Conversations(path)
    path.write_text(text)
    with pytest.raises(AutoparError, match=message):
        qwen.Conversations(path)
    with pytest.raises(AutoparError, match="has changed"):
        opened_before[0]


def test_a_tokenizer_of_another_model_is_refused(model_folder):
    path = model_folder / "tokenizer.json"
    path.write_text(path.read_text().replace("image_pad", "x").replace("vision_pad", "image_pad"))
    with pytest.raises(AutoparError, match="the id 253, the config 254"):
        qwen.Processor(model_folder)
    path.unlink()
    with pytest.raises(AutoparError, match=r"tokenizer\.json"):
        qwen.Processor(model_folder)
