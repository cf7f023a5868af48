"""Reads older hardware files, and the hardware in older plans.

Version 3 added the link to the host and the host's memory. A file of version 2 gets its platform's
typical values for those, as for any field that it leaves out.
"""

from __future__ import annotations

from typing import Any

from autopar.cost.attained import IN_FULL


def upgraded_hardware(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Version 1 had ten fields, whose rates were those that the machine was measured to attain."""
    return IN_FULL | fields if version == 1 else fields
