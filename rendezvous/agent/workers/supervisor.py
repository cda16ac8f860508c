"""The supervisor: the parent of all workers, which makes sure that none of their processes outlives its generation.

It is a small program that lives as long as its agent. It has its own session, so it survives a SIGKILL of the agent,
finds their socket closed, and kills the workers. On Linux it adopts orphans, so whatever a worker starts stays among
its descendants.

The socket is its stdin, since anything in a Python process may print to stdout. Each line on it is a JSON array.

    From the agent                              To the agent
    start ENVIRONMENT WORKERS LEASE             started SLOT PID, or unstartable SLOT REASON
                                                exited SLOT CODE, where a negative code is a signal
    remove FOLDER, after the next stop
    unlink PATTERN, likewise
    lease TIME, until which they may run
    forward SIGNAL                              unhandled SLOT SIGNAL
    stop SIGNAL SECONDS SPARED_PIDS             killing PIDS, if the time runs out
                                                stopped, when no process is left: a generation's last message
    release, to exit and leave all running      stopped
                                                signalled SIGNAL, if this process gets one that stops a launcher

Processes whose lease has run out are paused, and get their signals only once it is renewed, but for KILL.

The workers' descriptors come just before `start`, attached to spaces, which JSON ignores.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice
from typing import Any

DESCRIPTORS_PER_MESSAGE = 200  # Linux allows 253.

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.05  # during a stop, since only the exit of a direct child sends a signal
_WAIT_SECONDS_MAX = 3600.0
_REPORTED_PIDS_MAX = 16
_READ_BYTES = 65536
_AGENT_SOCKET = 0

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def adopt_orphans() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _prepare_worker(cpus: list[int] | None) -> None:
    if cpus is not None:
        os.sched_setaffinity(0, cpus)
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class Supervisor:
    def __init__(self) -> None:
        self._agent = socket.socket(fileno=_AGENT_SOCKET)
        self._agent_is_alive = True
        self._unread = b""
        self._descriptors: list[int] = []  # for the next generation
        self._folders: list[str] = []  # to remove after this generation or the next, or at the end
        self._generation: _Generation | None = None

    def run(self) -> None:
        adopt_orphans()
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # Slurm and systemd signal every process of a job, and a worker may signal its parent. The agent acts on that.
        for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            if name == "SIGCHLD" or signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
                signal.signal(signal.Signals[name], _tell_of_signal)

        while self._agent_is_alive or self._generation is not None:
            timeout = None if self._generation is None else self._generation.seconds_to_wait
            ready = select.select([signals, *[_AGENT_SOCKET] * self._agent_is_alive], [], [], timeout)[0]
            if signals in ready:
                os.read(signals, _READ_BYTES)
            if _AGENT_SOCKET in ready:
                self._receive()
            if self._generation is not None and self._generation.advance():
                remove_folders(self._folders)
                self._generation, self._folders = None, []
                _send("stopped")
        remove_folders(self._folders)

    def _receive(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data, descriptors, _, _ = socket.recv_fds(self._agent, _READ_BYTES, DESCRIPTORS_PER_MESSAGE)
            self._descriptors += descriptors
        if not data:
            self._agent_is_alive = False
            self._handle(["stop", signal.SIGKILL, 0, []])
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._handle(json.loads(line))

    def _handle(self, message: list[Any]) -> None:
        """A message for a generation is dropped if there is none, as when that has just ended."""
        match message:
            case ["start", environment, workers, lease_ends_at]:
                self._generation = _Generation(environment, workers, self._descriptors)
                self._generation.pauser.lease_ends_at = lease_ends_at
                while self._descriptors:
                    os.close(self._descriptors.pop())
            case ["lease", ends_at] if self._generation is not None:
                self._generation.pauser.lease_ends_at = ends_at
            case ["remove", folder]:
                self._folders.append(folder)
            case ["unlink", pattern] if self._generation is not None:
                self._generation.patterns.add(pattern)
            case ["release"] if self._generation is not None:
                self._generation.pauser.lease_ends_at = math.inf
                self._generation.pauser.apply()
                remove_folders(self._folders)
                _send("stopped")
                sys.exit()
            case ["forward", number] if self._generation is not None:
                self._generation.to_forward.append(number)
            case ["stop", number, seconds, spared_pids] if self._generation is not None:
                self._generation.stop(number, seconds, spared_pids)


class _Generation:
    """The processes of one generation. `SupervisorClient.start` describes the arguments."""

    def __init__(self, shared: dict[str, str], workers: list[Any], descriptors: list[int]) -> None:
        self.patterns: set[str] = set()
        self._workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # by pid, with their slots
        self._kill_at = math.inf
        self._has_killed = self._is_stopping = False
        self._pause_at = math.inf
        self._stop_order: tuple[int, list[int]] | None = None  # until its signal has been sent
        self.to_forward: list[int] = []
        unclaimed = iter(descriptors)
        for slot, (command, variables, cpus, inherited_names) in enumerate(workers):
            streams = list(islice(unclaimed, 3))
            inherited = {name: next(unclaimed) for name in inherited_names}
            self._spawn(slot, command, shared | variables, cpus, streams, inherited)
        # psutil is slow to import, so the first workers do not wait for it.
        import psutil

        from rendezvous.agent.workers.pausing import Pauser
        from rendezvous.agent.workers.termination import Signaller

        self._signaller, self.pauser = Signaller(), Pauser(psutil.Process(), os.getppid())

    @property
    def seconds_to_wait(self) -> float:
        due = max(self._pause_at - time.monotonic(), 0)
        return min(due, _POLL_SECONDS if self._is_stopping else _WAIT_SECONDS_MAX)

    def stop(self, number: int, seconds: float, spared_pids: list[int]) -> None:
        """A later call can only bring the KILL forward."""
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        if not self._is_stopping:
            self._is_stopping, self._stop_order = True, (number, spared_pids)

    def advance(self) -> bool:
        """Reports exits, and sends the signals that are due. Returns whether a stop is complete."""
        self._pause_at = self.pauser.apply()
        has_processes = self._reap()
        if has_processes and not self.pauser.is_paused:
            self._send_signals()
        if not self._is_stopping:
            return False
        if not has_processes:
            _unlink(self.patterns)
        elif time.monotonic() < self._kill_at:
            if not self.pauser.is_paused:
                self._signaller.continue_stop()
        elif (pids := self._signaller.kill(self.pauser.family())) and not self._has_killed:
            self._has_killed = True
            _send("killing", pids[:_REPORTED_PIDS_MAX])
        return not has_processes

    def _send_signals(self) -> None:
        while self.to_forward:
            for pid in self._signaller.forward(number := self.to_forward.pop(0), self._workers):
                _send("unhandled", self._workers[pid][0], number)
        if self._stop_order is not None:
            (number, spared_pids), self._stop_order = self._stop_order, None
            self._signaller.begin_stop(number, self._workers, spared_pids)

    def _spawn(
        self,
        slot: int,
        command: list[str],
        environment: dict[str, str],
        cpus: list[int] | None,
        streams: list[int],
        inherited: dict[str, int],
    ) -> None:
        try:
            process = subprocess.Popen(
                command,
                env=environment | {name: str(descriptor) for name, descriptor in inherited.items()},
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                pass_fds=list(inherited.values()),
                start_new_session=True,
                preexec_fn=lambda: _prepare_worker(cpus),
            )
        except OSError as error:
            _send("unstartable", slot, f"{command[0]}: {error.strerror}")
        else:
            self._workers[process.pid] = slot, process
            _send("started", slot, process.pid)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid in self._workers:
                slot, process = self._workers.pop(pid)
                process.returncode = os.waitstatus_to_exitcode(status)
                _send("exited", slot, process.returncode)


def remove_folders(folders: list[str]) -> None:
    """A link that has taken the place of one is not followed."""
    import shutil  # not at the start, which the workers wait for

    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _unlink(patterns: set[str]) -> None:
    from glob import glob

    for file in (each for pattern in patterns for each in glob(pattern)):
        with suppress(OSError):
            os.unlink(file)


def _tell_of_signal(number: int, frame: object) -> None:
    if number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        _send("signalled", number)


def _send(*message: Any) -> None:
    with suppress(ConnectionError):
        os.write(_AGENT_SOCKET, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    sys.path.append(os.path.abspath(f"{__file__}/../../../.."))  # The agent may run from a checkout, not installed.
    Supervisor().run()
