"""Hands a batch's replies to their connections. A fan-out to a large job goes a slice a turn, so others are served."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from itertools import islice

from rendezvous.core.batch import Replies
from rendezvous.server.peer import PeerConnection

_WRITES_A_TURN = 512  # twice as many as are read, so that the last to hear are not long held up by the first


class Deliveries:
    """A connection's replies keep their order. No more than one batch's are ever put off, which bounds their memory."""

    def __init__(self, connections: Mapping[int, PeerConnection]) -> None:
        self._connections = connections
        self._put_off: dict[int, Replies] = {}
        self._slice_scheduled = False

    def send(self, sends: dict[int, Replies]) -> None:
        self.catch_up(sends)
        if len(sends) <= _WRITES_A_TURN:
            self._write(sends.items())
            return
        self._put_off.update(sends)
        # Replies to others of the same turn lie before or after the fan-out, so the first slice is the two ends.
        self._write_slice([*islice(sends, _WRITES_A_TURN // 2), *islice(reversed(sends), _WRITES_A_TURN // 2)])

    def catch_up(self, numbers: Iterable[int]) -> None:
        """Write now what was put off for these connections."""
        if self._put_off:
            self._write_slice(list(filter(self._put_off.__contains__, numbers)))

    def _take_turn(self) -> None:
        self._slice_scheduled = False
        self._write_slice(list(islice(self._put_off, _WRITES_A_TURN)))

    def _write_slice(self, numbers: list[int]) -> None:
        if len(self._put_off) > len(numbers) and not self._slice_scheduled:
            self._slice_scheduled = True
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._write(zip(numbers, list(map(self._put_off.pop, numbers)), strict=True))

    def _write(self, sends: Iterable[tuple[int, Replies]]) -> None:
        connections = self._connections
        for number, replies in sends:
            if number in connections:
                connections[number].send(replies)
