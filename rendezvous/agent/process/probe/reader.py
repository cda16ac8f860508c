"""Reads the file that one worker's probe writes. site/sitecustomize.py describes it."""

from __future__ import annotations

import asyncio
import fcntl
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_RUNNING_BYTE, _EXITING_BYTE = 0, 1
_POLL_SECONDS = 0.25
_SCRIPT_EXIT_SECONDS = 1.0  # A script that goes on for longer after its Python has failed has dealt with that.


class Ending(NamedTuple):
    """How the main thread of a Python process failed."""

    pid: int
    program: str
    code: int  # what the process is about to exit with
    message: str  # the exception, or the text given to sys.exit
    traceback: str
    is_worker: bool = False  # Otherwise the worker is a script, and this is one of its commands.


class ProbeReader:
    """`worker_pid` gives the pid of the worker's own process, once that is known."""

    def __init__(self, path: Path, worker_pid: Callable[[], int | None]) -> None:
        self.path = path
        self._worker_pid = worker_pid
        self._handled: Ending | None = None

    def python_has_run(self) -> bool:
        return bool(self._read())

    def ending(self) -> Ending | None:
        try:
            ending = Ending(**json.loads(self._read()))
        except (ValueError, TypeError):  # No main thread has failed, or the file is being written.
            return None
        ending = ending._replace(is_worker=ending.pid == self._worker_pid())
        return None if ending == self._handled else ending

    async def watch(self, linger_timeout: float) -> Ending:
        """Returns once a failed process has taken that long to exit."""
        last: tuple[Ending | None, str] = (None, "")
        seconds = 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            ending, state = now = await asyncio.to_thread(self._look)
            seconds, last = seconds + _POLL_SECONDS if now == last else 0, now
            if ending is None:
                continue
            if state == "exiting" and seconds >= linger_timeout:
                return ending
            if state == "gone" and seconds >= _SCRIPT_EXIT_SECONDS and not ending.is_worker:
                self._handled = ending

    def _look(self) -> tuple[Ending | None, str]:
        if (ending := self.ending()) is None:
            return None, ""
        if not self._is_locked(_EXITING_BYTE):
            return ending, "gone"
        return ending, "beside another Python" if self._is_locked(_RUNNING_BYTE) else "exiting"

    def _is_locked(self, byte: int) -> bool:
        try:
            with self.path.open("r+b") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _read(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError:
            return b""
