"""The agent's stdout and stderr, which it shares with its workers.

All writing happens on threads. A terminal or a disk that stalls must hold up the workers that write to it, but
not the event loop, which sends the heartbeats.
"""

from __future__ import annotations

import os
import select
import threading
from contextlib import suppress
from queue import SimpleQueue

from rendezvous.terminal import harmless

STDOUT, STDERR = 1, 2


class Console:
    def __init__(self) -> None:
        # Two files take no turns with each other, so a stalled stdout cannot silence the agent.
        stderr = _SharedFile()
        self._files = {STDOUT: stderr if _is_one_file() else _SharedFile(), STDERR: stderr}
        self._messages: SimpleQueue[bytes] = SimpleQueue()
        self.copiers: set[threading.Thread] = set()
        self._speaker = threading.Thread(target=self._speak, name="rdzv-console", daemon=True)
        self._speaker.start()

    def say(self, text: str) -> None:
        """Returns at once. The text may come from another host, so it gets no control over the terminal."""
        self._messages.put(f"rdzv: {harmless(text)}\n".encode(errors="backslashreplace"))

    def write(self, descriptor: int, text: bytes, prefix: bytes, writer: object, continues: bool = False) -> None:
        """Put `prefix` before each line. With `continues`, `writer` has shown the start of the first one already."""
        self._files[descriptor].write(descriptor, text, prefix, writer, continues)

    def close(self, patience: float | None) -> None:
        """Wait until all output is out, or each part of it for `patience` seconds."""
        self._messages.put(b"")
        for thread in (*self.copiers, self._speaker):
            thread.join(patience)

    def _speak(self) -> None:
        while message := self._messages.get():
            self.write(STDERR, message, b"", self)


class _SharedFile:
    """A file on which no line holds the text of two writers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_writer: object = None
        self._is_mid_line = False

    def write(self, descriptor: int, text: bytes, prefix: bytes, writer: object, continues: bool) -> None:
        first, *others = text.splitlines(keepends=True)
        with self._lock, suppress(OSError):  # The reader of our output may go, but the job need not.
            if not (continues and writer is self._last_writer):
                is_ended_already = continues and first in (b"\n", b"\r\n")
                first = b"\n" * self._is_mid_line + (b"" if is_ended_already else prefix + first)
            self._last_writer, self._is_mid_line = writer, not text.endswith((b"\n", b"\r"))
            write_all(descriptor, prefix.join([first, *others]))


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([], [descriptor], [])


def _is_one_file() -> bool:
    try:
        return os.path.sameopenfile(STDOUT, STDERR)
    except OSError:  # One of them is closed.
        return False
