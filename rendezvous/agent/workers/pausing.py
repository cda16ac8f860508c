"""Pauses the workers' processes when their lease runs out.

The one who does that must not be the agent, which may be frozen itself. `rdzv run` has its supervisor. Under torchrun,
this file runs as a program beside the workers, and reads lines from the agent: a lease's end, `kill` or `end`.
Its arguments are the pids of the agent's children that are no workers.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, filterfalse

import psutil

_AGAIN_SECONDS = 1.0  # Whoever has frozen a whole job may let all of its processes run again.
_LOOK_SECONDS, FROZEN_SECONDS = 0.1, 0.25


class Pauser:
    """For the descendants of a process, but for those under `spared`. Times are monotonic, as on the whole host.

    An agent that is stopped would not notice that its connection has closed, so its lease ends at once.
    """

    def __init__(self, root: psutil.Process, agent_pid: int, spared: Iterable[int] = ()) -> None:
        self.lease_ends_at = math.inf
        self._root, self._agent = root, None
        with suppress(psutil.Error):
            self._agent = psutil.Process(agent_pid)
        self._spared: list[psutil.Process] = []
        for pid in spared:
            with suppress(psutil.Error):
                self._spared.append(psutil.Process(pid))
        self._agent_ran_at = time.monotonic()
        self._paused: list[psutil.Process] = []
        self._paused_at = -math.inf

    @property
    def is_paused(self) -> bool:
        return self._paused_at > -math.inf

    def apply(self) -> float:
        """Pauses or resumes them. Returns when to call it again."""
        now = time.monotonic()
        if self.lease_ends_at == math.inf or self._agent is None or not _is_stopped(self._agent):
            self._agent_ran_at = now
        elif now - self._agent_ran_at > FROZEN_SECONDS + _LOOK_SECONDS:
            self.lease_ends_at = -math.inf
        if now < self.lease_ends_at:
            _send(self._paused, signal.SIGCONT)
            self._paused, self._paused_at = [], -math.inf
            return math.inf if self.lease_ends_at == math.inf else min(self.lease_ends_at, now + _LOOK_SECONDS)
        if now >= self._paused_at + _AGAIN_SECONDS:
            self._paused_at = now
            self._pause()
        return self._paused_at + _AGAIN_SECONDS

    def family(self) -> list[psutil.Process]:
        found = _descendants(self._root)
        spared = {psutil.Process(), *self._spared, *chain.from_iterable(map(_descendants, self._spared))}
        return [each for each in found if each not in spared]

    def kill_paused(self) -> None:
        """One whose parent has died is not in the family any more, and nobody else would resume it."""
        _send(self._paused, signal.SIGKILL)

    def _pause(self) -> None:
        """One may fork between the listing and the signal. One that somebody else has stopped is not resumed."""
        seen: set[psutil.Process] = set()
        while found := [each for each in self.family() if each not in seen]:
            seen.update(found)
            _send(running := list(filterfalse(_is_stopped, found)), signal.SIGSTOP)
            self._paused += set(running).difference(self._paused)
            if not running:
                break


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _guard_children_of_parent(pauser: Pauser) -> None:
    """If the agent is killed, its seat is lost, so the workers that were last seen are killed too."""
    unread = b""
    known: list[psutil.Process] = []
    listed_at = -math.inf
    while True:
        due = min(pauser.apply() - time.monotonic(), _AGAIN_SECONDS)
        if not select.select([sys.stdin], [], [], max(due, 0))[0]:
            if not known or time.monotonic() >= listed_at + _AGAIN_SECONDS:
                known, listed_at = pauser.family() or known, time.monotonic()
            continue
        if not (data := os.read(sys.stdin.fileno(), 4096)):
            _send(known if pauser.lease_ends_at < math.inf else [], signal.SIGKILL)
            return
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            if line == b"end":
                return
            if line == b"kill":
                _send(pauser.family(), signal.SIGKILL)
            else:
                pauser.lease_ends_at = float(line)


if __name__ == "__main__":
    for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)  # A scheduler may signal every process of a job.
    _guard_children_of_parent(pauser := Pauser(psutil.Process(os.getppid()), os.getppid(), map(int, sys.argv[1:])))
    pauser.kill_paused()
