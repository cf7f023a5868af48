"""Records, chat templates and checkpoints without weights, for the tests of reading data."""

import json

import pytest
from PIL import Image

from autopar.models import Processor
from tests.models import families, fixtures

PICTURE = str(fixtures.TINY / "picture.png")
ADDED = [
    *fixtures.SPECIAL_TOKENS,
    *(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end")),
    *("<think>", "</think>", "<|begin|>", "<|who|>", "<|says|>", "<|done|>"),
]
# Like Qwen3's, it writes tools, and the reasoning of the last turn alone.
REASONING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% set thought, _, said = turn.content.rpartition('</think>') %}"
    "{% if turn.role == 'assistant' and loop.last %}"
    "<think>{{ turn.reasoning_content or thought.replace('<think>', '') }}</think>"
    "{% endif %}{{ said }}"
    "{% for call in turn.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }})"
    "{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Llama 3's, it has tokens of its own, and trims what it is given.
HEADERS = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|who|>{{ turn.role }}<|says|>\n\n{{ turn.content | trim }}<|done|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|who|>assistant<|says|>\\n\\n' }}{% endif %}"
)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(question="Q", answer="A", **fields):
    return {"messages": [user(question), assistant(answer)], **fields}


def make_folder(folder, family="qwen2_vl", template=None, **files):
    """The settings of a tiny model with the published patch size. Other JSON files go by name."""
    config = json.loads((families.FOLDER / family / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(vocab_size=300, max_position_embeddings=20_000, eos_token_id=250)
    if vision := config.get("vision_config"):
        names = ("vision_start", "vision_end", "image", "video")
        config |= {f"{n}_token_id": id_ for n, id_ in zip(names, (251, 252, 254, 255), strict=True)}
        vision.update(patch_size=16 if family.startswith("qwen3_vl") else 14, window_size=112)
    tokenizer = fixtures.byte_tokenizer()
    first = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] = [first | {"id": i, "content": t} for i, t in enumerate(ADDED, 248)]
    named = {"bos_token": "<|begin|>", "chat_template": template}
    files |= {"config": config, "tokenizer": tokenizer, "tokenizer_config": named}
    folder.mkdir(exist_ok=True)
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def processor_fixture(*args):
    return pytest.fixture(scope="module")(
        lambda tmp_path_factory: Processor(make_folder(tmp_path_factory.mktemp("model"), *args))
    )


def spelled(ids):
    """The text of ids, with each added token in square brackets."""
    pieces = (bytes([i]) if i < 248 else f"[{ADDED[i - 248].strip('<|>')}]".encode() for i in ids)
    return b"".join(pieces).decode()


def learned(example):
    return spelled(example.labels[example.labels != -100])


def video_frame(number):
    """Black, with two white columns for each frame before it."""
    frame = Image.new("RGB", (112, 84))
    frame.paste("white", (0, 0, 2 * number, 84))
    return frame


def write_video(path, frames=40, rate=10):
    """A video of `video_frame`s."""
    import av

    with av.open(str(path), "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream("mpeg4", rate=rate)
        stream.codec_context.width, stream.codec_context.height = 112, 84
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(video_frame(number))))
        container.mux(stream.encode())
    return str(path)
