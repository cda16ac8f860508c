"""The parent of one generation's workers, which sees to it that none of their processes outlives the agent.

It is a small program of its own, in its own session, so it survives a SIGKILL of the agent and finds their
socket closed. On Linux it adopts orphans, so that whatever a worker has started stays among its descendants. It exits
when it has none left.

That socket is its stdin, since anything in a Python process may print. Each line on it is a JSON array.
 In: `["start", ...]`, then `["forward", SIGNAL]` or `["stop", SIGNAL, SECONDS]`.
Out: `["exited", SLOT, PID, CODE]`, where a negative code is a signal, `["unstartable", SLOT, REASON]`, and
`["killing", PIDS]`.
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
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_KILL_AGAIN_SECONDS = 0.05  # a process may fork between being listed and being killed
_PIDS_TOLD = 16
_STDIN = 0

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def adopt_orphans() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_descendants(*signals: int) -> list[int]:
    import psutil

    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)
    return [process.pid for process in descendants]


def _die_with_parent() -> None:
    if _libc is not None:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class Keeper:
    def __init__(self) -> None:
        self._workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # by pid, with their slots
        self._kill_at = math.inf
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
            if time.monotonic() >= self._kill_at:
                pids = signal_descendants(signal.SIGKILL)
                if not self._killing:
                    self._killing = True
                    _tell("killing", pids[:_PIDS_TOLD])
                self._kill_at = time.monotonic() + _KILL_AGAIN_SECONDS
            delay = max(self._kill_at - time.monotonic(), 0)
            for source in select.select(sources, [], [], min(delay, 3600))[0]:
                data = b""
                with suppress(ConnectionError):
                    data = os.read(source, 65536)
                if source == _STDIN and data:
                    self._obey(data)
                elif source == _STDIN:
                    sources.remove(_STDIN)
                    self._kill_at, self._started = 0, True

    def _obey(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            match json.loads(line):
                case ["start", command, environment, workers]:
                    self._started = True
                    for slot, worker in enumerate(workers):
                        self._start(slot, command, environment, *worker)
                    import psutil  # noqa: F401 (now, so that neither the start nor a stop waits for it)
                case ["forward", number]:
                    for pid in self._workers:
                        os.kill(pid, number)
                case ["stop", number, seconds]:
                    self._started = True  # or now never will
                    self._kill_at = min(self._kill_at, time.monotonic() + seconds)
                    signal_descendants(number, signal.SIGCONT)  # a stopped process must wake to obey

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
                _tell("exited", slot, pid, process.returncode)


def _tell(*message: Any) -> None:
    with suppress(ConnectionError):
        os.write(_STDIN, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    Keeper().run()
