"""Reads hardware files of version 1, and the hardware in plans of version 1."""

from __future__ import annotations

from typing import Any

from autopar.cost.attained import IN_FULL


def upgraded_hardware(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 had ten fields, whose rates were those that the machine was measured to attain."""
    return IN_FULL | fields if version == 1 else fields
