"""What several commands share: meshes, sizes and scripts as people type them."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import importlib.machinery
import importlib.util
import inspect
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax

from autopar.api.meshes import MOST_DEVICES
from autopar.errors import AutoparError
from autopar.layouts.mesh import AnyMesh

MOST_FAKE_DEVICES = 1024


def parse_mesh(text: str) -> dict[str, int]:
    """`data=32,model=8`. Bare sizes, as in `32x8`, are named `data` and `model`."""
    words = re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", text).strip(" ,;"))
    if bare := re.fullmatch(r"\s*(\d+)\s*(?:[x\u00d7,]\s*(\d+)\s*)?", text, re.IGNORECASE):
        words = [f"{a}={n}" for a, n in zip(("data", "model"), bare.groups(), strict=True) if n]
    sizes: dict[str, int] = {}
    for word in words:
        if not (match := re.fullmatch(r"([^\W\d][\w-]*)=(\d{1,9})", word)) or not int(match[2]):
            raise AutoparError(
                f"The mesh {text!r} has {word!r}, where an axis and its size should be. "
                "Write it as data=4,model=2."
            )
        if match[1] in sizes:
            raise AutoparError(f"The mesh {text!r} names the axis {match[1]!r} twice.")
        sizes[match[1]] = int(match[2])
    if (devices := math.prod(sizes.values())) > MOST_DEVICES:
        raise AutoparError(f"The mesh {text!r} has {devices} devices. The most is {MOST_DEVICES}.")
    return sizes


def positive(text: str) -> int:
    """An argparse type for counts: `4096`, `4,096` or `4k`."""
    match = re.fullmatch(r"(\d+)(k?)", re.sub(r"[\s_]|,(?=\d{3}\b)", "", text.lower()))
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(match[1]) * (1024 if match[2] else 1)


def use_fake_devices(count: int) -> None:
    """Has the CPU pose as `count` devices. JAX still prefers any accelerator that it finds.

    This has no effect once JAX has started, so check `jax.devices()` afterwards.
    """
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def devices_at_hand(count: int | None) -> list[Any]:
    """This host's accelerators or else 8 fake CPU devices, or `count` of either."""
    if count and count > MOST_FAKE_DEVICES:
        raise AutoparError(f"{count} devices are too many to run on one host.")
    use_fake_devices(count or 8)
    devices: list[Any] = jax.local_devices()
    if count and count > len(devices):
        raise AutoparError(f"--devices is {count}, but this host has {len(devices)}.")
    return devices[:count]


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def check_writable(path: str | None) -> None:
    """So that a mistyped folder is found before the work, and not after it."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        fault = "it is a folder" if Path(path).is_dir() else "its folder does not exist"
        raise AutoparError(f"Cannot write {path}: {fault}.")


class Build(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]


def load_build(target: str, mesh: AnyMesh | None = None) -> Build:
    """Runs `script.py:build` for its `(fn, args)`. It is given `mesh` if it has that parameter."""
    return run_build(find_build(target), mesh)


def find_build(target: str) -> Callable[..., Any]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():  # no name, or the colon of a Windows drive
        file, name = target, "build"
    if not Path(file).is_file():
        raise AutoparError(f"There is no file {file}. Name a function as my_script.py:build.")
    names = vars(_import(Path(file)))
    if not callable(names.get(name)):
        functions = [key for key, value in names.items() if inspect.isfunction(value)]
        nearest = ", ".join(difflib.get_close_matches(name, functions, cutoff=0)) or "none"
        raise AutoparError(
            f"{file} has no function {name!r}. Write one that returns (fn, args). "
            f"The nearest names are: {nearest}."
        )
    build: Callable[..., Any] = names[name]
    return build


def run_build(build: Callable[..., Any], mesh: AnyMesh | None) -> Build:
    name, signature = getattr(build, "__name__", "build"), inspect.signature(build)
    given = {"mesh": mesh} if mesh is not None and "mesh" in signature.parameters else {}
    try:
        signature.bind(**given)
    except TypeError as error:
        lacks_mesh = "mesh" in signature.parameters and mesh is None
        fix = "Give --mesh." if lacks_mesh else "It may take `mesh`, and nothing else."
        raise AutoparError(f"Cannot call {name}{signature}: {error}. {fix}") from None
    with contextlib.redirect_stdout(sys.stderr):  # stdout may be JSON
        built = build(**given)
    match built:
        case (fn, tuple() | list() as args) if callable(fn):
            return Build(fn, tuple(args))
    parts = built if isinstance(built, tuple) else [built]
    raise AutoparError(
        f"{name} must return (fn, args), a function and a tuple of its arguments, but it returned "
        f"{', '.join(type(part).__name__ for part in parts) or '()'}."
    )


def _import(path: Path) -> ModuleType:
    """As `python script.py` would run it, but for `__name__`."""
    loader = importlib.machinery.SourceFileLoader("__autopar_script__", str(path.absolute()))
    spec = importlib.util.spec_from_file_location(loader.name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    try:
        code = loader.source_to_code(path.read_bytes(), loader.path)
    except OSError as error:
        raise AutoparError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        line, text = getattr(error, "lineno", None), getattr(error, "text", None) or ""
        raise AutoparError(
            f"{path}:{line or 1} is not valid Python: {getattr(error, 'msg', error)}"
            + f"\n    {text.strip()[:200]}".rstrip()
        ) from error
    argv, sys.argv = sys.argv, [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(code, vars(module))
    finally:
        sys.argv = argv
    return module
