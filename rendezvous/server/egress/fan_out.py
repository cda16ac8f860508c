"""Hands a batch's replies to their connections.

Writing to all members of a large job takes many milliseconds. So that goes in slices, one for each turn of the event
loop, and other jobs are served in between.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from itertools import islice

from rendezvous.core.base.batch import Replies
from rendezvous.server.peer import Peer

_WRITES_A_TURN = 512  # twice as many as are read, so that the first members' next requests do not delay the last


class FanOut:
    """A connection's replies keep their order. At most one batch's are deferred for each, which bounds memory."""

    def __init__(self, connections: Mapping[int, Peer]) -> None:
        self._connections = connections
        self._deferred: dict[int, Replies] = {}
        self._slice_scheduled = False

    def send(self, sends: dict[int, Replies]) -> None:
        self.flush(sends)
        if len(sends) <= _WRITES_A_TURN:
            self._write(sends.items())
            return
        self._deferred.update(sends)
        # Other jobs' replies come before or after the fan-out in the batch, so the first slice takes both ends.
        self._write_slice([*islice(sends, _WRITES_A_TURN // 2), *islice(reversed(sends), _WRITES_A_TURN // 2)])

    def flush(self, numbers: Iterable[int]) -> None:
        """Write now what was deferred for these connections."""
        if self._deferred:
            self._write_slice(list(filter(self._deferred.__contains__, numbers)))

    def _take_turn(self) -> None:
        self._slice_scheduled = False
        self._write_slice(list(islice(self._deferred, _WRITES_A_TURN)))

    def _write_slice(self, numbers: list[int]) -> None:
        if len(self._deferred) > len(numbers) and not self._slice_scheduled:
            self._slice_scheduled = True
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._write(zip(numbers, list(map(self._deferred.pop, numbers)), strict=True))

    def _write(self, sends: Iterable[tuple[int, Replies]]) -> None:
        connections = self._connections
        for number, replies in sends:
            if number in connections:
                connections[number].send(replies)
