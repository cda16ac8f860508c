"""What every hand-off makes sure of: that its library is there, that the group suits it, and that ranks agree."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import rdzv
from rdzv.session.arguments import integer


@contextmanager
def needs(library: str, extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library in this, so that its absence says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise not_installed(library, extra, f"there is no module {missing.name!r}", missing.name) from missing


def not_installed(library: str, extra: str, finding: str, module: str | None = None) -> ModuleNotFoundError:
    advice = f"install rdzv with its [{extra}] extra: pip install '.[{extra}]' in its folder"
    return ModuleNotFoundError(f"this needs {library}, and {finding}: {advice}", name=module)


def check_group(group: rdzv.Group) -> None:
    """A backend counts processes, so each member must be one."""
    if not isinstance(group, rdzv.Group):
        raise TypeError(f"group must come from the blocking rdzv.join(), not be a {type(group).__qualname__}")
    if group.world_size != group.size:
        raise ValueError(
            f"this group's {group.size} members stand for {group.world_size} workers: "
            "join with slots=1, or start each worker with group.env(slot)"
        )


def check_rank(library: str, rank: int, size: int, group: rdzv.Group) -> None:
    if (rank, size) != (group.rank, group.size):
        raise rdzv.Conflict(
            f"{library} made this process rank {rank} of {size}, but in job {group.job!r} it is "
            f"rank {group.rank} of {group.size}"
        )


def was_given_one_gpu() -> bool:
    return "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")


def device_index(group: rdzv.Group, visible: int, chosen: int | None = None) -> int:
    """The GPU of this member's local rank, or the only one that the process was told to see."""
    who = f"local rank {group.local_rank} of {group.local_size}" if chosen is None else "this member"
    if chosen is None:
        chosen = 0 if was_given_one_gpu() else group.local_rank
    if not 0 <= integer("device", chosen) < visible:
        raise RuntimeError(f"{who} needs GPU {chosen}, but the process sees {visible}: NCCL takes one for each rank")
    return chosen
