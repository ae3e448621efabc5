"""How much of the host's memory this process may still take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def host_memory() -> tuple[int, int]:
    """Available and total bytes, within the limit of a container or a systemd unit where there is one."""
    memory = psutil.virtual_memory()
    available = memory.available
    total = memory.total
    for group in _own_cgroups():
        with suppress(OSError, ValueError, KeyError):  # without a limit, memory.max is missing or says "max"
            limit, used = (int((group / name).read_text()) for name in ("memory.max", "memory.current"))
            counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cached = int(counts["inactive_file"]) + int(counts["active_file"])
            available = min(available, limit - used + cached)
            total = min(total, limit)
    return available, total


def _own_cgroups() -> Iterator[Path]:
    """This process's cgroup and those around it, since the limit of each one holds."""
    own = PurePosixPath()
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = PurePosixPath(line.removeprefix("0::/"))
    for path in (own, *own.parents):
        yield CGROUPS / path
