"""An index of the keys that requests wait for, where a request names more than one.

When each of n members waits for the key of every other, the server must not hold n² strings, and the write that
releases them all must not look at n² keys.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from itertools import chain, filterfalse

from rendezvous.core.base.limits import ENTRY_BYTES, Account

_REFERENCE_BYTES = 16  # a wait may keep its keys both sorted and as they were given


class WaitedKeys:
    """One copy of each key, however many waits name it, and whether the store has it."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._copies: dict[str, str] = {}
        self._absent: dict[str, None] = {}
        self._held: dict[object, list[str]] = {}
        self._references = 0
        self.version = 0  # rises whenever a key is named, written or deleted
        self.written_at: dict[str, int] = {}  # the version of the last write, for every key that is named

    def hold(self, wait: object, keys: Sequence[str], overhead: int, present: Container[str]) -> Sequence[str]:
        """Returns the keys to keep. It charges for them and the wait's `overhead` at once, or raises."""
        if len(keys) == 1:
            self._account.charge(overhead + len(keys[0]))
            return keys
        new = dict.fromkeys(filterfalse(self._copies.__contains__, keys), 0)
        self._account.charge(overhead + _REFERENCE_BYTES * len(keys) + _weight(list(new)))
        self.written_at.update(new)
        self._absent.update(dict.fromkeys(filterfalse(present.__contains__, new)))
        self.version += 1
        self._references += len(keys)
        copies = list(map(self._copies.setdefault, keys, keys))
        self._held[wait] = sorted(copies)
        return copies

    def release(self, wait: object, keys: Sequence[str], overhead: int) -> None:
        if len(keys) == 1:
            self._account.adjust(-overhead - len(keys[0]))
            return
        del self._held[wait]
        self._references -= len(keys)
        self._account.adjust(-overhead - _REFERENCE_BYTES * len(keys))
        if len(self._copies) > 2 * self._references:  # only then, so that a release costs no pass over its keys
            unused = list(self._copies.keys() - chain.from_iterable(self._held.values()))
            self._account.adjust(-_weight(unused))
            for key in unused:
                del self._copies[key], self.written_at[key]
                self._absent.pop(key, None)

    def absent_among(self, wait: object) -> Iterator[str]:
        """Searches the shorter of the two lists, from its end, since keys are often set in order."""
        keys = self._held[wait]
        if len(keys) < len(self._absent) // 2:
            return filter(self._absent.__contains__, reversed(keys))
        return (key for key in reversed(self._absent) if keys[bisect_left(keys, key, hi=len(keys) - 1)] == key)

    def note(self, key: str, *, is_written: bool, is_present: bool) -> None:
        """For a key in `written_at`. A push to a queue counts as a write, but does not make the key present."""
        self.version += 1
        if is_written:
            self.written_at[key] = self.version
        if is_present:
            self._absent.pop(key, None)
        else:
            self._absent[key] = None


def _weight(keys: list[str]) -> int:
    return ENTRY_BYTES * len(keys) + sum(map(len, keys))
