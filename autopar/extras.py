"""Optional packages, which are imported only when they are needed."""

import functools
import importlib
import importlib.metadata
from typing import Any

from autopar.errors import AutoparError


def optional_import(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise AutoparError(
            f"This needs the package {name} ({error}). "
            f"Install it with `pip install 'autopar[{extra}]'`."
        ) from error


@functools.cache
def cuda_plugins() -> list[importlib.metadata.EntryPoint]:
    return [x for x in importlib.metadata.entry_points(group="jax_plugins") if "cuda" in x.name]
