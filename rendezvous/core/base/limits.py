"""The limits of a server, the errors that name them, and the accounts that hold memory within them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rdzv.protocol.errors import Error, InvalidRequest, LimitError
from rdzv.protocol.operations import TooLong, fault_in
from rdzv.protocol.tcpstore import Bounds
from rendezvous.core.base.wording import quote

KIB, MIB, GIB = 2**10, 2**20, 2**30
RESERVED_DESCRIPTORS = 64  # for listeners, files, and connections that are about to be refused
_RESERVE_BYTES_A_MEMBER = 32 * KIB
ENTRY_BYTES = 200  # what Python spends on keeping any one thing, beside its content


@dataclass(frozen=True, slots=True)
class Limits:
    max_key_bytes: int = 8 * KIB
    max_value_bytes: int = 16 * MIB
    max_frame_bytes: int = 64 * MIB
    max_request_keys: int = 131_072
    max_job_members: int = 131_072
    max_job_workers: int = 2_097_152
    max_job_bytes: int = GIB
    max_total_bytes: int = 4 * GIB
    max_sessions: int = 524_288
    max_job_sessions: int = 262_144
    max_job_unsent_bytes: int = 256 * MIB
    idle_job_seconds: float = 24 * 3600.0
    record_seconds: float = 7 * 24 * 3600.0
    max_record_bytes: int = 256 * MIB
    greeting_seconds: float = 10.0
    stall_seconds: float = 60.0
    descriptors: int = 2**31

    @property
    def tcpstore_bounds(self) -> Bounds:
        return Bounds(self.max_key_bytes, self.max_value_bytes, self.max_request_keys, self.max_frame_bytes)

    def check(self, setting: str, amount: int, what: str) -> None:
        limit: int = getattr(self, setting)
        if amount > limit:
            raise past_limit(setting, limit, f"{what} is {amount}")

    def check_keys(self, keys: Sequence[str]) -> None:
        if len(keys) > 1:
            self.check("max_request_keys", len(keys), "the number of keys")
        if keys and 4 * max(map(len, keys)) > self.max_key_bytes:
            longest = max(keys, key=lambda key: len(key.encode()))
            self.check("max_key_bytes", len(longest.encode()), f"the size of key {quote(longest)}")

    def refusal_of(self, operation: str, arguments: list[Any]) -> Error:
        """For arguments that were not accepted. A list that was too long to decode is past a limit, not wrong."""
        if arguments and isinstance(last := arguments[-1], TooLong):
            return past_limit("max_request_keys", self.max_request_keys, f"the number of items is {last.count}")
        return InvalidRequest(str(fault_in(operation, arguments)))

    def reserve_for(self, members: int) -> int:
        """What a running job may hold in each kind of coordination, even when the server is full."""
        return min(_RESERVE_BYTES_A_MEMBER * members, self.max_job_bytes // 16)

    def check_size(self, size: int, what: str) -> None:
        """Refuse at once a job or barrier that could never be complete, since each member needs a session."""
        if size + RESERVED_DESCRIPTORS > self.descriptors:
            raise self.too_few_descriptors(size, f"{what} of {size} members")
        for setting in ("max_job_sessions", "max_sessions"):
            self.check(setting, size, f"the number of sessions that {what} of {size} members needs")

    def too_few_descriptors(self, connections: int, what: str) -> LimitError:
        return LimitError(
            f"{what} needs {connections + RESERVED_DESCRIPTORS} file descriptors on the server, whose limit is "
            f"{self.descriptors}: raise its hard limit (ulimit -Hn, or LimitNOFILE under systemd)"
        )


def past_limit(setting: str, limit: int, fact: str) -> LimitError:
    return LimitError(f"{fact}, past the server's limit of {limit} (--{setting.replace('_', '-')})")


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
