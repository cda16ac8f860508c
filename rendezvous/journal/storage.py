"""The interface of a journal's storage: a sorted map with one writer at a time."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn, Protocol

FORMAT_VERSION = 3  # each has only added kinds of row and last fields, so an older state is upgraded at its first write

Piece = tuple[str, bytes]


class BadState(Exception):
    """The server must not go on with this storage. The message is one line that says why, and what to do."""


class StorageLost(Exception):
    """For now, this server cannot or must not write. The message completes "the server is not active: ..."."""


class StorageFull(StorageLost):
    """There was no room for a write."""


class Storage(Protocol):
    """Between `acquire` and `release`, every call but `hold` raises `StorageLost` if another server has taken over."""

    name: str  # for messages
    shared: bool  # whether another server may take over while this one runs

    async def acquire(self, on_standby: Callable[[str], None]) -> None:
        """Become the only writer. While another server is the writer, wait and call `on_standby`."""

    async def hold(self) -> NoReturn:
        """Stay the writer, and raise `StorageLost` when that ends."""

    async def release(self) -> None: ...

    async def close(self) -> None: ...

    def read(self, before: str) -> AsyncIterator[Piece]:
        """The pieces with keys below `before`, in order."""

    async def write(self, pieces: Sequence[Piece]) -> None:
        """Make the pieces durable, in order. With none, only confirm that this server is still the writer."""

    async def delete(self, start: str, before: str) -> None:
        """Delete a range of keys atomically, and free its space."""


def check_format(version: int, name: str) -> None:
    if version > FORMAT_VERSION:
        raise BadState(
            f"{name} has format version {version}, and this server knows only up to {FORMAT_VERSION}: "
            "run the newer rdzv that wrote it. It was left as it is"
        )


def damaged(name: str, finding: str) -> BadState:
    return BadState(f"{name} is damaged: {finding}. It was left as it is: restore a backup, or start with an empty one")
