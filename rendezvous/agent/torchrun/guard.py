"""The lease of torchrun's workers, which a small program enforces even while torchrun is frozen."""

from __future__ import annotations

import math
import subprocess
import sys
from contextlib import suppress

import psutil

from rendezvous.agent.workers import pausing

_END_SECONDS = 5.0


class Guard:
    """Make it before the workers start, since it spares the children that are there already, such as a `tee`."""

    def __init__(self) -> None:
        self._elders = psutil.Process().children()
        self._process: subprocess.Popen[bytes] | None = None

    def run_until(self, lease_ends_at: float) -> None:
        if self._process is None and lease_ends_at < math.inf:
            command = [sys.executable, pausing.__file__, *(str(each.pid) for each in self._elders if each.is_running())]
            self._process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        self._send(repr(lease_ends_at))

    def kill(self) -> None:
        self._send("kill")

    def close(self) -> None:
        """It first kills what it has paused. It must be gone before the next workers start."""
        if self._process is not None:
            self._send("end")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_END_SECONDS)
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _send(self, line: str) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{line}\n".encode())
