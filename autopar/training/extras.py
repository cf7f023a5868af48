"""Orbax and grain are optional and slow to import, so they are imported when they are needed."""

import importlib
from typing import Any

from autopar.errors import AutoparError


def extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise AutoparError(
            f"Cannot import {name} ({error}). Install it with `pip install 'autopar[train]'`."
        ) from error
