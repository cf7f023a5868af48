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


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Leaves the old file or the new one, and never a part. It writes through a link."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name}.{os.getpid()}"
    try:
        draft.write_bytes(content)
        sync(draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync(target.parent)


def sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise


def as_folder(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w\w+://", str(path)):
        raise AutoparError(f"{path} is a URL. Mount the bucket on every host, and give that path.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def writing(what: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AutoparError(f"Cannot write {what}: {error.strerror or error}.") from error
