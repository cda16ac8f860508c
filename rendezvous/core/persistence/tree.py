"""The tree of rows that a series of changes leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rendezvous.core.base.batch import Path, Row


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
