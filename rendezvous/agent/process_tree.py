"""Inspects and signals the workers' processes. Each function allows for a process that has just exited."""

from __future__ import annotations

import os
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

Tree = dict[int, list[psutil.Process]]  # children, by their parent's pid

# These run a command for someone else, and pass no signal on to it unless a script says so.
_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh", "time"}
_CONTAINER_CLIENTS = {"docker", "podman", "nerdctl"}  # Their containers are children of a daemon.
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/PID/stat


def through_shells(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """The roots, and the commands that the shells among them are running, at any depth. Parents come first."""
    return _walk(list(roots), lambda parent, child, tree: is_shell(parent))


def through_wrappers(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """As `through_shells`, and also through a program that runs another, as with `subprocess.call`."""
    return _walk(list(roots), lambda parent, child, tree: is_shell(parent) or _is_program(parent, child, tree))


def _walk(
    roots: list[psutil.Process], follows: Callable[[psutil.Process, psutil.Process, Tree], bool]
) -> list[psutil.Process]:
    """It lists the processes once, since each listing reads every process of the host."""
    tree: Tree = defaultdict(list)
    for process in descendants() if roots else ():
        with suppress(psutil.Error):
            tree[process.ppid()].append(process)
    for parent in roots:
        roots += (child for child in tree[parent.pid] if follows(parent, child, tree))
    return roots


def _is_program(parent: psutil.Process, child: psutil.Process, tree: Tree) -> bool:
    """A child is a program of its own if its parent does nothing but wait, or if it has a handler for TERM."""
    return not _is_helper(child) and (_proc_file(parent, "wchan") == "do_wait" or _handles_term(child, tree))


def _handles_term(process: psutil.Process, tree: Tree) -> bool:
    if is_shell(process):
        return any(_handles_term(command, tree) for command in tree[process.pid])
    return has_handler(process, signal.SIGTERM)


def _is_helper(process: psutil.Process) -> bool:
    """Whether it is a fork or a child of multiprocessing, as data loaders are."""
    fields = _proc_file(process, "stat").rpartition(")")[2].split()
    is_fork = bool(fields) and int(fields[6]) & _FORKED_WITHOUT_EXEC
    return bool(is_fork) or any(word.startswith("from multiprocessing.") for word in _command_line(process))


def children(pids: Collection[int]) -> list[psutil.Process]:
    return [child for child in psutil.Process().children() if child.pid in pids] if pids else []


def commands_under(pid: int) -> list[list[str]]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return list(filter(None, map(_command_line, [root, *root.children(recursive=True)])))
    return []


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    return _walk(list(roots), lambda parent, child, tree: True)


def shares_session(process: psutil.Process) -> bool:
    with suppress(OSError):
        return os.getsid(process.pid) == os.getsid(0)
    return False


def users_of_descendants() -> set[int]:
    """A worker may change its user, as with sudo or in a rootless container."""
    users = set()
    for process in descendants():
        with suppress(psutil.Error):
            users.add(process.uids().effective)
    return users


def runs_containers() -> bool:
    """Whether a worker may have another network address than its agent."""
    own = _proc_link(psutil.Process(), "ns/net")
    return any(
        _proc_link(process, "ns/net") not in (own, "")
        or not _CONTAINER_CLIENTS.isdisjoint(map(os.path.basename, _command_line(process)[:1]))
        for process in descendants()
    )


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


def is_shm_cleaner(process: psutil.Process) -> bool:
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
    return _proc_link(process, f"fd/{descriptor}")


def _proc_link(process: psutil.Process, name: str) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/{name}")
    return ""


def has_handler(process: psutil.Process, number: int, unknown: bool = False) -> bool:
    return has_in_mask(process, "SigCgt", number, unknown)


def has_in_mask(process: psutil.Process, mask: str, number: int, unknown: bool = False) -> bool:
    """Whether the signal is in that mask of /proc/PID/status. Without /proc, it returns `unknown`."""
    for line in _proc_file(process, "status").splitlines():
        if line.startswith(f"{mask}:"):
            return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return unknown


def _proc_file(process: psutil.Process, name: str) -> str:
    with suppress(OSError):
        return Path(f"/proc/{process.pid}/{name}").read_text(errors="replace")
    return ""
