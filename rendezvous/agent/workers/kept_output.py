"""The end of each worker's output, for `rdzv logs`. It is kept as it was read, and made into lines only on demand."""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from rdzv.aio.timeouts import within
from rdzv.protocol.messages import LOG_LINE_LENGTH_MAX, LogQuery
from rdzv.protocol.ranges import in_ranges
from rdzv.session.arguments import clipped
from rendezvous.core.base.folding import Folding, Line

_WORKER_BYTES, _OLD_WORKER_BYTES, _PIECE_BYTES = 2**18, 2**15, 64
_GENERATIONS_KEPT, _READERS_KEPT = 10, 32
_ANSWER_LENGTH_MAX, _SAVED_LINES = 2**18, 1000
_FOLLOWED_SECONDS = 1.5
_STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Piece(NamedTuple):
    serial: int
    at: float
    stream: object
    data: bytes


class Tail:
    """Of one worker's two streams. Any thread may add to it."""

    def __init__(self, lock: threading.Lock, serials: Iterator[int]) -> None:
        self._lock, self._serials = lock, serials
        self.pieces: deque[_Piece] = deque()
        self.bytes_max, self._size = _WORKER_BYTES, 0
        self.cut: dict[object, bool] = {}  # by stream, whether its first line has lost its start
        self.dropped_up_to = -1

    def add(self, stream: object, data: bytes) -> None:
        with self._lock:
            self.pieces.append(_Piece(next(self._serials), time.time(), stream, data))
            self._size += _PIECE_BYTES + len(data)
            while self._size > self.bytes_max and len(self.pieces) > 1:
                self.dropped_up_to, _, its_stream, dropped = self.pieces.popleft()
                self._size -= _PIECE_BYTES + len(dropped)
                self.cut[its_stream] = not dropped.endswith(b"\n")

    def end(self) -> None:
        """Its worker has gone, so a line that is open is whole."""
        with self._lock:
            last = {each.stream: each.data for each in self.pieces}
        for stream in (stream for stream, data in last.items() if not data.endswith(b"\n")):
            self.add(stream, b"\n")

    def lines(self, after: int, until: int, with_open: bool) -> list[tuple[float, bytes]]:
        """Those that were ended by a piece in that span."""
        with self._lock:
            pieces, is_cut = [each for each in self.pieces if each.serial < until], dict(self.cut)
        if not pieces or pieces[-1].serial <= after:
            return []
        found, unended = [], dict[object, tuple[float, bytes]]()
        for serial, at, stream, data in pieces:
            *whole, rest = (unended.get(stream, (0, b""))[1] + data).split(b"\n")
            unended[stream] = at, rest[rest.rfind(b"\r", 0, -1) + 1 :]  # A progress bar overwrites itself.
            if whole and is_cut.pop(stream, False) and b"\r" not in whole[0]:
                del whole[0]  # Half of a token would not be masked.
            found += [(at, each) for each in whole] if serial > after else []
        is_shown = (with_open and line.strip() and not is_cut.get(stream) for stream, (_, line) in unended.items())
        return found + [each for each, shown in zip(unended.values(), is_shown, strict=True) if shown]


class KeptOutput:
    def __init__(self) -> None:
        self._lock, self._serials = threading.Lock(), count()
        self._tails: dict[int, dict[int, Tail]] = {}  # by generation and rank
        self._read_up_to: dict[str, int] = {}  # by reader
        self._followed_at = 0.0
        self.note = ""  # on what is never kept
        self._is_asked = asyncio.Event()

    def tail_for(self, generation: int, rank: int) -> Tail:
        if generation not in self._tails:
            for number, tails in list(self._tails.items()):
                for tail in tails.values() if number < max(self._tails) else ():
                    tail.bytes_max = _OLD_WORKER_BYTES
                    tail.add(None, b"")
            self._tails = dict([*self._tails.items(), (generation, {})][-_GENERATIONS_KEPT:])
        return self._tails[generation].setdefault(rank, Tail(self._lock, self._serials))

    def answer(self, query: LogQuery) -> tuple[list[Line], str]:
        """With a note on what is missing, if any is."""
        after = -1 if query.reader is None else self._read_up_to.pop(query.reader, -1)
        with self._lock:
            until = next(self._serials)
        if query.reader is not None:
            self._read_up_to = dict([*self._read_up_to.items(), (query.reader, until)][-_READERS_KEPT:])
            self._followed_at = time.monotonic()
            self._is_asked.set()
        folding, has_lost = Folding(), False
        for generation, rank, tail in self._chosen(query):
            lines = tail.lines(after, until, with_open=query.reader is None)
            has_lost |= 0 <= after < tail.dropped_up_to or (after >= 0 and len(lines) > query.lines)
            folding.add(Line(generation, _text(data, rank), (rank, rank + 1), at) for at, data in lines[-query.lines :])
        found = _bounded(folding.last(query.lines))
        has_lost |= after >= 0 and len(found) < len(folding)
        return found, "writes more than can be followed, so lines are missing" if has_lost else self.note

    def latest(self) -> list[Line]:
        return self.answer(LogQuery(0, None, lines=_SAVED_LINES))[0]

    async def wait_for_followers(self) -> None:
        """Before the agent goes, since the last lines matter most."""
        if time.monotonic() < self._followed_at + _FOLLOWED_SECONDS:
            self._is_asked.clear()
            with suppress(TimeoutError):
                await within(_FOLLOWED_SECONDS, self._is_asked.wait())
            self._followed_at = 0

    def _chosen(self, query: LogQuery) -> Iterator[tuple[int, int, Tail]]:
        for generation, tails in self._tails.items():
            if query.first_generation <= generation <= (query.last_generation or generation):
                ranks = (rank for rank in tails if query.ranks is None or in_ranges(rank, query.ranks))
                yield from ((generation, rank, tails[rank]) for rank in ranks)


def _text(data: bytes, rank: int) -> str:
    """PyTorch's own prefix would keep equal tracebacks apart."""
    shown = data.rstrip(b"\r").rpartition(b"\r")[2][: 4 * LOG_LINE_LENGTH_MAX].decode(errors="replace")
    return clipped(re.sub(rf"^\[rank{rank}\]: ?", "", _STYLES.sub("", shown)), LOG_LINE_LENGTH_MAX)


def _bounded(lines: list[Line]) -> list[Line]:
    length = 0
    for place in reversed(range(len(lines))):
        if (length := length + len(lines[place].text)) > _ANSWER_LENGTH_MAX:
            return lines[place + 1 :]
    return lines
