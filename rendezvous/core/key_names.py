"""The keys that waits for several keys name.

When each of n members waits for the key of every other, the server must not hold n² strings.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from rendezvous.core.limits import ENTRY_BYTES, Account

_REFERENCE_BYTES = 8


class KeyNames:
    """One copy of each key, however many waits name it."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._copies: dict[str, str] = {}
        self._held: dict[object, tuple[str, ...]] = {}
        self._references = 0
        self.clock = 0  # counts the waits that have begun
        self.written_at: dict[str, int] = {}  # by that clock. It has every key that is named.

    def hold(self, wait: object, keys: Sequence[str], overhead: int) -> tuple[str, ...]:
        """Returns the keys to keep. It charges for them and the wait's `overhead` at once, or raises."""
        if len(keys) == 1:
            self._account.charge(overhead + len(keys[0]))
            return (keys[0],)
        new = set(keys).difference(self._copies)
        self._account.charge(overhead + _REFERENCE_BYTES * len(keys) + _weight(new))
        self.written_at.update(dict.fromkeys(new, 0))
        self.clock += 1
        self._references += len(keys)
        held = self._held[wait] = tuple(map(self._copies.setdefault, keys, keys))
        return held

    def release(self, wait: object, keys: Sequence[str], overhead: int) -> None:
        if len(keys) == 1:
            self._account.adjust(-overhead - len(keys[0]))
            return
        del self._held[wait]
        self._references -= len(keys)
        self._account.adjust(-overhead - _REFERENCE_BYTES * len(keys))
        if len(self._copies) > 2 * self._references:  # only then, so that a release costs no pass over its keys
            unused = self._copies.keys() - chain.from_iterable(self._held.values())
            self._account.adjust(-_weight(unused))
            for key in unused:
                del self._copies[key], self.written_at[key]


def _weight(keys: set[str]) -> int:
    return ENTRY_BYTES * len(keys) + sum(map(len, keys))
