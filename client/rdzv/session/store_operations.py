"""The operations of a store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rdzv.protocol.messages import JOB_STORE
from rdzv.session.arguments import Keys, Value, as_bytes, as_text, integer, key_list
from rdzv.session.calls import Operation, T, nothing
from rdzv.session.generation_state import GenerationState

Items = Mapping[str, Value] | Iterable[tuple[str, Value]]


class StoreOperations:
    def __init__(self, generation: int = JOB_STORE, state: GenerationState | None = None) -> None:
        self._generation = generation
        self._state = state

    def set(self, key: str, value: Value) -> Operation[None]:
        return self._build("set", nothing, as_text(key), as_bytes("value", value))

    def get(self, key: str) -> Operation[bytes]:
        return self._build("get", bytes, as_text(key))

    def add(self, key: str, amount: int) -> Operation[int]:
        return self._build("add", int, as_text(key), integer("amount", amount))

    def append(self, key: str, value: Value) -> Operation[None]:
        return self._build("append", nothing, as_text(key), as_bytes("value", value))

    def compare_set(self, key: str, expected: Value | None, desired: Value) -> Operation[tuple[bool, bytes | None]]:
        old, new = None if expected is None else as_bytes("expected", expected), as_bytes("desired", desired)
        return self._build(
            "compare_set", lambda reply: (reply[0], new if reply[0] else reply[1]), as_text(key), old, new
        )

    def check(self, keys: Keys) -> Operation[bool]:
        return self._build("check", bool, key_list(keys))

    def wait(self, keys: Keys) -> Operation[None]:
        return self._build("wait", nothing, key_list(keys))

    def delete(self, key: str) -> Operation[bool]:
        return self._build("delete", bool, as_text(key))

    def multi_get(self, keys: Keys) -> Operation[list[bytes]]:
        return self._build("multi_get", list, key_list(keys))

    def multi_set(self, items: Items | Iterable[str], values: Iterable[Value] | None) -> Operation[None]:
        keys, values = _keys_and_values(items, values)
        return self._build("multi_set", nothing, keys, [as_bytes("each value", value) for value in values])

    def keys(self, prefix: str) -> Operation[list[str]]:
        return self._build("keys", list, as_text(prefix))

    def queue_push(self, key: str, value: Value) -> Operation[None]:
        return self._build("queue_push", nothing, as_text(key), as_bytes("value", value))

    def queue_pop(self, key: str) -> Operation[bytes]:
        operation = self._build("queue_pop", bytes, as_text(key))
        operation.resume_key = ("queue_pop", self._generation, key)  # so a cancelled pop loses no item
        return operation

    def queue_len(self, key: str) -> Operation[int]:
        return self._build("queue_len", int, as_text(key))

    def _build(self, name: str, decode: Callable[[Any], T], *arguments: object) -> Operation[T]:
        if self._state is not None and self._state.ended is not None:
            raise self._state.ended.copy()
        return Operation(name, (self._generation, *arguments), decode, generation=self._generation)


def _keys_and_values(items: Any, values: Iterable[Value] | None) -> tuple[list[str], list[Value]]:
    if values is not None:
        keys, listed = key_list(items), [values] if isinstance(values, (str, bytes)) else list(values)
        if len(keys) != len(listed):
            raise ValueError(f"multi_set needs one value for each key, not {len(listed)} for {len(keys)}")
        return keys, [*listed]
    if not isinstance(items, Mapping):
        pairs = list(items) if isinstance(items, Iterable) else [items]
        if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
            raise TypeError("multi_set takes a dict, a list of (key, value) pairs, or keys and then values")
        items = dict(pairs)
    return key_list(items), list(items.values())
