"""Refuses boxes and points, written out in the turns, that do not fit the picture as it is seen.

They are not rescaled, since nothing says whether they are meant for the file or a resized copy.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence

from autopar.errors import AutoparError
from autopar.models.common.data import images
from autopar.models.common.data.sizing import MediaSize, Sizer
from autopar.models.common.data.turns import Turn

_NUMBER = r"\d+(?:\.\d+)?"
_RUN = re.compile(rf'(?<=[\[(>"])\s{{0,24}}{_NUMBER}(?:(?:\),)?[\s,"(]{{1,24}}{_NUMBER})+')
_AXIS = re.compile(r"\b[xy]\d?\W{0,2}[=:]")  # as in click(x=1, y=2)
_NATIVE = re.compile(r"(bbox_2d|point_2d|box_start)\W*$")  # as Qwen's models write them
_KEYWORD = re.compile(r"(box|point|coord|click|tap|position|location)[\w ]*\W*[\[(>]\W*$", re.I)


def check_coordinates(turns: Sequence[Turn], plans: Sequence[MediaSize], sizer: Sizer) -> None:
    side = math.isqrt(sizer.pixels_per_token)
    if not plans or not (found := list(_coordinates(turns, side))):
        return
    sizes = [sizer.sizes(plan) for plan in plans]
    in_pixels = sizer.box_style == "pixels"
    for numbers, is_native in found:
        named = f"The coordinates [{', '.join(f'{number:g}' for number in numbers[:4])}]"
        for plan, (shown, seen) in zip(plans, sizes, strict=True):
            if in_pixels and sizer.is_scaled(plan) and (is_native or _fit(numbers, shown, side)):
                raise AutoparError(
                    f"{named} are pixels, but the model sees the {shown[0]} x {shown[1]} "
                    f"{plan.media.kind} as {seen[0]} x {seen[1]}. {_fix(plan, shown, seen, sizer)}"
                )
        limits = [seen for _, seen in sizes] if in_pixels else [(1000, 1000)]
        if is_native and not any(_fit(numbers, size, side) for size in limits):
            raise AutoparError(
                f"{named} lie outside the picture, which to this model is {limits[0][0]} x "
                f'{limits[0][1]}. Write <bbox> in their place and list them under "objects", which '
                "converts them."
            )


def _fix(plan: MediaSize, shown: images.Size, seen: images.Size, sizer: Sizer) -> str:
    side = math.isqrt(sizer.pixels_per_token)
    whole = math.prod(round(length / side) * side for length in shown)
    is_limit = plan.media.kind == "image" and not plan.media.options and math.prod(seen) < whole
    return (f"Keep its size with --max-pixels {whole}; or " if is_limit else "Either ") + (
        'write <bbox> in their place and list them under "objects", which scales them; or give its '
        'part the "resized_width" and "resized_height" that they are meant for.'
    )


def _fit(numbers: list[float], size: images.Size, slack: int) -> bool:
    return all(number <= size[at % 2] + slack for at, number in enumerate(numbers))


def _coordinates(turns: Sequence[Turn], least: int) -> Iterator[tuple[list[float], bool]]:
    """Runs of x and y, each with whether it is in the models' own format.

    Others count only if they reach past `least`, so that small numbers are not taken for pixels.
    """
    for turn in (turn for turn in turns if turn.role != "system"):  # which may show the format
        said = "".join(part for part in turn.parts if isinstance(part, str))
        calls = json.dumps(turn.fields.get("tool_calls"), default=str).replace('\\"', '"')
        for text in (turn.fields.get("reasoning_content", ""), said, calls):
            for run in _RUN.finditer(plain := _AXIS.sub("(", text)):
                numbers = [float(number) for number in re.findall(_NUMBER, run[0])]
                if len(numbers) % 2 or max(numbers) <= 1:
                    continue
                before = plain[max(run.start() - 40, 0) : run.start()]
                is_box = len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3]
                stands_alone = text is calls or len(plain) - len(run[0]) < 8
                if _NATIVE.search(before):
                    yield numbers, True
                elif max(numbers) > least and (is_box or stands_alone or _KEYWORD.search(before)):
                    yield numbers, False
