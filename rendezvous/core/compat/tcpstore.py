"""A store as TCPStore clients see it: the same keys and queues, with that protocol's meanings and replies.

Each result is the bytes to write to the client, so the server's port and an agent's relay need not look inside.
Four commands come only from a relay. It sends a barrier as `count` and `await_count`, so that a retry cannot count
twice. `watch` is a wait that will not pop a queue, so it leaves each item's wake-up to a client that will.
`fetch` is a wait that brings the values too.

It differs from PyTorch's server in these cases, and tests/tcpstore/test_differential.py finds no other:

- A `compare_set` fails on an absent key. PyTorch: the key's waiters are released. Here: nobody is released.
- Another write changes a barrier's key. PyTorch: the barrier opens. Here: it opens only if the count is reached.
- A client waits on a barrier's key. PyTorch: the wait ends with the barrier. Here: it ends at the first arrival.
- Arrivals at a barrier give different sizes. PyTorch: the latest size applies to all. Here: each waits for its own
  size.
- A counter has very long text. PyTorch: all of it is read. Here: the first 64 bytes are read.
- One connection has two waits. PyTorch: it gets one reply. Here: it gets two, and may have up to 64 waits.
- A queue that a client once waited for gets an item. PyTorch: that client's unrelated wait ends. Here: the wait goes
  on.
- Several clients wait for the same five keys or more, and a queue among them gets an item. PyTorch: one wait ends.
  Here: all do.
- The greeting arrives in two pieces. PyTorch: the connection is closed. Here: it works.
- The greeting is skipped. PyTorch: the client is served from its second write. Here: the connection is closed.
- A client never greets. PyTorch: it stays connected. Here: the server's port drops it after 10 s.
- The largest value. PyTorch: 8 MiB, or any size through `append`. Here: 16 MiB, also through `append`.
- The largest request, and the largest store. PyTorch: no limit. Here: 64 MiB, and 1 GiB.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import repeat

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.operations import INT64_MAX, INT64_MIN
from rdzv.protocol.tcpstore import (
    NOT_READY,
    WAIT_CANCELLED,
    WAITS_MAX,
    Command,
    KeyList,
    decode_key,
    decode_keys,
    encode_blob,
    encode_blobs,
    encode_key,
    encode_number,
    encoded_size,
)
from rendezvous.core.base.requests import Reply, Request
from rendezvous.core.base.wording import quote
from rendezvous.core.compat.tcpstore_reads import fetch, read
from rendezvous.core.compat.tcpstore_waits import READY_REPLY, TcpStoreWaits
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import COUNTER_BYTES_MAX
from rendezvous.core.sessions.session import LaneRequest, Session

_LEADING_INTEGER = re.compile(rb"\s*([+-]?)0*([0-9]{1,20})")
_SAFE_DIGITS = 18  # a number of at most 18 digits always fits in 64 bits
_NOTHING, _NOT_READY = Reply("ok", b""), Reply("ok", NOT_READY)

# How many keys and values each command takes. None is any number.
_SHAPES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("set", "append", "queue_push"), (1, 1)),
    **dict.fromkeys(("get", "add", "delete_key", "queue_pop", "queue_len", "count", "await_count", "watch"), (1, 0)),
    **dict.fromkeys(("check", "wait", "multi_get"), (None, 0)),
    **dict.fromkeys(("num_keys", "list_keys"), (0, 0)),
    "compare_set": (1, 2),
    "multi_set": (None, None),
    **dict.fromkeys(("ping", "fetch"), (0, 1)),
}
_WAIT_CANCELLED = Reply("ok", WAIT_CANCELLED)


class TcpStore:
    def __init__(self, kv: KeyValueService) -> None:
        self._kv = kv
        self._store = kv.store
        self._waits = TcpStoreWaits(kv)
        self.item_pushed, self.answer_all = self._waits.item_pushed, self._waits.answer_all

    @classmethod
    def of(cls, kv: KeyValueService) -> TcpStore:
        """It is made at its first use, and then lives as long as the store."""
        if not isinstance(kv.observer, cls):
            kv.observer = cls(kv)
        return kv.observer

    def keys_written(self, keys: Sequence[str]) -> None:
        for key in keys:
            if key in self._waits.by_key:
                self._waits.on_write(key, self.counter)

    def serve_relayed(self, request: Request, name: str, keys: list[bytes], values: list[bytes], number: int) -> None:
        """For a command that no `CommandReader` of this server has checked."""
        _check_shape(name, len(keys), len(values))
        if name == "fetch":
            fetch(request, values[0], bool(number), self._kv, self._waits)
            return
        texts = decode_keys(keys)
        self._kv.limits.check_keys(texts)
        self.serve(request, name, texts, values, number)

    def serve_list(self, request: Request, name: str, keys: KeyList) -> None:
        if name == "wait":
            if not self._waits.wait_for_list(request, keys):
                request.answer(READY_REPLY)
        elif name == "multi_get" and (values := read(keys, self._store, self._kv.limits.max_frame_bytes)):
            request.answer(_reply(values))
        else:
            self.serve(request, name, keys.texts, [], 0)

    def serve(self, request: Request, name: str, keys: list[str], values: list[bytes], number: int) -> None:
        store = self._store
        match name:
            case "wait" | "watch":
                if absent := self._waits.absent_among(keys):
                    self._waits.wait_for_keys(request, absent, may_pop=name == "wait")
                else:
                    request.answer(READY_REPLY)
            case "get":
                request.answer(_reply(encode_blob(store.get(keys[0]) or b"")))
            case "ping":
                request.answer(Reply("ok", values[0]))
            case "set":
                store.set(keys[0], values[0])
                self._kv.commit_write(request, _NOTHING, keys)
            case "add":
                self._kv.commit_write(request, Reply("ok", encode_number(self._add(keys[0], number))), keys)
            case "multi_set":
                store.set_many(zip(keys, values, strict=True))
                self._kv.commit_write(request, _NOTHING, keys)
            case "append":
                store.append(keys[0], values[0])
                self._kv.commit_write(request, _NOTHING, keys)
            case "count" | "barrier":
                self._add(keys[0], 1)
                self._kv.commit_write(request, _NOTHING, keys)
                if name == "barrier":
                    self._await_count(request, keys[0], number)
            case "compare_set":
                self._compare_set(request, keys[0], *values)
            case "delete_key":
                request.commit(_reply(encode_number(self._kv.remove(keys[0]))))
            case "multi_get":
                request.answer(_reply(self._blobs(list(map(store.values.get, keys, repeat(b""))))))
            case "check":
                request.answer(READY_REPLY if all(map(self._is_present, keys)) else _NOT_READY)
            case "await_count":
                self._await_count(request, keys[0], number)
            case "num_keys":
                request.answer(_reply(encode_number(len(store.values))))
            case "list_keys":
                listed = self._blobs(list(map(encode_key, store.values)))
                request.answer(_reply(encode_number(len(store.values)) + listed))
            case "queue_push":
                store.push(keys[0], values[0])
                self._kv.commit_push(request, _NOTHING, keys[0])
            case "queue_pop" if keys[0] in store.queues:
                length = encode_number(len(store.queues[keys[0]]))
                request.commit(_reply(length + encode_blob(store.pop(keys[0]))))
                self._waits.item_popped(keys[0])
            case "queue_pop" | "queue_len":
                request.answer(_reply(encode_number(len(store.queues.get(keys[0], ())))))

    def _is_present(self, key: str) -> bool:
        return key in self._store.values or key in self._store.queues

    def _await_count(self, request: Request, key: str, count: int) -> None:
        if (self.counter(key) or 0) >= count:
            request.answer(READY_REPLY)
        else:
            self._waits.wait_for_count(request, key, count)

    def counter(self, key: str) -> int | None:
        """The number that the value starts with, as C's `strtoll` reads it."""
        text = self._store.values.get(key, b"0")
        if len(text) <= _SAFE_DIGITS and text.isdigit():
            return int(text)
        match = _LEADING_INTEGER.match(text, 0, COUNTER_BYTES_MAX + 1)
        number = int(match[1] + match[2]) if match and match.end() <= COUNTER_BYTES_MAX else None
        return number if number is not None and INT64_MIN <= number <= INT64_MAX else None

    def _add(self, key: str, amount: int) -> int:
        current = self.counter(key)
        if current is None:
            raise InvalidRequest(f"cannot add to key {quote(key)}: its value is not a 64-bit integer")
        total = (current + amount - INT64_MIN) % 2**64 + INT64_MIN
        self._store.set(key, b"%d" % total)
        return total

    def _compare_set(self, request: Request, key: str, expected: bytes, desired: bytes) -> None:
        current = self._store.get(key)
        if (current or b"") == expected:
            self._store.set(key, desired)
            self._kv.commit_write(request, _reply(encode_blob(desired)), (key,))
        else:
            request.answer(_reply(encode_blob(expected if current is None else current)))

    def _blobs(self, blobs: Sequence[bytes | bytearray]) -> bytes:
        self._kv.limits.check("max_frame_bytes", encoded_size(blobs), "the size of the reply")
        return encode_blobs(blobs)


