"""Refuses to build from a checkout without its links: the wheel would lack rules and models."""

from pathlib import Path

from setuptools import setup

for name in ("rules", "models"):
    if not (Path(__file__).parent / "autopar" / name / "__init__.py").is_file():
        raise SystemExit(
            f"autopar/{name} must be a symbolic link to ../{name}, and in this checkout it is not. "
            "Clone again with `git clone -c core.symlinks=true`."
        )

setup()
