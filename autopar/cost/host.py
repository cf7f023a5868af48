"""How much memory this process's host lets it have."""

from __future__ import annotations

import os
from pathlib import Path

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory_bytes() -> int:
    """The host's memory, or less if a container or a Slurm job sets a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            files = (
                _GROUPS / group / "memory.max",
                _GROUPS / "memory" / group / "memory.limit_in_bytes",
            )
            texts = (file.read_text().strip() for file in files if file.exists())
            limits += (int(text) for text in texts if text.isdecimal())
    return min(limits)
