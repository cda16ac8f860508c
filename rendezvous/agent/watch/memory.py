"""What the kernel's counters say of memory: how much is left, and whether a process was killed for a lack of it."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_SECONDS = 10.0  # An older kill is not offered as a reason.
_CGROUPS, _HOST = Path("/sys/fs/cgroup"), Path("/proc/vmstat")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_NO_LIMIT = 2**60


class Shortage(NamedTuple):
    is_shown: bool
    text: str


class MemoryWatch:
    def __init__(self, own_cgroups: Path = _OWN_CGROUPS, root: Path = _CGROUPS) -> None:
        self._events, self._limit = _cgroup_files(_read(own_cgroups), root)
        self._before = deque([self._kills()], maxlen=2)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._before.append(self._kills())

    def shortage(self) -> Shortage:
        kills = self._kills()
        in_cgroup, on_host = ((now or 0) > (then or 0) for now, then in zip(kills, self._before[0], strict=True))
        if in_cgroup:
            limit = int(text) if (text := _read(self._limit).strip()).isdecimal() else _NO_LIMIT
            size = f", whose limit is {limit / 2**30:.3g} GiB" * (limit < _NO_LIMIT)
            return Shortage(True, f"for lack of memory, the kernel has just killed a process of this cgroup{size}")
        if on_host:
            return Shortage(True, "for lack of memory, the kernel has just killed a process on this host")
        if kills == (None, None):
            return Shortage(False, "this system has no counter that would show a lack of memory")
        return Shortage(False, "the kernel's counters show no lack of memory")

    def _kills(self) -> tuple[int | None, int | None]:
        in_cgroup, on_host = (re.search(r"(?m)^oom_kill (\d+)$", _read(each)) for each in (self._events, _HOST))
        return in_cgroup and int(in_cgroup[1]), on_host and int(on_host[1])


class Room(NamedTuple):
    free: int  # with the cache of files, which the kernel gives back
    limit: int
    owner: str


def rooms(own_cgroups: Path = _OWN_CGROUPS, root: Path = _CGROUPS) -> Iterator[Room]:
    """The host's, and that of each cgroup around this process that has a limit."""
    host = psutil.virtual_memory()
    yield Room(host.available, host.total, "this host")
    limit_file = _cgroup_files(_read(own_cgroups), root)[1]
    is_v2 = limit_file.name == "memory.max"
    usage, prefix = ("memory.current", "") if is_v2 else ("memory.usage_in_bytes", "total_")
    for folder in (each for each in limit_file.parents if each.is_relative_to(root)):
        texts = (_read(folder / name).strip() for name in (limit_file.name, "memory.high"))
        if (limit := min((int(each) for each in texts if each.isdecimal()), default=_NO_LIMIT)) < _NO_LIMIT:
            cache = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)$", _read(folder / "memory.stat"))
            yield Room(limit - int(_read(folder / usage) or 0) + sum(map(int, cache)), limit, "this agent's cgroup")


def _cgroup_files(own_cgroups: str, root: Path) -> tuple[Path, Path]:
    """Those with its kills and with its limit. A container may have its own cgroup mounted as the root."""
    if found := re.search(r"(?m)^\d+:(?:.*,)?memory(?:,.*)?:/(.*)$", own_cgroups):
        root, names = root / "memory", ("memory.oom_control", "memory.limit_in_bytes")
    else:
        found, names = re.search(r"(?m)^0::/(.*)$", own_cgroups), ("memory.events", "memory.max")
    own = root / found[1] if found else root
    folder = own if _read(own / names[0]) else root
    return folder / names[0], folder / names[1]


def _read(path: Path) -> str:
    with suppress(OSError, ValueError):
        return path.read_text()
    return ""
