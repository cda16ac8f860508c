"""Which of the workers' processes gets a signal, and when.

A signal is meant for the programs: the workers, or the commands that a worker's scripts are running. What a
program has started, such as a data loader, must stay usable while the program saves its state. So it gets the signal
only when the programs have ended. Last come the processes that end by themselves once the others have. What a
handler starts, such as an upload, is a part of its work, and gets no signal but the KILL at the end of the time.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from rendezvous.agent import process_tree

_TRAP_SECONDS, _TRAP_POLL_SECONDS = 0.5, 0.01
_CLEANER_SECONDS = 5.0  # PyTorch's manager waits 2 s for new clients before it frees the shared memory.
_FILTER_SECONDS = 1.0


class Signaller:
    """Signals one generation's processes: the descendants of this process, which must adopt orphans."""

    def __init__(self) -> None:
        self._number = 0
        self._programs: list[psutil.Process] = []
        self._signalled: set[psutil.Process] = set()
        self._filters: set[psutil.Process] = set()
        self._before_handlers: set[psutil.Process] | None = None  # all that ran before the signal, if it is handled
        self._busy_at = time.monotonic()  # when there last was a process that does not end by itself

    def forward(self, number: int, worker_pids: Collection[int]) -> list[int]:
        """Passes on a signal such as USR1, which would kill a shell or a `sleep` that has no handler for it.

        Returns the workers in which no process took it.
        """
        targets, unhandled = [], []
        for worker in process_tree.children(worker_pids):
            family = process_tree.through_shells([worker])
            takers = [each for each in family if process_tree.has_handler(each, number, unknown=each == worker)]
            targets += takers if process_tree.is_shell(worker) else [worker]
            if process_tree.is_shell(worker) and not takers:
                unhandled.append(worker.pid)
        _deliver(number, targets)
        return unhandled

    def begin_stop(self, number: int, worker_pids: Collection[int], spared_pids: Collection[int]) -> None:
        """Signals the programs. The workers in `spared_pids` are exiting already, and get no signal but KILL."""
        self._busy_at = time.monotonic()
        if number == signal.SIGKILL:  # `kill` sends that.
            return
        self._number, self._filters = number, _filters(number)
        spared = process_tree.through_shells(process_tree.children(set(worker_pids) & set(spared_pids)))
        self._signalled.update(spared)
        workers = process_tree.children(worker_pids)
        if any(process_tree.has_handler(each, number) for each in process_tree.through_shells(workers)):
            self._before_handlers = set(process_tree.descendants())
        self._signal(workers)
        self._programs = [process for process in self._signalled if not process_tree.is_shell(process)]

    def continue_stop(self) -> None:
        """Signals the processes whose turn has come. Call it often, until none is left."""
        if any(map(process_tree.is_alive, self._programs)):
            self._busy_at = time.monotonic()
            return
        older = self._before_handlers
        self._signal(each for each in psutil.Process().children() if older is None or each in older)
        left = process_tree.descendants()
        if any(
            not (each in self._filters or process_tree.is_shell(each) or process_tree.is_shm_cleaner(each))
            for each in left
        ):
            self._busy_at = time.monotonic()
        elif self._filters and time.monotonic() >= self._busy_at + _FILTER_SECONDS:
            filters, self._filters = self._filters, set()
            self._signal(filters)
        elif time.monotonic() >= self._busy_at + _CLEANER_SECONDS:
            process_tree.send(filter(process_tree.is_shm_cleaner, left), signal.SIGKILL)

    def kill(self, left: list[psutil.Process]) -> list[int]:
        """In place of `continue_stop`, once the time is up. Returns the pids that were killed."""
        if victims := [process for process in left if not process_tree.is_shm_cleaner(process)]:
            self._busy_at = time.monotonic()
        elif time.monotonic() >= self._busy_at + _CLEANER_SECONDS:
            victims = left
        else:
            process_tree.send(left, signal.SIGCONT)  # They may have been paused with the workers.
        process_tree.send(victims, signal.SIGKILL)
        return [process.pid for process in victims]

    def _signal(self, roots: Iterable[psutil.Process]) -> None:
        """A shell's commands are listed only once, so that those which its trap runs get no signal."""
        reached = process_tree.through_wrappers(root for root in roots if root not in self._signalled)
        skipped = self._signalled | self._filters
        targets = [
            process for process in reached if process not in skipped and not process_tree.is_shm_cleaner(process)
        ]
        self._signalled.update(targets)
        _deliver(self._number, targets)
        process_tree.send(targets, signal.SIGCONT)  # A stopped process must wake to take the signal.


def _deliver(number: int, targets: list[psutil.Process]) -> None:
    """Each gets the signal once, although a script's trap may pass it on too.

    A signal that is sent twice to a stopped process arrives once. So the commands of a script with a trap are stopped
    until it has passed the signal on, or has had the time to.
    """
    trapping = [each for each in targets if process_tree.is_shell(each) and process_tree.has_handler(each, number)]
    commands = set(process_tree.through_shells(trapping)).intersection(targets)
    paused = [each for each in commands if not process_tree.is_shell(each) and process_tree.has_handler(each, number)]
    process_tree.send(paused, signal.SIGSTOP)
    _wait_for_each(paused, lambda each: process_tree.is_stopped(each) or not process_tree.is_alive(each))
    process_tree.send((each for each in targets if each not in paused), number)
    _wait_for_each(paused, lambda each: process_tree.has_in_mask(each, "ShdPnd", number))
    process_tree.send(paused, number)
    process_tree.send(paused, signal.SIGCONT)


def _wait_for_each(processes: list[psutil.Process], condition: Callable[[psutil.Process], bool]) -> None:
    give_up_at = time.monotonic() + _TRAP_SECONDS
    while not all(map(condition, processes)) and time.monotonic() < give_up_at:
        time.sleep(_TRAP_POLL_SECONDS)


def _filters(number: int) -> set[psutil.Process]:
    """Those that read another's output, as `tee` does, and have no handler. They end with their input."""
    left = process_tree.descendants()
    pipes = {process_tree.open_file(process, descriptor) for process in left for descriptor in (1, 2)}
    readers = (
        each for each in left if (stdin := process_tree.open_file(each, 0)).startswith("pipe:") and stdin in pipes
    )
    handled = signal.SIGTERM if number == signal.SIGINT else number  # Every Python has a handler for INT.
    return {process for process in readers if not process_tree.has_handler(process, handled)}