def _check_shape(command: str, keys: int, values: int) -> None:
    shape = _SHAPES.get(command)
    if shape is None or shape[0] not in (None, keys) or values != (keys if shape[1] is None else shape[1]):
        raise InvalidRequest(f"there is no TCPStore command {quote(command)} with {keys} keys and {values} values")


def _reply(data: bytes) -> Reply:
    return Reply("ok", data, len(data))


class _ReusedRequest(LaneRequest):
    """One object serves for each request in turn, since nothing is kept of the last."""

    __slots__ = ()

    def answer(self, reply: Reply) -> None:
        self.wait = None
        if reply.payload:
            self.session.send(reply)

    commit = answer


class TcpStoreClient:
    """One on the server's own port. It never sends a request twice, so no reply is kept for it."""

    __slots__ = ("_request", "_session", "_store")

    def __init__(self, session: Session, kv: KeyValueService) -> None:
        self._session = session
        self._store = TcpStore.of(kv)
        self._request = session.lanes[0] = _ReusedRequest(session, 0, 0)

    def serve(self, command: Command) -> None:
        session = self._session
        session.heard_at = session.context.now
        if session.connection is None:
            raise InvalidRequest("an operator has dropped the job")
        name, keys, values, number = command
        if name == "cancel_wait":
            self._cancel_waits()
            return
        request = self._request if self._request.wait is None else self._free_request()
        if type(keys) is KeyList:
            self._store.serve_list(request, name, keys)
        else:
            texts = [decode_key(keys[0])] if len(keys) == 1 else decode_keys(keys)
            self._store.serve(request, name, texts, values, number)
        if request is not self._request and len(session.parked()) > WAITS_MAX:
            raise LimitError(f"a TCPStore connection may have at most {WAITS_MAX} waits at once")

    def _cancel_waits(self) -> None:
        for request in self._session.parked():
            request.abandon()
            request.listening = True
        self._request.answer(_WAIT_CANCELLED)

    def _free_request(self) -> LaneRequest:
        lanes = self._session.lanes
        free = next((request for request in lanes.values() if request.wait is None), None)
        return free or lanes.setdefault(len(lanes), _ReusedRequest(self._session, 0, len(lanes)))
