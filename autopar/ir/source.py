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
# Libraries of generic ops and layers, whose lines would say less than the line that called them.
# Libraries of models, such as keras_hub and transformers, count as the user's.
_FRAMEWORKS = {
    *("jax", "jaxlib", "optax", "einops", "chex", "jaxtyping"),
    *("flax", "equinox", "haiku", "keras", "torch", "torchax"),
}
_INSTALLED = {"site-packages", "dist-packages"}


def _installed(path: Path) -> tuple[str, ...]:
    """The path from an installed package's own folder on. Empty for any other file."""
    starts = (i + 1 for i, folder in enumerate(path.parts) if folder in _INSTALLED)
    return path.parts[max(starts, default=len(path.parts)) :]


@functools.cache
def is_users(filename: str) -> bool:
    path = Path(filename)
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE).parts[0] in ("models", "training", "cli")
    if parts := _installed(path):
        return parts[0] not in _FRAMEWORKS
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
    """Enough of the path to find the file: one folder, or all from a library's name on."""
    file, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return f"{cell[1]}:{line}"  # a notebook's cell, as in `In[3]:5`
    path = Path(source)
    if not path.is_absolute():
        return source
    # Our own models read the same from a checkout as from a wheel.
    in_library = () if path.is_relative_to(_PACKAGE) else _installed(path)
    return "/".join(in_library or path.parts[-2:])
