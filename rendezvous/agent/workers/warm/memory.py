"""How much memory this process could still use: on the machine, and within the limits of its control groups."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: its folder, the files of the limit and of the use, and the part of that which is cache.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(root: Path = Path("/")) -> int:
    return min(psutil.virtual_memory().available, *_room_in_groups(root), 2**63)


def _room_in_groups(root: Path) -> Iterator[int]:
    """A container sees its own group at the top, under a path that may not exist."""
    memberships = []
    with suppress(OSError):
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controller, path in (each for each in memberships if each[1] in _VERSIONS):
        top, limit, use, cache = _VERSIONS[controller]
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / top / group
            with suppress(OSError, ValueError, KeyError):  # It has no limit.
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + int(statistics[cache])
