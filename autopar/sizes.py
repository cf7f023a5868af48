"""Sizes and times, as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

from autopar.errors import AutoparError

GIB = 2**30
_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([{_PREFIXES}])(i?))?(b|bytes?)?")


def parse_bytes(size: object) -> int:
    """`80GB` is decimal. `80GiB` is binary, and so is `80g`, as for Slurm and Docker."""
    count: Any = size
    if isinstance(size, str) and len(size) < 100:
        text = re.sub(r"(?<=\d)(?:_|[,\s](?=\d{3}(?!\d)))", "", size.strip().lower())
        if match := _SIZE.fullmatch(text):
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            count = float(number) * base ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
    is_number = isinstance(count, numbers.Real) and not isinstance(count, bool)
    if not (is_number and 1 <= count < 1e30):
        raise AutoparError(
            f"{size!r} is not a size. Give a number of bytes, or text such as '80GiB'."
        )
    return int(count)


def format_bytes(count: float) -> str:
    power = min(int(math.log2(count) // 10), len(_PREFIXES)) if 1024 <= count < math.inf else 0
    if power == 0:
        return f"{count:.0f} B"
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1000:
        return f"{seconds / 3600:,.1f} h" if seconds >= 6000 else f"{seconds / 60:.0f} min"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def divisors(count: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})
