"""Finds the user's own line in a stack of frames."""

from __future__ import annotations

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_PACKAGE = Path(__file__).parents[1]
# Libraries whose lines would say less than the line that called them.
_FRAMEWORKS = {"jax", "jaxlib", "optax", "flax", "equinox", "haiku", "einops", "chex", "jaxtyping"}
_INSTALLED = {"site-packages", "dist-packages"}


@functools.cache
def is_users(filename: str) -> bool:
    path = Path(filename)
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE).parts[0] in ("models", "training", "cli")
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in _INSTALLED:
            return package not in _FRAMEWORKS
    return not (path.is_relative_to(sysconfig.get_path("stdlib")) or filename.startswith("<frozen"))


def user_frames(stack: Any) -> Iterator[tuple[CodeType, int]]:
    """Functions and lines, the innermost first, from the traceback that JAX gives an equation."""
    for code, instruction in zip(*stack.raw_frames(), strict=True) if stack is not None else ():
        if is_users(code.co_filename):
            yield code, stack.code_addr2line(code, instruction)


def user_line(stack: Any) -> str:
    return next((f"{code.co_filename}:{line}" for code, line in user_frames(stack)), "")


def failing_line(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{f.filename}:{f.lineno}" for f in frames if is_users(f.filename)), "")


def short(source: str) -> str:
    """The file with one folder, which is enough to find it and fits a table."""
    file, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return f"{cell[1]}:{line}"  # a notebook's cell, as in `In[3]:5`
    return "/".join(Path(source).parts[-2:]) if Path(source).is_absolute() else source
