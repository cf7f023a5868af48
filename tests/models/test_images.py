import io
import json

import numpy as np
import pytest
from PIL import Image

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models.fixtures import TINY

CONFIG = qwen.preset("tiny")
CAT = Image.fromarray(np.asarray(Image.open(io.BytesIO((TINY / "picture.png").read_bytes()))))
GREY = CAT.convert("L")


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_same_patches(found, wanted):
    assert found.grid == wanted.grid
    np.testing.assert_array_equal(found.pixel_values, wanted.pixel_values)


def test_patches_equal_the_hugging_face_processors(model_folder):
    settings = qwen.Processor(model_folder).image_settings
    patches = qwen.prepare_image(CONFIG, TINY / "picture.png", settings)
    with np.load(TINY / "picture.npz") as wanted:
        assert patches.grid == tuple(wanted["image_grid_thw"].reshape(3))
        np.testing.assert_allclose(patches.pixel_values, wanted["pixel_values"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((10, 10), (1, 4, 4)),
        ((70, 98), (1, 8, 4)),
        ((900, 300), (1, 4, 14)),
        ((2000, 10), (1, 2, 58)),
    ],
)
def test_sizes_are_rounded_and_scaled_into_range(size, grid):
    settings = qwen.ImageSettings(max_pixels=15680)
    assert qwen.prepare_image(CONFIG, Image.new("RGB", size), settings).grid == grid


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("preprocessor_config.json", {"min_pixels": 800, "max_pixels": 4000}),
        ("preprocessor_config.json", {"size": {"min_pixels": 800, "max_pixels": 4000}}),
        (
            "preprocessor_config.json",
            {"size": {"shortest_edge": 800, "longest_edge": 9}, "max_pixels": 4000},
        ),
        ("processor_config.json", {"image_processor": {"min_pixels": 800, "max_pixels": 4000}}),
    ],
)
def test_every_spelling_of_the_pixel_range(model_folder, name, stored):
    (model_folder / name).write_text(json.dumps(stored))
    processor = qwen.Processor(model_folder)
    assert processor.image_settings == processor.video_settings == qwen.ImageSettings(800, 4000)
    assert qwen.Processor(model_folder, max_pixels=784).image_settings.max_pixels == 784


def variants():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    hidden, whitened = CAT.convert("RGBA"), CAT.copy()
    hidden.paste((0, 0, 0, 0), (0, 0, 50, 50))
    whitened.paste("white", (0, 0, 50, 50))
    palette = CAT.quantize(16)
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    return {
        "grey": (saved(GREY), GREY.convert("RGB")),
        "16-bit": (saved(deep), GREY.convert("RGB")),
        "palette": (saved(palette, "GIF"), palette.convert("RGB")),
        "clear palette": (
            saved(Image.new("P", CAT.size), transparency=0),
            Image.new("RGB", CAT.size, "white"),
        ),
        "RGBA": (saved(hidden), whitened),
        "CMYK": (saved(CAT.convert("CMYK"), "TIFF"), CAT),
        "EXIF": (saved(CAT.transpose(Image.Transpose.ROTATE_90), exif=exif), CAT),
    }


@pytest.mark.parametrize(("file", "shown"), variants().values(), ids=variants())
def test_a_picture_reads_as_it_is_shown(file, shown):
    assert_same_patches(qwen.prepare_image(CONFIG, file), qwen.prepare_image(CONFIG, shown))


def test_frames_pair_up_and_an_odd_one_repeats():
    frames = [CAT, GREY, CAT.rotate(180)]
    video = qwen.prepare_video(CONFIG, frames)
    assert video.grid == (2, 8, 10)
    by_frame = video.pixel_values.reshape(2, 80, 3, 2, 196)
    for number, frame in enumerate([*frames, frames[-1]]):
        still = qwen.prepare_image(CONFIG, frame).pixel_values.reshape(80, 3, 2, 196)
        np.testing.assert_array_equal(by_frame[number // 2, :, :, number % 2], still[:, :, 0])
    with pytest.raises(AutoparError, match="one size"):
        qwen.prepare_video(CONFIG, [CAT, CAT.resize((60, 60))])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (saved(CAT)[:5000], "truncated"),
        (saved(CAT, "JPEG")[:2000], "truncated"),
        (b"", "damaged"),
        (b"P5 9000 9000 255 ", "more than 80,000,000 pixels"),  # a header with nothing to decode
        (b"P5 90000 90000 255 ", "more than 80,000,000 pixels"),
        (saved(Image.new("L", (402, 2))), "200 times"),
        (saved(Image.new("F", (9, 9)), "TIFF"), "floating-point"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pictures_are_named(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "bad.png").write_bytes(contents)
    with pytest.raises(AutoparError, match=rf"bad\.png: .*{message}"):
        qwen.prepare_image(CONFIG, tmp_path / "bad.png")
