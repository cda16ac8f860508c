"""The accounts that hold memory within the limits."""

from __future__ import annotations

import sys

from rendezvous.core.base.limits import past_limit

ENTRY_BYTES = 200  # what Python spends on keeping any one thing, beside its content


class Account:
    """Bytes held by a generation, a job or the server. A charge counts for every account above it too.

    A limit must not stop the work that would free memory, nor the work of another job. So an account may hold its
    `reserve` however full those above it are, and its charges are judged as if the bytes in `ignoring` were free.
    """

    __slots__ = ("_chain", "_ignoring", "_limit", "_owner", "_setting", "reserve", "used")

    def __init__(
        self,
        parent: Account | None,
        owner: str = "",
        setting: str = "",
        limit: int = sys.maxsize,
        *,
        reserve: int = 0,
        ignoring: Account | None = None,
    ) -> None:
        self.used = 0
        self.reserve = reserve
        self._ignoring = ignoring
        self._owner = owner
        self._setting = setting
        self._limit = limit
        self._chain: tuple[Account, ...] = parent._chain if parent else ()
        self._chain += (self,)

    def charge(self, size: int) -> None:
        """Add `size`, which may be negative, or raise and change nothing."""
        for account in self._chain:
            if account.used + size > account._limit and size > 0:
                self.check_room(size)
        for account in self._chain:
            account.used += size

    def check_room(self, size: int) -> None:
        if self.used + size <= self.reserve:
            return
        ignored = 0 if self._ignoring is None else self._ignoring.used
        for account in reversed(self._chain):
            if account.used + size - ignored > account._limit:
                fact = f"{account._owner} would hold {account.used + size} bytes"
                raise past_limit(account._setting, account._limit, fact)

    def adjust(self, size: int) -> None:
        """Add `size` whatever the limits, for memory that is freed or cannot be refused any more."""
        for account in self._chain:
            account.used += size

    def clear(self) -> None:
        self.adjust(-self.used)
