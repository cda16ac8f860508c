"""The changes of one batch, which all writers add to, and the tree of rows that a series of changes leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rendezvous.core.base.context import Change, Path, Row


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


class RowTree:
    __slots__ = ("children", "row")

    def __init__(self) -> None:
        self.row: Row = ()
        self.children: dict[Any, RowTree] = {}

    def __getitem__(self, name: Any) -> RowTree:
        return self.children.get(name) or RowTree()

    def in_order(self) -> list[tuple[Any, RowTree]]:
        return sorted(self.children.items(), key=lambda item: item[0])

    def apply(self, changes: Iterable[tuple[Sequence[Any], Row | None]]) -> None:
        for path, row in changes:
            node = self
            if row is None:
                for name in path[:-1]:
                    node = node[name]
                node.children.pop(path[-1], None)
            else:
                for name in path:
                    node = node.children.get(name) or node.children.setdefault(name, RowTree())
                node.row = row

    def items(self, path: Path = ()) -> Iterator[tuple[Path, Row]]:
        if self.row:
            yield path, self.row
        for name, child in self.children.items():
            yield from child.items((*path, name))
