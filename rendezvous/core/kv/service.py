"""The requests on a store: one method for each operation of the native protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from rdzv.protocol.errors import InvalidRequest, LimitError
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.limits import Account
from rendezvous.core.base.requests import OK, Reply, Request
from rendezvous.core.kv.store import Store, StoreRecorder
from rendezvous.core.kv.waited_keys import WaitedKeys
from rendezvous.core.kv.waits import Read, StoreWaits


class StoreObserver(Protocol):
    """The waiting requests of another protocol on the same keys, such as TCPStore's."""

    def keys_written(self, keys: Sequence[str]) -> None: ...
    def item_pushed(self, key: str) -> None: ...
    def answer_all(self, reply: Reply) -> None: ...


class KeyValueService:
    def __init__(self, job: JobScope, recorder: StoreRecorder, reserve: int = 0) -> None:
        """Waiting requests count towards the job's limit, but never against the writes that would end them."""
        self.context = job.context
        self.limits = job.context.limits
        self.store = Store(self.limits, Account(job.account, reserve=reserve, ignoring=job.waits_account), recorder)
        self.waits_account = Account(job.waits_account, reserve=reserve)
        self.waited_keys = WaitedKeys(self.waits_account)
        self.observer: StoreObserver | None = None
        self._waits = StoreWaits(self.store, self.waits_account, self.waited_keys)

    @property
    def is_in_use(self) -> bool:
        return bool(self.store or self.waits_account.used)

    def set(self, request: Request, key: str, value: bytes) -> None:
        self.store.set(key, value)
        self.commit_write(request, OK, (key,))

    def multi_set(self, request: Request, keys: list[str], values: list[bytes]) -> None:
        if len(keys) != len(values):
            raise InvalidRequest(f"multi_set got {len(keys)} keys but {len(values)} values")
        self.store.set_many(zip(keys, values, strict=True))
        self.commit_write(request, OK, keys)

    def add(self, request: Request, key: str, amount: int) -> None:
        self.commit_write(request, Reply("ok", self.store.add(key, amount)), (key,))

    def append(self, request: Request, key: str, value: bytes) -> None:
        self.store.append(key, value)
        self.commit_write(request, OK, (key,))

    def compare_set(self, request: Request, key: str, expected: bytes | None, desired: bytes) -> None:
        current = self.store.get(key)
        if current == expected:
            self.store.set(key, desired)
            self.commit_write(request, Reply("ok", (True, None)), (key,))
        else:
            request.answer(Reply("ok", (False, current), len(current or b"")))

    def delete(self, request: Request, key: str) -> None:
        request.commit(Reply("ok", self.remove(key)))

    def check(self, request: Request, keys: list[str]) -> None:
        request.answer(Reply("ok", all(map(self.store.values.__contains__, keys))))

    def keys(self, request: Request, prefix: str) -> None:
        found = self.store.keys_under(prefix)
        request.answer(self._list_reply(found, sum(len(key.encode()) for key in found)))

    def get(self, request: Request, key: str) -> None:
        if (value := self.store.get(key)) is not None:
            request.answer(Reply("ok", value, len(value)))
        else:
            self._waits.wait_for_keys(request, [key], self._read_one)

    def multi_get(self, request: Request, keys: list[str]) -> None:
        self._when_set(request, keys, self._read_many)

    def wait(self, request: Request, keys: list[str]) -> None:
        self._when_set(request, keys, _read_nothing)

    def queue_push(self, request: Request, key: str, value: bytes) -> None:
        self.store.push(key, value)
        self.commit_push(request, OK, key)

    def queue_pop(self, request: Request, key: str) -> None:
        if key in self.store.queues:
            value = self.store.pop(key)
            request.commit(Reply("ok", value, len(value)))
        else:
            self._waits.wait_for_item(request, key)

    def queue_len(self, request: Request, key: str) -> None:
        request.answer(Reply("ok", len(self.store.queues.get(key, ()))))

    def clear(self, reply: Reply) -> None:
        """Drop everything, and give `reply` to those who wait."""
        self._waits.answer_all(reply)
        if self.observer is not None:
            self.observer.answer_all(reply)
        self.store.clear()

    def commit_write(self, request: Request, reply: Reply, keys: Sequence[str]) -> None:
        """Answer a request that has written these keys, and wake those who wait for them."""
        request.commit(reply)
        if self.waited_keys.written_at:
            for key in filter(self.waited_keys.written_at.__contains__, keys):
                self.waited_keys.note(key, is_written=True, is_present=True)
        for key in keys:
            if key in self._waits.by_next_key:
                self._waits.on_write(key)
        if self.observer is not None:
            self.observer.keys_written(keys)

    def commit_push(self, request: Request, reply: Reply, key: str) -> None:
        """Answer a request that has pushed an item, and wake one that waits for it."""
        request.commit(reply)
        if key in self._waits.by_queue:
            self.queue_pop(self._waits.take_longest_waiting(key), key)
            return
        if key in self.waited_keys.written_at:
            self.waited_keys.note(key, is_written=True, is_present=key in self.store.values)
        if self.observer is not None:
            self.observer.item_pushed(key)

    def remove(self, key: str) -> bool:
        if key in self.waited_keys.written_at:
            self.waited_keys.note(key, is_written=False, is_present=False)
        return self.store.delete(key)

    def _when_set(self, request: Request, keys: list[str], read: Read) -> None:
        if all(map(self.store.values.__contains__, keys)):
            request.answer(read(keys))
        else:
            self._waits.wait_for_keys(request, keys, read)

    def _read_one(self, keys: Sequence[str]) -> Reply:
        value = self.store.get(keys[0]) or b""
        return Reply("ok", value, len(value))

    def _read_many(self, keys: Sequence[str]) -> Reply:
        values = [self.store.get(key) or b"" for key in keys]
        return self._list_reply(values, sum(map(len, values)))

    def _list_reply(self, items: list[str] | list[bytes], content_bytes: int) -> Reply:
        try:
            return Reply.of_list(items, content_bytes, self.limits)
        except LimitError as error:
            return Reply.of_error(error)


def _read_nothing(keys: Sequence[str]) -> Reply:
    return OK
