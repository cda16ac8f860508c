"""Carries workers' output through the agent, which keeps the end of it for `rdzv logs` and for a failure's cause."""

from __future__ import annotations

import fcntl
import math
import os
import selectors
import subprocess
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from rendezvous.agent.private_files import PrivatePath
from rendezvous.agent.watch.last_words import DUMP_START, TAIL_BYTES
from rendezvous.agent.workers.kept_output import Tail
from rendezvous.agent.workers.sinks import Sink

_READ_BYTES = 64 * 1024
_TERMINAL_READ_BYTES = 4095  # A terminal gives no more at once, wherever that cuts a line.
_READS_MAX = 16
_WAITING_BYTES_MAX = 64 * 2**20  # of workers that have ended
_DUMP_START, _DUMP_BYTES_KEPT = DUMP_START.encode(), 2048
_PAUSE_SECONDS = 0.25  # A worker that stops this long within a line has shown a prompt or a progress bar.
_KEEP_COPYING = "import os\nwhile data := os.read(0, 65536):\n while data: data = data[os.write(1, data):]"


class Stream:
    """A channel from one worker to `sink`. `home` is the file, or the agent's descriptor, that it stands for, if any.

    It is a terminal if that is one, and else a pipe.
    """

    def __init__(self, sink: Sink, home: PrivatePath | int | None, copier: Copier, kept: Tail) -> None:
        self._terminal = home if isinstance(home, int) and os.isatty(home) else None
        self.reader, self.writer = os.pipe() if self._terminal is None else _open_terminal(self._terminal)
        self._modes = None if self._terminal is None else termios.tcgetattr(self.reader)
        os.set_blocking(self.reader, False)
        self._sink, self._home, self._copier, self._kept = sink, home, copier, kept
        self._reading = threading.Lock()
        self._backlog: deque[bytes] = deque()  # read, and not yet given to the sink
        self._tail = self._start_of_dump = b""
        self.written_at = -math.inf
        self._ended = self._is_finishing = self._has_heirs = False
        self.drained: Future[None] = Future()
        self.drained.set_running_or_notify_cancel()
        self._follow_terminal()
        copier.add(self)

    def tail(self) -> bytes:
        """The end of what the worker has written, including what the sink has not had yet."""
        self._read_all()
        self._copier.wake()
        is_pushed_out = self._start_of_dump and _DUMP_START not in self._tail
        return self._start_of_dump + b"\n[...]\n" + self._tail if is_pushed_out else self._tail

    def finish(self, has_heirs: bool) -> None:
        """Stops copying once the channel is empty. With `has_heirs`, processes that still hold it can go on writing."""
        self._read_all()
        self._kept.end()
        if not has_heirs:  # The copier may be waiting for a reader, for any number of generations.
            self._close_reader()
        self._has_heirs, self._is_finishing = has_heirs, True
        self._copier.finished(self)

    @property
    def waiting_bytes(self) -> int:
        return self._is_finishing * (TAIL_BYTES + sum(map(len, self._backlog.copy())))

    # On the copier's thread

    def copy(self) -> None:
        for _ in range(_READS_MAX):
            if self._read() < _TERMINAL_READ_BYTES:
                break
        self._write_backlog()

    def tend(self) -> bool:
        """Returns whether it is time to close."""
        if is_finishing := self._is_finishing:
            self._read_all()
        self._write_backlog()
        if time.monotonic() - self.written_at >= _PAUSE_SECONDS:
            self._sink.flush()
        self._follow_terminal()
        return self._ended or is_finishing

    def close(self) -> None:
        with self._reading:
            is_held, self._ended = not self._ended, True
        self._write_backlog()
        self._sink.close()
        if is_held and self._has_heirs:
            self._hand_over()
        self._close_reader()
        self.drained.set_result(None)

    def _close_reader(self) -> None:
        with self._reading:
            if self.reader >= 0:
                self._copier.unwatch(self)
                os.close(self.reader)
                self.reader, self._ended = -1, True

    def _read_all(self) -> None:
        for _ in range(_READS_MAX):
            if not self._read():
                break

    def _read(self) -> int:
        with self._reading:
            try:
                data = b"" if self._ended else os.read(self.reader, _READ_BYTES)
            except BlockingIOError:
                return 0
            except OSError:  # That is how a terminal ends.
                data = b""
            if data:
                self._keep(self._tail + data)
                self.written_at = time.monotonic()
                self._backlog.append(data)
                self._kept.add(id(self), data)
            self._ended = not data
            return len(data)

    def _keep(self, text: bytes) -> None:
        """The reason for a crash comes before its dump, so that is kept for as long as the dump goes on."""
        if (at := text.rfind(_DUMP_START)) >= 0:  # The first read that shows it has the most of what came before.
            before = self._start_of_dump.rpartition(_DUMP_START)[0] if _DUMP_START in self._tail else b""
            self._start_of_dump = (before or text[:at][-TAIL_BYTES // 2 :]) + text[at : at + _DUMP_BYTES_KEPT]
        self._tail = text[-TAIL_BYTES:]
        if self._start_of_dump and b'\n  File "' not in self._tail:
            self._start_of_dump = b""

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                self._sink.write(self._backlog.popleft())
        except BrokenPipeError:
            with self._reading:
                self._ended = True
                self._backlog.clear()

    def _follow_terminal(self) -> None:
        """The size comes from the real one. Modes go to it, since curses sets those of the keyboard through stdout."""
        if self._terminal is not None:
            with self._reading, suppress(OSError, ValueError, termios.error):
                if (modes := termios.tcgetattr(self.reader)) != self._modes:
                    self._modes, real = modes, termios.tcgetattr(self._terminal)
                    termios.tcsetattr(self._terminal, termios.TCSANOW, [modes[0], real[1], *modes[2:]])
                fcntl.ioctl(self.reader, termios.TIOCSWINSZ, fcntl.ioctl(self._terminal, termios.TIOCGWINSZ, bytes(8)))

    def _hand_over(self) -> None:
        """To a process that outlives the agent, since a write to a channel with no reader would end the writer."""
        os.set_blocking(self.reader, True)
        with suppress(OSError), ExitStack() as stack:
            home = subprocess.DEVNULL if self._home is None else self._home
            home = home if isinstance(home, int) else stack.enter_context(home.open_to_append()).fileno()
            command = [sys.executable, "-ISc", _KEEP_COPYING]
            subprocess.Popen(command, stdin=self.reader, stdout=home, stderr=subprocess.DEVNULL, start_new_session=True)


class Copier:
    """One thread for all the streams with one destination, so that their output keeps its order as far as it can."""

    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._streams: dict[Stream, None] = {}
        self._is_closing = self._has_dropped = False
        with ExitStack() as on_failure:
            self._bell, self._rope = os.pipe()
            on_failure.callback(os.close, self._bell)
            on_failure.callback(os.close, self._rope)
            os.set_blocking(self._rope, False)
            self._selector = on_failure.enter_context(selectors.DefaultSelector())
            self._selector.register(self._bell, selectors.EVENT_READ)
            self._thread = threading.Thread(target=self._run, name="rdzv-output", daemon=True)
            self._thread.start()
            on_failure.pop_all()

    def add(self, stream: Stream) -> None:
        self._streams[stream] = None
        self._selector.register(stream.reader, selectors.EVENT_READ, stream)
        self.wake()

    def unwatch(self, stream: Stream) -> None:
        self._selector.unregister(stream.reader)

    def finished(self, stream: Stream) -> None:
        if stream.reader < 0 and sum(each.waiting_bytes for each in self._streams.copy()) > _WAITING_BYTES_MAX:
            self._streams.pop(stream, None)
            if not self._has_dropped:
                self._has_dropped = True
                self._say("nothing reads the workers' output, so that of further generations is dropped until it does")
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._rope, b" ")

    def close(self, seconds: float | None) -> None:
        """Waits for its streams to end."""
        self._is_closing = True
        self.wake()
        self._thread.join(seconds)

    def _run(self) -> None:
        while self._streams or not self._is_closing:
            for key, _ in self._selector.select(_PAUSE_SECONDS if self._streams else None):
                if key.data is None:
                    os.read(self._bell, _READ_BYTES)
                else:
                    key.data.copy()
            for stream in self._streams.copy():
                if stream.tend():
                    stream.close()
                    self._streams.pop(stream, None)


def _open_terminal(real: int) -> tuple[int, int]:
    """It changes no byte: the real terminal does that."""
    reader, writer = os.openpty()
    settings = termios.tcgetattr(real)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, settings)
    return reader, writer
