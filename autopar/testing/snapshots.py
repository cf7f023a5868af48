"""Keeps a plan's decisions in a text file, so that a change to them shows up in review."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from autopar.errors import AutoparError
from autopar.files import write_whole, writing
from autopar.plan.plan import Plan, checked
from autopar.report.outline import changes, outline

_FORMAT, _VERSION = "autopar plan snapshot", 1
_SWITCH = "AUTOPAR_UPDATE_SNAPSHOTS"


def assert_snapshot(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Passes if the file has this plan's layouts, collectives and fallbacks.

    With AUTOPAR_UPDATE_SNAPSHOTS=1 in the environment it writes the file instead. Without, a
    missing file fails, so that a snapshot that was never committed cannot pass in CI.
    """
    __tracebackhide__ = True
    if not isinstance(path, str | os.PathLike):
        raise AutoparError(f"assert_snapshot takes the path of a text file, not {path!r}.")
    file, current = Path(path), _normal(outline(checked(plan)._view))
    version, stored = _read(file)
    if version == _VERSION and stored == current:
        return
    if os.environ.get(_SWITCH, "").strip().lower() in ("1", "true", "yes"):
        return _write(file, current)
    how = f"run the test once with {_SWITCH}=1, and commit the file."
    if version is None:
        raise AssertionError(f"There is no snapshot in {file}. To make it, {how}")
    if version != _VERSION:
        raise AutoparError(
            f"{file} has format version {version}, and this autopar reads {_VERSION}. "
            f"To write it anew, {how}"
        )
    heading = f"The plan differs from {file} (- snapshot, + now):"
    raise AssertionError(
        "\n".join([heading, *changes(stored, current), f"If that is meant, {how}"])
    )


def _normal(lines: list[str]) -> list[str]:
    """Without what editors change: blank lines, and the kind and amount of white space."""
    return ["  " * line[0].isspace() + " ".join(line.split()) for line in lines if line.strip()]


def _read(file: Path) -> tuple[int | None, list[str]]:
    """Any other file is refused, so that an update cannot overwrite it."""
    try:
        data = file.read_bytes()
        lines = _normal(data.decode(json.detect_encoding(data)).splitlines())
    except FileNotFoundError:
        return None, []
    except (OSError, UnicodeError) as error:
        raise AutoparError(f"Cannot read the snapshot {file}: {error}.") from error
    if not lines:
        return None, []
    if not (heading := re.fullmatch(rf"{_FORMAT}, version (\d+)", lines[0].strip())):
        raise AutoparError(
            f"{file} is not a plan snapshot: it does not start with {_FORMAT!r}. "
            "Name another file, or delete this one."
        )
    return int(heading[1]), lines[1:]


def _write(file: Path, lines: list[str]) -> None:
    with writing(f"the snapshot {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, "\n".join([f"{_FORMAT}, version {_VERSION}", *lines, ""]).encode())
