"""Where the bytes of a worker's stream can go. Each sink is used by one thread."""

from __future__ import annotations

import errno
import math
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from rdzv.protocol.messages import TOKEN_LENGTH_MAX
from rdzv.session.masking import masked
from rendezvous.agent.console import Console, write_all
from rendezvous.agent.private_files import PrivatePath

_LINE_BYTES_MAX = 64 * 1024
_BUFFER_BYTES_MAX = 16 * 1024 * 1024
_BUFFER_SECONDS_MAX = 2.0  # This bounds the wait for a line that grows with no pause.


class Sink:
    """It passes everything to each of some others, or with none drops it.

    `write` raises `BrokenPipeError` if the worker is to find its stream closed.
    """

    def __init__(self, *sinks: Sink) -> None:
        self._sinks = sinks

    def write(self, data: bytes) -> None:
        for sink in self._sinks:
            sink.write(data)

    def flush(self) -> None:
        for sink in self._sinks:
            sink.flush()

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()


class MatchingLines(Sink):
    """A sink that passes on the lines which hold any of the `wanted`, each after a prefix."""

    def __init__(self, wanted: Iterable[str], prefix: bytes, sink: Sink) -> None:
        super().__init__(sink)
        self._wanted = list(map(os.fsencode, wanted))
        self._prefix = prefix
        self._unended = b""

    def write(self, data: bytes) -> None:
        *lines, unended = re.split(rb"[\r\n]", self._unended + data)
        self._unended = unended[-_LINE_BYTES_MAX:]
        super().write(
            b"".join(b"%b%b\n" % (self._prefix, line) for line in lines if any(each in line for each in self._wanted))
        )

    def close(self) -> None:
        self.write(b"\n")
        super().close()


class Unchanged(Sink):
    """A sink that writes to the console as the worker itself would have."""

    def __init__(self, console: Console, descriptor: int) -> None:
        super().__init__()
        self._file, self._descriptor = console.files[descriptor], descriptor

    def write(self, data: bytes) -> None:
        try:
            self._file.pass_on(self._descriptor, data)
        except OSError as error:  # A full disk must not end a worker that only logs.
            if error.errno in (errno.EPIPE, errno.EIO):
                raise BrokenPipeError from None


class PrefixedLines(Sink):
    """A sink that puts a prefix before each line. A progress bar's carriage return ends a line too."""

    def __init__(self, console: Console, descriptor: int, prefix: bytes) -> None:
        self._file, self._descriptor = console.files[descriptor], descriptor
        self._prefix = prefix
        self._buffer = bytearray()
        self._flush_at = math.inf
        self._last_byte = b"\n"

    def write(self, data: bytes) -> None:
        # A last \r is kept back, since it may be half of \r\n.
        if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
            self._buffer += data[:end]
            self.flush()
        self._buffer += data[end:]
        if self._buffer:
            self._flush_at = min(self._flush_at, time.monotonic() + _BUFFER_SECONDS_MAX)
        if time.monotonic() >= self._flush_at or len(self._buffer) > _BUFFER_BYTES_MAX:
            self.flush()

    def flush(self) -> None:
        if text := bytes(self._buffer):
            continues = text.startswith(b"\n") if self._last_byte == b"\r" else self._last_byte != b"\n"
            self._file.write(self._descriptor, text, self._prefix, self, continues)
            self._buffer.clear()
            self._flush_at, self._last_byte = math.inf, text[-1:]

    def close(self) -> None:
        if self._buffer or self._last_byte != b"\n":
            self.write(b"\n")


class LogFile(Sink):
    """A sink that appends to a file, with no tokens. If that fails, it says so once and falls back on the console."""

    def __init__(self, path: PrivatePath, console: Console, fallback: Sink) -> None:
        super().__init__(fallback)
        self._path = path
        self._console = console
        self._file: BinaryIO | None = None
        self._broken = False
        self._last_word = b""  # It is kept back, since it may be the start of a token.

    def write(self, data: bytes) -> None:
        data = self._last_word + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r"), data.rfind(b" ")) + 1
        end = end if len(data) - end <= 2 * TOKEN_LENGTH_MAX else len(data)
        self._last_word = data[end:]
        self._write(data[:end])

    def flush(self) -> None:
        if word := self._last_word:
            self._last_word = b""
            self._write(word)
        super().flush()

    def _write(self, data: bytes) -> None:
        if not self._broken:
            try:
                self._append(data)
            except OSError as error:
                self._broken = True
                self._console.say(f"cannot write {self._path} ({error.strerror}), so that output follows here")
        if self._broken and data:
            super().write(data)

    def close(self) -> None:
        self._write(self._last_word)  # A worker that wrote nothing gets an empty file.
        super().close()
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _append(self, data: bytes) -> None:
        self._file = self._file or self._path.open_to_append()
        write_all(self._file.fileno(), masked(data.decode(errors="surrogateescape")).encode(errors="surrogateescape"))
