"""Which of the workers' processes gets a signal, and when.

A signal is meant for the programs: the workers, or the commands that a worker's scripts are running. What a
program has started, such as a data loader, must stay usable while the program saves its state. So it gets the signal
only when the programs have ended. Last come the processes that end by themselves once the others have.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Collection, Iterable

import psutil

from rendezvous.agent.process.tree import (
    catches,
    children,
    descendants,
    has_in_mask,
    is_alive,
    is_cleaner,
    is_shell,
    is_stopped,
    open_file,
    send,
    through_shells,
    through_wrappers,
)

_TRAP_SECONDS, _TRAP_POLL_SECONDS = 0.5, 0.01
_CLEANER_SECONDS = 5.0  # PyTorch's manager waits 2 s for new clients before it frees the shared memory.
_FILTER_SECONDS = 1.0


class Termination:
    """The end of all descendants of this process, which adopts orphans. Call `advance` often, until none is left."""

    def __init__(self) -> None:
        self._number = 0
        self._programs: list[psutil.Process] = []
        self._signalled: set[psutil.Process] = set()
        self._filters: set[psutil.Process] = set()
        self._busy_at = time.monotonic()  # when there last was a process that does not end by itself

    def begin(self, number: int, worker_pids: Collection[int], spared_pids: Collection[int]) -> None:
        """The workers in `spared_pids` are exiting already, and get no signal but KILL."""
        self._number, self._filters = number, _filters(number)
        spared = through_shells(children(set(worker_pids) & set(spared_pids)))
        self._signalled.update(spared)
        self._signal(children(worker_pids))
        self._programs = [process for process in self._signalled if not is_shell(process)]

    def advance(self) -> None:
        if any(map(is_alive, self._programs)):
            self._busy_at = time.monotonic()
            return
        self._signal(psutil.Process().children())
        left = descendants()
        if any(not (each in self._filters or is_shell(each) or is_cleaner(each)) for each in left):
            self._busy_at = time.monotonic()
        elif self._filters and time.monotonic() >= self._busy_at + _FILTER_SECONDS:
            filters, self._filters = self._filters, set()
            self._signal(filters)
        elif time.monotonic() >= self._busy_at + _CLEANER_SECONDS:
            send(filter(is_cleaner, left), signal.SIGKILL)

    def kill(self) -> list[int]:
        """In place of `advance`, once the time is up. Returns the pids that were killed."""
        left = descendants()
        if victims := [process for process in left if not is_cleaner(process)]:
            self._busy_at = time.monotonic()
        elif time.monotonic() >= self._busy_at + _CLEANER_SECONDS:
            victims = left
        send(victims, signal.SIGKILL)
        return [process.pid for process in victims]

    def _signal(self, roots: Iterable[psutil.Process]) -> None:
        """A shell's commands are listed only once, so that those which its trap runs are left in peace."""
        reached = through_wrappers(root for root in roots if root not in self._signalled)
        skipped = self._signalled | self._filters
        targets = [process for process in reached if process not in skipped and not is_cleaner(process)]
        self._signalled.update(targets)
        _deliver(self._number, targets)
        send(targets, signal.SIGCONT)  # A stopped process must wake to take the signal.


def forward(number: int, worker_pids: Collection[int]) -> list[int]:
    """For a signal that is a message, which would kill a shell or a `sleep` that does not expect it.

    Returns the workers in which no process took it.
    """
    targets, unreached = [], []
    for worker in children(worker_pids):
        tree = through_shells([worker])
        takers = [each for each in tree if catches(each, number, unknown=each == worker)]
        targets += takers if is_shell(worker) else [worker]
        if is_shell(worker) and not takers:
            unreached.append(worker.pid)
    _deliver(number, targets)
    return unreached


def _deliver(number: int, targets: list[psutil.Process]) -> None:
    """Each gets the signal once, although a script's trap may pass it on too.

    A signal that is sent twice to a stopped process arrives once. So the commands of a script with a trap are stopped
    until it has passed the signal on, or has had the time to.
    """
    trapping = [each for each in targets if is_shell(each) and catches(each, number)]
    commands = set(through_shells(trapping)).intersection(targets)
    paused = [each for each in commands if not is_shell(each) and catches(each, number)]
    send(paused, signal.SIGSTOP)
    give_up_at = time.monotonic() + _TRAP_SECONDS
    while any(is_alive(each) and not is_stopped(each) for each in paused) and time.monotonic() < give_up_at:
        time.sleep(_TRAP_POLL_SECONDS)
    send((each for each in targets if each not in paused), number)
    give_up_at = time.monotonic() + _TRAP_SECONDS
    while not all(has_in_mask(each, "ShdPnd", number) for each in paused) and time.monotonic() < give_up_at:
        time.sleep(_TRAP_POLL_SECONDS)
    send(paused, number)
    send(paused, signal.SIGCONT)


def _filters(number: int) -> set[psutil.Process]:
    """Those that read another's output, as `tee` does, and have no use for the signal. They end with their input."""
    left = descendants()
    pipes = {open_file(process, descriptor) for process in left for descriptor in (1, 2)}
    readers = (each for each in left if (stdin := open_file(each, 0)).startswith("pipe:") and stdin in pipes)
    handled = signal.SIGTERM if number == signal.SIGINT else number  # Every Python catches INT, only to die of it.
    return {process for process in readers if not catches(process, handled)}
