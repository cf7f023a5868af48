import numpy as np
import pytest

from autopar import AutoparError
from autopar.models import qwen2_vl as qwen
from tests.models import fixtures

CONFIG = qwen.preset("tiny")
INPUTS = fixtures.reference_inputs()


def test_positions_match_transformers():
    batch = qwen.make_batch(CONFIG, **INPUTS)
    found = batch["position_ids"][:, :48].transpose(2, 0, 1)
    np.testing.assert_array_equal(found, fixtures.reference()["position_ids"])


def test_a_video_has_one_segment_for_each_time_step():
    inputs = fixtures.mixed_inputs()
    row = {name: array[0] for name, array in qwen.make_batch(CONFIG, **inputs).items()}
    assert row["cu_seqlens"].tolist() == [0, 8, 16, 24, 32, 32, 32, 32, 32]
    assert row["position_ids"][:17].T.tolist() == [
        [0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 10, 11, 12, 13],
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 7, 8, 9, 10, 11, 12, 13],
        [0, 1, 2, 3, 2, 3, 2, 3, 5, 6, 7, 8, 8, 10, 11, 12, 13],
    ]
    assert row["vision_index"][:14].tolist() == [-1, -1, 0, 1, 2, 3, 4, 5, -1, -1, -1, 6, 7, -1]
    packed = np.concatenate([inputs["pixel_values_videos"], inputs["pixel_values"][:8]])
    np.testing.assert_array_equal(row["pixel_values"][:32], packed)


def test_labels_default_to_the_text():
    batch = qwen.make_batch(CONFIG, **INPUTS | {"labels": None})
    np.testing.assert_array_equal(batch["targets"][:, :47], INPUTS["labels"][:, 1:])


def test_sizes_can_be_asked_for_fixed_and_planned_with():
    assert qwen.batch_sizes(CONFIG, qwen.make_batch(CONFIG, **INPUTS)) == (64, 128, 8)
    batch = qwen.make_batch(CONFIG, **INPUTS, rows=8, sizes=qwen.Sizes(72, 96, 16))
    abstract = qwen.abstract_batch(CONFIG, 8, 72, patches=96, segments=16)
    assert {name: (array.shape, array.dtype) for name, array in batch.items()} == {
        name: (array.shape, array.dtype) for name, array in abstract.items()
    }
    assert {len(array) for array in batch.values()} == {8}


def test_pictures_of_many_sizes_fall_into_a_few_buckets():
    shapes = set()
    for height, width in np.random.default_rng(0).integers(2, 16, (200, 2)):
        pixels = np.broadcast_to(np.float32(0), (4 * height * width, 1176))
        ids = np.array([1] * 20 + fixtures.vision_ids(height * width))
        example = qwen.Example(ids, ids, (qwen.Patches(pixels, (1, 2 * height, 2 * width)),))
        shapes.add(qwen.batch_sizes(CONFIG, [example]))
    assert len(shapes) <= 8


GRIDS = INPUTS["image_grid_thw"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_grid_thw": None}, "both pixel_values and image_grid_thw"),
        ({"image_grid_thw": None, "pixel_values": None}, "52 image tokens.*calls for 0"),
        ({"image_grid_thw": GRIDS[::-1]}, r"Row 0 of input_ids holds 20 image tokens.*\[15, 8\]"),
        ({"image_grid_thw": GRIDS[[0, 2, 1, 3]]}, r"Row 1.*runs of \[9, 8\].*\[8, 9\]"),
        ({"image_grid_thw": GRIDS[:3]}, r"\(208, 1176\).*\(148, 1176\)"),
        ({"image_grid_thw": GRIDS + np.array([0, 1, 0])}, "multiples of 2"),
        ({"image_grid_thw": GRIDS[0]}, r"\[count, 3\]"),
        ({"input_ids": INPUTS["input_ids"][0]}, r"\[batch, seq\]"),
        ({"input_ids": [[1, 2], [3]]}, "differ in length"),
        ({"input_ids": INPUTS["input_ids"] + 0.5}, "whole numbers"),
        ({"labels": INPUTS["labels"][:, 1:]}, r"labels has shape \(4, 47\)"),
        ({"labels": np.full((4, 48), 256)}, "labels holds 256.*vocabulary of 256"),
        ({"attention_mask": INPUTS["attention_mask"] * 2}, "only 0"),
        ({"rows": 3}, "fewer than the 4 rows"),
        ({"sizes": qwen.Sizes(48, 64)}, "needs.*patches=80"),
        ({"sizes": qwen.Sizes(48, 81)}, "multiple of 4"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(AutoparError, match=message):
        qwen.make_batch(CONFIG, **INPUTS | change)
