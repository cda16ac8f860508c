"""Hands a batch's replies to their connections.

Writing to all members of a large job takes many milliseconds. So that goes in slices, one for each turn of the event
loop, and other jobs are served in between.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from itertools import islice, takewhile

from rendezvous.core.base.context import Batch, Replies
from rendezvous.server.peer import Peer

_WRITES_A_TURN = 512  # twice as many as are read, so that the first members' next requests do not delay the last
_HOLD_SECONDS = 1.0  # a client waits for at least five
_TTL_SECONDS_MIN = 6 * _HOLD_SECONDS  # it sends no heartbeat until it is welcomed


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


class HeldWelcomes:
    """A joining member gets its welcome in one write with its ranks, since a write is most of a greeting's cost."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[float, Replies]] = {}  # by connection, with the time when each is due, oldest first
        self._next_due = 0.0

    def rearrange(self, batch: Batch, now: float) -> None:
        """Take out of the batch the welcomes that can wait, and put in those that can wait no longer."""
        sends, held = batch.sends, self._held
        for number in sends.keys() & held.keys():
            sends[number][:0] = held.pop(number)[1]
        if now >= self._next_due:
            for number in list(takewhile(lambda number: held[number][0] <= now, held)):
                sends[number] = held.pop(number)[1]
            self._next_due = next((due for due, _ in held.values()), now + _HOLD_SECONDS)
        due = now + _HOLD_SECONDS
        for number, ttl in batch.first_joins.items():
            if ttl >= _TTL_SECONDS_MIN and number in sends and sends[number][-1][1].kind == "welcome":
                held[number] = due, sends.pop(number)
