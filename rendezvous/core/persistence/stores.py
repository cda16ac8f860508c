"""The rows of a store."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from rendezvous.core.base.context import Path
from rendezvous.core.base.limits import ENTRY_BYTES
from rendezvous.core.kv.store import Store, StoreRecorder
from rendezvous.core.persistence.changes import ChangeLog, RowTree, Writer


class ValueRow(NamedTuple):
    data: bytes


class ItemRow(NamedTuple):
    queue: str
    data: bytes


class StoreWriter(Writer, StoreRecorder):
    def __init__(self, log: ChangeLog, path: Path) -> None:
        super().__init__(log, path)
        self._appended: dict[str, int] = {}  # how many rows lie below that of a value
        self._item_serials: dict[str, deque[int]] = {}

    def value_set(self, key: str, value: bytes) -> None:
        if key in self._appended:
            self.value_deleted(key)
        self._log.put_latest((*self._path, "value", key), ValueRow(value))

    def value_appended(self, key: str, piece: bytes, whole: bytearray) -> None:
        count = self._appended.get(key, 0)
        if (count + 1) * (ENTRY_BYTES + len(key)) < len(whole):
            self._log.put((*self._path, "value", key, count), ValueRow(piece))
            self._appended[key] = count + 1
        else:  # the rows would take more room than the value, so it is written whole
            self.value_set(key, bytes(whole))

    def value_deleted(self, key: str) -> None:
        self._appended.pop(key, None)
        self._log.drop((*self._path, "value", key))

    def item_pushed(self, key: str, value: bytes) -> None:
        self._item_serials.setdefault(key, deque()).append(serial := self._log.next_serial())
        self._log.put((*self._path, "item", serial), ItemRow(key, value))

    def item_popped(self, key: str) -> None:
        self._log.drop((*self._path, "item", self._item_serials[key].popleft()))
        if not self._item_serials[key]:
            del self._item_serials[key]

    def cleared(self) -> None:
        self._appended, self._item_serials = {}, {}
        self._log.drop(self._path)

    def restore(self, node: RowTree, store: Store) -> None:
        values, items = [], []
        for key, child in node["value"].children.items():
            pieces = [child, *(piece for _, piece in child.in_order())]
            values.append((key, b"".join(ValueRow(*piece.row).data for piece in pieces)))
            if child.children:
                self._appended[key] = len(child.children)
        for serial, child in node["item"].in_order():
            items.append(item := ItemRow(*child.row))
            self._item_serials.setdefault(item.queue, deque()).append(self._log.restore_serial(serial))
        store.load(values, items)
