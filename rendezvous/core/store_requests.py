"""The store as sessions see it: one method for each operation."""

from __future__ import annotations

from collections.abc import Sequence

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.framing import Reply
from rendezvous.core.batch import Path
from rendezvous.core.context import Context
from rendezvous.core.key_names import KeyNames
from rendezvous.core.limits import Account
from rendezvous.core.sessions import OK, Request
from rendezvous.core.store import Store
from rendezvous.core.store_waits import Read, StoreWaits
from rendezvous.core.tcpstore_requests import TcpStoreRequests
from rendezvous.core.tcpstore_waits import TcpStoreWaits

_ITEM_BYTES = 5  # msgpack's header for a string or for bytes, at most
_ENVELOPE_BYTES = 32


class StoreRequests:
    def __init__(self, context: Context, path: Path, job: Account, job_waits: Account, reserve: int = 0) -> None:
        """Waiting requests count towards the job's limit, but never against the writes that would end them."""
        self.store = Store(context, path, Account(job, reserve=reserve, excused=job_waits))
        self._context = context
        self._waits_account = Account(job_waits, reserve=reserve)
        self._names = KeyNames(self._waits_account)
        self._waits = StoreWaits(self.store, self._waits_account, self._names)
        self._tcpstore_waits = TcpStoreWaits(self.store, self._waits_account, self._names)
        self.tcpstore = TcpStoreRequests(
            context, self.store, self._tcpstore_waits, self._written, self._pushed, self._delete
        )

    @property
    def is_in_use(self) -> bool:
        return bool(self.store or self._waits_account.used)

    def set(self, request: Request, key: str, value: bytes) -> None:
        self.store.set(key, value)
        self._written(request, OK, (key,))

    def multi_set(self, request: Request, keys: list[str], values: list[bytes]) -> None:
        if len(keys) != len(values):
            raise InvalidRequest(f"multi_set got {len(keys)} keys but {len(values)} values")
        self.store.set_many(zip(keys, values, strict=True))
        self._written(request, OK, keys)

    def add(self, request: Request, key: str, amount: int) -> None:
        self._written(request, Reply("ok", self.store.add(key, amount)), (key,))

    def append(self, request: Request, key: str, value: bytes) -> None:
        self.store.append(key, value)
        self._written(request, OK, (key,))

    def compare_set(self, request: Request, key: str, expected: bytes | None, desired: bytes) -> None:
        current = self.store.get(key)
        if current == expected:
            self.store.set(key, desired)
            self._written(request, Reply("ok", (True, None)), (key,))
        else:
            request.answer(Reply("ok", (False, current), len(current or b"")))

    def delete(self, request: Request, key: str) -> None:
        request.commit(Reply("ok", self._delete(key)))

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
        self._pushed(request, OK, key)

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
        self._tcpstore_waits.answer_all(reply)
        self.store.clear()

    def _written(self, request: Request, reply: Reply, keys: Sequence[str]) -> None:
        request.commit(reply)
        if self._names.written_at:
            for key in filter(self._names.written_at.__contains__, keys):
                self._names.note(key, is_written=True, is_present=True)
        for key in keys:
            if key in self._waits.by_next_key:
                self._waits.on_write(key)
            if key in self._tcpstore_waits.by_key:
                self._tcpstore_waits.on_write(key, self.tcpstore.counter)

    def _pushed(self, request: Request, reply: Reply, key: str) -> None:
        request.commit(reply)
        if key in self._waits.by_queue:
            self.queue_pop(self._waits.take_longest_waiting(key), key)
            return
        if key in self._names.written_at:
            self._names.note(key, is_written=True, is_present=key in self.store.values)
        self._tcpstore_waits.on_push(key)

    def _delete(self, key: str) -> bool:
        if key in self._names.written_at:
            self._names.note(key, is_written=False, is_present=False)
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
            return list_reply(self._context, items, content_bytes)
        except LimitError as error:
            return Reply.of_error(error)


def list_reply(context: Context, items: list[str] | list[bytes], content_bytes: int) -> Reply:
    size = _ENVELOPE_BYTES + content_bytes + _ITEM_BYTES * len(items)
    context.limits.check("max_frame_bytes", size, "the size of the reply")
    return Reply("ok", items, size)


def _read_nothing(keys: Sequence[str]) -> Reply:
    return OK
