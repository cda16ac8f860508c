"""Holds back the answer to a greeting, so that a joining member gets it in one write with its ranks if those come soon.

A write costs the server more than all else that it does for a greeting.
"""

from __future__ import annotations

from itertools import takewhile

from rendezvous.core.base.batch import Batch, Replies

_HOLD_SECONDS = 1.0  # a client waits for at least five
_TTL_SECONDS_MIN = 6 * _HOLD_SECONDS  # it sends no heartbeat until it is welcomed


class HeldWelcomes:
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
