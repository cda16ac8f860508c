"""Collects the changes of one batch, for all writers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rendezvous.core.base.batch import Change, Path, Row


class MarkRow(NamedTuple):
    """For a row whose presence says it all."""

    is_set: bool = True


class ChangeLog:
    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._positions: dict[Path, int] = {}
        self._last_serial = 0

    def put(self, path: Path, row: Row) -> None:
        self._changes.append((path, row))

    def put_latest(self, path: Path, row: Row) -> None:
        """Keeps only a batch's last version of a row that has none below it, since each may be large."""
        if path in self._positions:
            self._changes[self._positions[path]] = (path, None)
        self._positions[path] = len(self._changes)
        self._changes.append((path, row))

    def drop(self, path: Path) -> None:
        """With all rows below it."""
        self._changes.append((path, None))

    def take(self) -> list[Change]:
        changes, self._changes, self._positions = self._changes, [], {}
        return changes

    def next_serial(self) -> int:
        """A rising number, to name rows that have no name of their own and to keep their order."""
        self._last_serial += 1
        return self._last_serial

    def restore_serial(self, serial: int) -> int:
        self._last_serial = max(self._last_serial, serial)
        return serial

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For building the state from rows that are already stored."""
        before = self._changes, self._positions
        self._changes, self._positions = [], {}
        try:
            yield
        finally:
            self._changes, self._positions = before


class Writer:
    """Writes the rows at and below one path."""

    def __init__(self, log: ChangeLog, path: Path) -> None:
        self._log = log
        self._path = path
