"""The agent's stdout and stderr, which it shares with its workers.

All writing happens on threads. A terminal or a disk that stalls must hold up the workers that write to it, but
not the event loop, which sends the heartbeats.
"""

from __future__ import annotations

import asyncio
import errno
import os
import select
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import SimpleQueue

from rdzv.session.masking import masked
from rendezvous.agent.private_files import PrivatePath
from rendezvous.text.terminal import escape_controls

STDOUT, STDERR = 1, 2

FLUSH_SECONDS = 1.0
_EARLY_LINES_MAX = 100


class Console:
    def __init__(self) -> None:
        # Separate files get separate locks, so that a stalled stdout cannot block the agent's messages.
        _fill_closed_streams()
        stderr, self.is_one_file = _SharedFile(self.say), os.path.sameopenfile(STDOUT, STDERR)
        self.files = {STDOUT: stderr if self.is_one_file else _SharedFile(self.say), STDERR: stderr}
        self._messages: SimpleQueue[bytes | PrivatePath] = SimpleQueue()
        self._printer = threading.Thread(target=self._print_messages, name="rdzv-console", daemon=True)
        self._printer.start()
        warnings.showwarning = lambda message, *_: self.say(f"warning: {message}")

    def say(self, text: str) -> None:
        """Returns at once. The text may come from another host, so its control characters are escaped."""
        line = f"rdzv: {time.strftime('%Y-%m-%d %H:%M:%S')} {escape_controls(masked(text))}\n"
        self._messages.put(line.encode(errors="backslashreplace"))

    @property
    def has_lost_output(self) -> bool:
        return self.files[STDOUT].has_lost_output

    def in_background(self, work: Coroutine[object, None, None], what: str) -> asyncio.Task[None]:
        """For a task that nobody awaits, whose exception would otherwise pass in silence."""

        def tell(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.say(describe_own_fault(what, error))

        (task := asyncio.create_task(work)).add_done_callback(tell)
        return task

    def copy_to(self, path: PrivatePath) -> None:
        """The agent's own lines are appended there too, including those so far."""
        self._messages.put(path)

    def close(self, wait_for_reader: bool) -> None:
        """Flushes the agent's lines. One that was told to stop must not wait long for a reader that has stalled."""
        self._messages.put(b"")
        self._printer.join(None if wait_for_reader else FLUSH_SECONDS)

    def _print_messages(self) -> None:
        path, uncopied = None, deque[bytes](maxlen=_EARLY_LINES_MAX)
        while message := self._messages.get():
            if isinstance(message, PrivatePath):
                path = message
            else:
                self.files[STDERR].write(STDERR, message, b"", self, False)
                uncopied.append(message)
            if path is not None and uncopied:
                try:
                    with path.open_to_append() as file:
                        file.writelines(uncopied)
                except OSError as error:
                    self.say(f"cannot write {path} ({error.strerror}), so the agent's lines are only here")
                    path = None
                uncopied.clear()


class _SharedFile:
    """A file with several writers. It breaks lines so that none holds the text of two."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self.has_lost_output = say, False
        self._lock = threading.Lock()
        self._last_writer: object = None
        self._is_mid_line = False

    def pass_on(self, descriptor: int, data: bytes) -> None:
        """Writes the bytes as they are. Raises `OSError`."""
        with self._lock:
            self._last_writer, self._is_mid_line = None, not data.endswith(b"\n")
            self._write(descriptor, data)

    def write(self, descriptor: int, text: bytes, prefix: bytes, writer: object, continues: bool) -> None:
        """Puts `prefix` before each line. With `continues`, `writer` has shown the start of the first one already."""
        first, *others = text.splitlines(keepends=True)
        with self._lock, suppress(OSError):  # The job goes on even if the reader of its output has gone.
            if not (continues and writer is self._last_writer):
                is_ended_already = continues and first in (b"\n", b"\r\n")
                first = b"\n" * self._is_mid_line + (b"" if is_ended_already else prefix + first)
            self._last_writer, self._is_mid_line = writer, not text.endswith((b"\n", b"\r"))
            self._write(descriptor, prefix.join([first, *others]))

    def _write(self, descriptor: int, data: bytes) -> None:
        try:
            write_all(descriptor, data)
        except OSError as error:
            is_reader_gone = error.errno in (errno.EPIPE, errno.EIO, errno.EBADF)
            if os.path.sameopenfile(descriptor, STDOUT) and not (self.has_lost_output or is_reader_gone):
                self.has_lost_output = True
                self._say(f"cannot write to stdout ({error.strerror}), so the workers' output there is lost")
            raise


def describe_own_fault(what: str, error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{what} has failed through a fault in rdzv: {error!r} at {place.filename}:{place.lineno}"


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([], [descriptor], [])


def _fill_closed_streams() -> None:
    """Or a socket would take the number of one, and be given to the workers as that stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(descriptor)
