"""Small files that must survive a kill, a full disk or a power cut."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2).encode() + b"\n")


def write_whole(path: Path, content: bytes) -> None:
    """Leaves the old file or the new one, and never a part."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def as_folder(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w\w+://", str(path)):
        raise AutoparError(f"{path} is a URL. Mount the bucket on every host, and give that path.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AutoparError(f"Cannot write {path}: {error.strerror or error}.") from error
