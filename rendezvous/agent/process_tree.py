"""Questions about the workers' processes, any of which may have gone by the time that it is asked."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# These run a command for someone else, and pass no signal on to it unless a script says so.
_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh", "time"}


def through_shells(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Parents come before their children."""
    return [process for root in roots for process in (root, *through_shells(_commands_of(root)))]


def _commands_of(process: psutil.Process) -> Iterator[psutil.Process]:
    with suppress(psutil.Error):
        yield from process.children() if is_shell(process) else ()


def children(pids: Collection[int]) -> list[psutil.Process]:
    return [child for child in psutil.Process().children() if child.pid in pids] if pids else []


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def is_shell(process: psutil.Process) -> bool:
    names = [os.path.basename(word) for word in _command_line(process)[:2]]
    return next((name for name in names if name != "busybox"), "") in _SHELLS


def is_cleaner(process: psutil.Process) -> bool:
    """Whether it frees the shared memory of its clients once they have gone, and then exits."""
    match _command_line(process):
        case [program] if os.path.basename(program) == "torch_shm_manager":
            return True
        case [*_, "-c", source]:
            return source.startswith("from multiprocessing.resource_tracker import main")
    return False


def _command_line(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def open_file(process: psutil.Process, descriptor: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/{descriptor}")
    return ""


def catches(process: psutil.Process, number: int, unknown: bool = False) -> bool:
    return has_in_mask(process, "SigCgt", number, unknown)


def has_in_mask(process: psutil.Process, mask: str, number: int, unknown: bool = False) -> bool:
    """Only Linux tells. Elsewhere the answer is `unknown`."""
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{mask}:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return unknown
