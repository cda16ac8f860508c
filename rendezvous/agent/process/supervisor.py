"""The parent of one generation's workers, which sees to it that none of their processes outlives the agent.

It is a small program of its own, in its own session, so it survives a SIGKILL of the agent and finds their
socket closed. On Linux it adopts orphans, so that whatever a worker has started stays among its descendants. It exits
when it has none left.

That socket is its stdin, since anything in a Python process may print. Each line on it is a JSON array.
 In: `["start", ...]`, then `["forward", SIGNAL]` or `["stop", SIGNAL, SECONDS, SPARED_PIDS]`.
Out: `["started", SLOT, PID]`, `["unstartable", SLOT, REASON]`, `["exited", SLOT, CODE]`, where a negative code is a
signal, `["unreached", SLOT, SIGNAL]`, and `["killing", PIDS]`.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rendezvous.agent.process.termination import Termination

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LOOK_AGAIN_SECONDS = 0.05  # Only a child's exit wakes us, and a process may fork between being listed and signalled.
_PIDS_TOLD = 16
_STDIN = 0

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def adopt_orphans() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _new_termination() -> Termination:
    from rendezvous.agent.process.termination import (
        Termination,
    )  # It is slow to import, so the workers are started first.

    return Termination()


def _die_with_parent() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class Keeper:
    def __init__(self) -> None:
        self._workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # by pid, with their slots
        self._termination: Termination | None = None
        self._kill_at = math.inf
        self._files: list[str] = []  # The agent removes these, if it lives.
        self._unread = b""
        self._started = self._killing = False

    def run(self) -> None:
        adopt_orphans()
        child_exited, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Slurm and systemd signal every process of a job. The agent decides what follows.
        for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            if name == "SIGCHLD" or signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
                signal.signal(signal.Signals[name], lambda *_: None)

        sources = [_STDIN, child_exited]
        while self._reap() or not self._started:
            self._advance()
            timeout = None if self._termination is None else _LOOK_AGAIN_SECONDS
            for source in select.select(sources, [], [], timeout)[0]:
                data = b""
                with suppress(ConnectionError):
                    data = os.read(source, 65536)
                if source == _STDIN and data:
                    self._handle(data)
                elif source == _STDIN:
                    sources.remove(_STDIN)
                    self._stop(signal.SIGKILL, 0, [])
        for file in self._files if _STDIN not in sources else ():
            with suppress(OSError):
                os.unlink(file)

    def _handle(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case ["start", command, environment, workers, files]:
                    self._started, self._files = True, files
                    for slot, worker in enumerate(workers):
                        self._start(slot, command, environment, *worker)
                    _new_termination()  # The import is done now, so that a stop does not wait for it.
                case ["forward", number]:
                    from rendezvous.agent.process.termination import forward

                    for pid in forward(number, self._workers):
                        _tell("unreached", self._workers[pid][0], number)
                case ["stop", number, seconds, spared_pids]:
                    self._stop(number, seconds, spared_pids)

    def _stop(self, number: int, seconds: float, spared_pids: list[int]) -> None:
        self._started = True  # No start will follow a stop, so the loop may exit.
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        if self._termination is None:
            self._termination = _new_termination()
            if number != signal.SIGKILL:
                self._termination.begin(number, self._workers, spared_pids)

    def _advance(self) -> None:
        if self._termination is None:
            return
        if time.monotonic() < self._kill_at:
            self._termination.advance()
        elif (pids := self._termination.kill()) and not self._killing:
            self._killing = True
            _tell("killing", pids[:_PIDS_TOLD])

    def _start(
        self, slot: int, command: list[str], shared: dict[str, str], own: dict[str, str], *descriptors: int
    ) -> None:
        stdin, stdout, stderr, *inherited = descriptors
        try:
            process = subprocess.Popen(
                command,
                env=shared | own,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=inherited,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )
        except OSError as error:
            _tell("unstartable", slot, f"{command[0]}: {error.strerror}")
        else:
            self._workers[process.pid] = slot, process
            _tell("started", slot, process.pid)
        for descriptor in descriptors:
            os.close(descriptor)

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
                _tell("exited", slot, process.returncode)


def _tell(*message: Any) -> None:
    with suppress(ConnectionError):
        os.write(_STDIN, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    sys.path.append(
        os.path.abspath(f"{__file__}/../../../..")
    )  # The agent may run from a checkout, with no installation.
    Keeper().run()
