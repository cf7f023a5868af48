"""Check attention, collectives and training on the devices at hand, and time a train step.

examples:
  autopar selftest
  autopar selftest --fake-devices 4 --json

Under srun or mpirun, or on a TPU pod, run it on every host. It takes a few minutes, and prints a
table for a bug report. The exit code is 1 if a value is wrong, or if a check crashes or hangs.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import logging
import os
import platform
import re
import sys
import textwrap
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from autopar.cli.common import print_json, use_fake_devices
from autopar.cli.devices import add_host_arguments, hosts
from autopar.errors import AutoparError
from autopar.selftest import attention, collectives, experts, qwen, speed
from autopar.selftest.checks import Check, Row, row_of, worst_of
from autopar.training.hosts import gather
from autopar.training.launch import make_mesh

PATIENCE_SECONDS = 300.0  # for one check
_MOST_FAKE_DEVICES = 32
_PACKAGES = r"autopar|jax(lib|.(cuda|rocm).*plugin)?|libtpu|tokamax|nvidia.(cudnn|nccl).cu\d+"
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    add_host_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if (args.fake_devices or 0) > _MOST_FAKE_DEVICES:
        raise AutoparError(f"--fake-devices can be {_MOST_FAKE_DEVICES} at most here.")
    use_fake_devices(args.fake_devices or 8)
    with _diverted_stdout() as restore_stdout, hosts(args):
        count = jax.device_count()
        model = max(ways for ways in (1, 2, 4) if count % ways == 0 and ways <= max(count // 2, 1))
        mesh = make_mesh({"data": count // model, "model": model})
        setup, rows = _setup(mesh), list[Row]()

        def report() -> int:
            restore_stdout()
            passed = all(row.status != "FAILED" for row in rows)
            if args.json and jax.process_index() == 0:
                checks = [row._asdict() for row in rows]
                print_json({"version": 1, "passed": passed, **setup, "checks": checks})
            elif jax.process_index() == 0:
                print(_markdown(setup, rows))
            sys.stdout.flush()
            return 0 if passed else 1

        def abandon(check: Check) -> None:
            note = f"It hung for {PATIENCE_SECONDS:.0f} s. The checks after it were not run."
            rows.append(Row(check.name, "FAILED", note))
            os._exit(report())  # nothing can interrupt a collective that waits

        for check in _checks(mesh):
            if jax.process_index() == 0:
                logging.getLogger("autopar").info("Checking %s", check.name)
            # Host 0 goes first, since it has the table to print.
            patience = PATIENCE_SECONDS + 5 * bool(jax.process_index())
            watchdog = threading.Timer(patience, abandon, [check])
            watchdog.start()
            try:
                rows.append(_on_all_hosts(check))
            finally:
                watchdog.cancel()
        return report()


@contextlib.contextmanager
def _diverted_stdout() -> Iterator[Callable[[], object]]:
    """NCCL and Gloo log to stdout, where the report goes. Gives a function that undoes this."""
    with os.fdopen(os.dup(1), "w") as stdout:
        restore = functools.partial(os.dup2, stdout.fileno(), 1)
        os.dup2(2, 1)
        try:
            yield restore
        finally:
            restore()


def _checks(mesh: Mesh) -> list[Check]:
    parts = (collectives, experts, qwen, speed)
    return [*attention.checks(), *(check for part in parts for check in part.checks(mesh))]


def _on_all_hosts(check: Check) -> Row:
    row = row_of(check)
    try:
        return worst_of([Row(*theirs) for theirs in gather(row)])
    except Exception as error:  # the hosts talk through their devices, which may be what is broken
        return row._replace(status="FAILED", note=f"{row.note} No other host was heard: {error}")


def _setup(mesh: Mesh) -> dict[str, Any]:
    packages = {
        package.name: package.version
        for package in importlib.metadata.distributions()
        if re.fullmatch(_PACKAGES, package.name or "")
    }
    return {
        "versions": {"python": platform.python_version(), **dict(sorted(packages.items()))},
        "system": platform.platform(),
        "backend": f"{jax.default_backend()} ({jax.devices()[0].client.platform_version})",
        "devices": dict(Counter(device.device_kind for device in jax.devices())),
        "processes": jax.process_count(),
        "mesh": dict(mesh.shape),
        "flags": {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
    }


def _markdown(setup: Mapping[str, Any], rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        figures = (
            "" if x is None else f"{x:.1e}" if x else "0" for x in (row.error, row.tolerance)
        )
        note = textwrap.shorten(row.note, 300, placeholder=" ...").replace("|", r"\|")
        return [row.check, row.status, *figures, note]

    lines = []
    for name, value in setup.items():
        text = ", ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else value
        lines.append(f"- {name}: {' '.join(str(text).split()) or 'none'}")
    table = [["check", "result", "error", "limit", "note"], ["---"] * 5, *map(cells, rows)]
    widths = [max(len(line[column]) for line in table) for column in range(4)] + [0]
    lines += ["", *(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table), ""]
    counts = Counter(row.status for row in rows)
    lines.append(", ".join(f"{counts[status]} {status}" for status in ("ok", "skipped", "FAILED")))
    if jax.default_backend() == "cpu":
        lines.append("This ran on fake CPU devices, and says nothing of a GPU or a TPU.")
    return "\n".join(lines)
