"""Where the workers' output and the agent's own messages go.

All writing happens on threads. A terminal or a disk that stalls must hold up the workers that write to it, but
not the event loop, which sends the heartbeats.
"""

from __future__ import annotations

import os
import re
import select
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import quote

from rendezvous.terminal import harmless

STDOUT, STDERR = 1, 2

_READ_BYTES = _LINE_BYTES_MAX = 64 * 1024
_TAIL_BYTES, _TAIL_LINES = 8192, 20
_FOLDER_NAME_LENGTH_MAX = 200
_BACKLOG_READS_MAX = 16
_LOOK_AGAIN_SECONDS = 0.5
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Console:
    """The agent's stdout and stderr, written a whole line at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # one for both, which are often the same file
        self._messages: SimpleQueue[bytes] = SimpleQueue()
        self.copiers: set[threading.Thread] = set()
        self._speaker = threading.Thread(target=self._speak, name="rdzv-console", daemon=True)
        self._speaker.start()

    def say(self, text: str) -> None:
        """Returns at once. The text may come from another host, so it gets no control over the terminal."""
        self._messages.put(f"rdzv: {harmless(text)}\n".encode(errors="backslashreplace"))

    def write(self, descriptor: int, data: bytes) -> None:
        with self._lock, suppress(OSError):  # the reader of our output may go; the job need not
            _write_all(descriptor, data)

    def close(self, patience: float | None) -> None:
        """Wait until all output is out, or each part of it for `patience` seconds."""
        self._messages.put(b"")
        for thread in (*self.copiers, self._speaker):
            thread.join(patience)

    def _speak(self) -> None:
        while message := self._messages.get():
            self.write(STDERR, message)


class Stream:
    """A pipe from one worker, copied to `sink`."""

    def __init__(self, console: Console, sink: Callable[[bytes], None]) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._console = console
        self._sink = sink
        self._reading = threading.Lock()
        self._backlog: deque[bytes] = deque()  # read, and not yet given to the sink
        self._tail = b""
        self._ended = self._finishing = False
        self.drained: Future[None] = Future()
        self.drained.set_running_or_notify_cancel()
        copier = threading.Thread(target=self._copy, name="rdzv-output", daemon=True)
        console.copiers.add(copier)
        copier.start()

    def last_lines(self) -> list[str]:
        return last_lines_of(self.tail())

    def tail(self) -> str:
        """Up to the last byte written, however far behind the sink is."""
        for _ in range(_BACKLOG_READS_MAX):
            if not self._read():
                break
        return self._tail.decode(errors="replace")

    def finish(self) -> None:
        """The workers are gone. Stop once the pipe is empty, even if one has handed its end to a stranger."""
        self._finishing = True

    def _read(self) -> bool:
        with self._reading, suppress(BlockingIOError):
            if not self._ended and (data := os.read(self._reader, _READ_BYTES)):
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                self._backlog.append(data)
                return True
            self._ended = True
        return False

    def _copy(self) -> None:
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        while True:
            finishing = self._finishing
            if not self._backlog:
                self._read()
            if self._backlog:
                self._sink(self._backlog.popleft())
            elif self._ended or finishing:
                break
            else:
                poller.poll(1000 * _LOOK_AGAIN_SECONDS)
        with self._reading:
            self._ended = True
            os.close(self._reader)
        self._sink(b"")
        self._console.copiers.discard(threading.current_thread())
        self.drained.set_result(None)


class PrefixedLines:
    """A sink that puts a worker's rank before each line. A progress bar's carriage return ends a line too."""

    def __init__(self, console: Console, descriptor: int, rank: int) -> None:
        self._console = console
        self._descriptor = descriptor
        self._prefix = b"[%d] " % rank
        self._unfinished = b""

    def __call__(self, data: bytes) -> None:
        text = self._unfinished + data
        if (text and not data) or (len(text) > _LINE_BYTES_MAX and b"\n" not in text and b"\r" not in text[:-1]):
            text += b"\n"
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1  # a last \r may be half of \r\n
        self._unfinished = text[end:]
        if end:
            self._console.write(self._descriptor, b"".join(self._prefix + line for line in _LINE.findall(text[:end])))


class LogFile:
    """A sink that appends to a file. If that fails, it says so once and falls back on the console."""

    def __init__(self, path: Path, console: Console, fallback: Callable[[bytes], None]) -> None:
        self._path = path
        self._console = console
        self._fallback = fallback
        self._descriptor: int | None = None
        self._broken = False

    def __call__(self, data: bytes) -> None:
        if not self._broken:
            try:
                self._append(data)
            except OSError as error:
                self._broken = True
                self._console.say(f"cannot write {self._path} ({error.strerror}), so that output follows here")
        if self._broken:
            self._fallback(data)
        if not data and self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)

    def _append(self, data: bytes) -> None:
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        _write_all(self._descriptor, data)


def last_lines_of(output: str) -> list[str]:
    return [line.rstrip() for line in _COLOUR.sub("", output).splitlines() if line.strip()][-_TAIL_LINES:]


def log_folder(log_dir: Path, job: str, generation: int) -> Path:
    """A job's name is text, never a path."""
    folder = re.sub(r"^\.", "%2E", quote(job, safe=" "))[:_FOLDER_NAME_LENGTH_MAX]
    return log_dir / folder / f"generation-{generation}"


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
            select.select([], [descriptor], [])
