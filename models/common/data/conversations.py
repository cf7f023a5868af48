"""The conversations of data files, by number."""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import SupportsIndex

from autopar.errors import AutoparError
from autopar.models.common.checkpoints.files import PathLike
from autopar.models.common.data import formats
from autopar.models.common.data.fields import located
from autopar.models.common.data.parquet import ParquetFile, Spool
from autopar.models.common.data.records import RecordFile
from autopar.models.common.data.styles import read_record
from autopar.models.common.data.turns import Conversation


class Conversations:
    """The conversations of JSON, JSON Lines or Parquet files, by number.

    Holds offsets rather than contents, can be pickled, and may be read from several threads: it is
    a random-access source for grain. A record is checked when it is read.

    Args:
        path: A file, or several to be read as one.
        root: The folder from which pictures' relative paths start. By default, each file's own.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], root: PathLike | None = None) -> None:
        given = [path] if isinstance(path, str | os.PathLike) else path
        self.paths = tuple(Path(each).expanduser().absolute() for each in given)
        if not self.paths:
            raise AutoparError("The list of data files is empty.")
        spool = Spool()
        self._files = [_open(each, spool) for each in self.paths]
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self._root = Path(root).expanduser().absolute() if root else None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Conversation:
        file, number = self._find(index)
        record, origin = file.read(number), file.origin(number)
        with located(origin):
            return read_record(record, self._root or file.path.parent, origin)

    def origin(self, index: SupportsIndex) -> str:
        """Where a record lies: "file, line N", or "file, row N"."""
        file, number = self._find(index)
        return file.origin(number)

    def _find(self, index: SupportsIndex) -> tuple[RecordFile | ParquetFile, int]:
        number = range(len(self))[index]
        which = bisect.bisect_right(self._starts, number) - 1
        return self._files[which], number - self._starts[which]

    def __iter__(self) -> Iterator[Conversation]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        # grain compares this on resuming, so it leaves out the folder, which may have moved.
        return f"<Conversations: {len(self)} in {', '.join(path.name for path in self.paths)}>"


def _open(path: Path, spool: Spool) -> RecordFile | ParquetFile:
    if (kind := formats.kind_of(path)) == formats.PARQUET:
        return ParquetFile(path, spool)
    if kind:
        raise AutoparError(f"{path} is {kind}. Give a JSON, JSON Lines or Parquet file.")
    return RecordFile(path)
