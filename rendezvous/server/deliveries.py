"""Hands a batch's replies to their connections. A fan-out to a large job goes a slice a turn, so others are served."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, islice

from rendezvous.core.batch import Replies
from rendezvous.server.peer import PeerConnection

_WRITES_A_TURN = 512  # more than are read, so that the last to hear are not long held up by the first


class Deliveries:
    """A connection's replies keep their order. No more than one batch's are ever put off, which bounds their memory."""

    def __init__(self, connections: Mapping[int, PeerConnection], job_of: Callable[[int], str]) -> None:
        self._connections = connections
        self._job_of = job_of
        self._put_off: dict[int, Replies] = {}
        self._slice_scheduled = False

    def send(self, sends: dict[int, Replies]) -> None:
        if self._put_off:
            self.catch_up(sends)
        if len(sends) <= _WRITES_A_TURN:
            self._write(sends.items())
            return
        for _, run in groupby(sends, self._job_of):
            numbers = list(run)
            of_one_job = zip(numbers, map(sends.__getitem__, numbers), strict=True)
            if len(numbers) <= _WRITES_A_TURN:
                self._write(of_one_job)
            else:
                self._put_off.update(of_one_job)
        if not self._slice_scheduled:
            self._write_slice()

    def catch_up(self, numbers: Iterable[int]) -> None:
        """Write now what was put off for these connections."""
        put_off = self._put_off
        self._write([(number, put_off.pop(number)) for number in numbers if number in put_off])

    def _write_slice(self) -> None:
        self._slice_scheduled = len(self._put_off) > _WRITES_A_TURN
        if self._slice_scheduled:
            asyncio.get_running_loop().call_soon(self._write_slice)
        self.catch_up(list(islice(self._put_off, _WRITES_A_TURN)))

    def _write(self, sends: Iterable[tuple[int, Replies]]) -> None:
        connections = self._connections
        for number, replies in sends:
            if number in connections:
                connections[number].send(replies)
