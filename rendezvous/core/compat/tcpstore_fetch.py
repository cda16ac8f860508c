"""A relay's `fetch`: a wait that brings the keys' values, and says how long it took."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from rdzv.protocol.tcpstore import FETCH_BYTES_MAX, Fetched, decode_blobs, decode_keys, encode_blobs, encoded_size
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.requests import Reply, Request
from rendezvous.core.compat.tcpstore_waits import TcpStoreWaits
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import Store

_REMEMBERED_LISTS, _REMEMBERED_LIST_BYTES_MAX = 128, 32 * 1024
_REMEMBERED_REPLIES = 32
_TICK_SECONDS = 0.005


class _KeyList:
    """Every host of a job fetches the same hundreds of keys, so their decoding and their last reply are kept."""

    def __init__(self, packed_keys: bytes, limits: Limits) -> None:
        self.keys = decode_keys(list(islice(decode_blobs(packed_keys), limits.max_request_keys + 1)))
        limits.check_keys(self.keys)
        self._values: list[bytes] = []
        self._encoded = b""

    def read(self, store: Store) -> bytes | None:
        """None if a key has no value, and empty if the values are large."""
        with suppress(KeyError):
            if (values := list(map(store.values.__getitem__, self.keys))) != self._values:
                if encoded_size(values) > FETCH_BYTES_MAX:
                    return b""
                self._values, self._encoded = list(map(bytes, values)), encode_blobs(values)
            return self._encoded
        return None


_remembered = lru_cache(_REMEMBERED_LISTS)(_KeyList)


def fetch(
    request: Request, packed_keys: bytes, wants_own_item: bool, kv: KeyValueService, waits: TcpStoreWaits
) -> None:
    """An item in a queue ends only one worker's wait. The relay asks again for the others, with `wants_own_item`."""
    key_list = (_remembered if len(packed_keys) <= _REMEMBERED_LIST_BYTES_MAX else _KeyList)(packed_keys, kv.limits)
    keys, store, asked_at = key_list.keys, kv.store, kv.context.now

    def reply_with(values: bytes | None, may_be_for_one: bool) -> Reply:
        is_for_one = may_be_for_one and values is None and not store.queues.keys().isdisjoint(keys)
        ticks = math.floor((kv.context.now - asked_at) / _TICK_SECONDS)
        return _reply(Fetched(ticks * _TICK_SECONDS, values is not None, is_for_one, values or b""))

    absent: list[str] = []
    if (values := key_list.read(store)) is None:
        absent = waits.absent_among(keys)
        if wants_own_item and not absent:
            absent = [key for key in keys if key not in store.values and not waits.promise_item(key)]
    if absent:
        waits.wait_for_keys(request, absent, may_pop=True, reply=lambda: reply_with(key_list.read(store), True))
    else:
        request.answer(reply_with(values, wants_own_item))


@lru_cache(_REMEMBERED_REPLIES)
def _reply(fetched: Fetched) -> Reply:
    """Hosts that have waited equally long share one, which is then held and encoded once."""
    data = fetched.encode()
    return Reply("ok", data, len(data))
