"""Reads the file that one worker's probe writes. site/_rdzv_probe.py describes it."""

from __future__ import annotations

import asyncio
import fcntl
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rdzv.session.symptoms import Raised

_RUNNING_BYTE, _EXITING_BYTE = 0, 1
_POLL_SECONDS = 0.25
_LINE_BYTES_MAX = 2**21
_SCRIPT_EXIT_SECONDS = 1.0  # A script that goes on for longer after its Python has failed has handled the failure.


class MainThreadError(NamedTuple):
    """How the main thread of a Python process failed."""

    pid: int
    program: str
    code: int  # what the process is about to exit with
    message: str  # the exception, or the text given to sys.exit
    traceback: str
    chain: Sequence[Raised] = ()  # the exception, and those that led to it
    then: str = ""  # what its clean-up raised, if that failed too
    was_caught: bool = False  # whether the program itself chose to exit after it
    was_debugged: bool = False  # whether it has just left a debugger's prompt
    is_worker: bool = False  # Otherwise the worker is a script, and this is one of its commands.


class ProbeReader:
    """`worker_pid` gives the pid of the worker's own process, once that is known."""

    def __init__(self, path: Path, worker_pid: Callable[[], int | None]) -> None:
        self.path = path
        self._worker_pid = worker_pid
        self._handled: MainThreadError | None = None

    def python_has_run(self) -> bool:
        return bool(self._read())

    def error(self) -> MainThreadError | None:
        try:
            error = MainThreadError(**json.loads(self._read()))
            error = error._replace(chain=[Raised(*map(str, each)) for each in error.chain])
        except (ValueError, TypeError):  # No main thread has failed, or the file is being written.
            return None
        error = error._replace(is_worker=error.pid == self._worker_pid())
        return None if error == self._handled else error

    async def wait_for_stalled_exit(self, linger_timeout: float) -> MainThreadError:
        """Returns once a failed process has taken that long to exit."""
        last: tuple[MainThreadError | None, str] = (None, "")
        seconds = 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            error, state = now = await asyncio.to_thread(self._read_state)
            seconds, last = seconds + _POLL_SECONDS if now == last else 0, now
            if error is None:
                continue
            if state == "exiting" and seconds >= linger_timeout:
                return error
            if state == "gone" and seconds >= _SCRIPT_EXIT_SECONDS and not error.is_worker:
                self._handled = error

    def _read_state(self) -> tuple[MainThreadError | None, str]:
        if (error := self.error()) is None:
            return None, ""
        if not self._is_locked(_EXITING_BYTE):
            return error, "gone"
        return error, "beside another Python" if self._is_locked(_RUNNING_BYTE) else "exiting"

    def _is_locked(self, byte: int) -> bool:
        try:
            with self.path.open("r+b") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _read(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.readline(_LINE_BYTES_MAX)
        except OSError:
            return b""
