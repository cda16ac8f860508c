"""Reads of a whole group's keys, and a relay's `fetch`: a wait that brings their values, and says how long it took."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import islice

from rdzv.protocol.tcpstore import (
    FETCH_BYTES_MAX,
    Fetched,
    KeyList,
    decode_blobs,
    encode_blobs,
    encoded_size,
    key_lists,
)
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.requests import Reply, Request
from rendezvous.core.compat.tcpstore_waits import TcpStoreWaits
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import Store

_REMEMBERED_REPLIES = 32
_TICK_SECONDS = 0.005


def read(keys: KeyList, store: Store, bytes_max: int) -> bytes | None:
    """The encoded values. None if a key has none, and empty if they are too large."""
    version, encoded = keys.last_read
    if version is store.version:
        return encoded if len(encoded) <= bytes_max else b""
    try:
        values = list(map(store.values.__getitem__, keys.texts))
    except KeyError:
        return None
    if encoded_size(values) > bytes_max:
        return b""
    key_lists.keep_values(keys, store.version, encoded := encode_blobs(values))
    return encoded


def fetch(
    request: Request, packed_keys: bytes, wants_own_item: bool, kv: KeyValueService, waits: TcpStoreWaits
) -> None:
    """An item in a queue ends only one worker's wait. The relay asks again for the others, with `wants_own_item`."""
    keys, store, asked_at = _unpack(packed_keys, kv.limits), kv.store, kv.context.now

    def reply(may_be_for_one: bool = True) -> Reply:
        values = read(keys, store, FETCH_BYTES_MAX)
        is_for_one = may_be_for_one and values is None and not store.queues.keys().isdisjoint(keys.texts)
        return _reply(math.floor((kv.context.now - asked_at) / _TICK_SECONDS), is_for_one, values)

    if waits.wait_for_list(request, keys, reply):
        return
    queues = [key for key in keys.texts if key not in store.values] if wants_own_item else ()
    if promised_to_others := [key for key in queues if not waits.promise_item(key)]:
        waits.wait_for_keys(request, promised_to_others, True, reply)
    else:
        request.answer(reply(wants_own_item))


def _unpack(packed_keys: bytes, limits: Limits) -> KeyList:
    if (keys := key_lists.find(packed_keys)) is None or len(keys.encoded) != len(packed_keys):
        blobs = list(islice(decode_blobs(packed_keys), limits.max_request_keys + 1))
        limits.check("max_request_keys", len(blobs), "the number of keys")
        keys = key_lists.keep(blobs, packed_keys)
    if len(keys) > limits.max_request_keys or keys.longest > limits.max_key_bytes:
        limits.check_keys(keys.texts)
    return keys


@lru_cache(_REMEMBERED_REPLIES)
def _reply(ticks: int, is_for_one: bool, values: bytes | None) -> Reply:
    """Hosts that have waited equally long share one, which is then held and encoded once."""
    data = Fetched(ticks * _TICK_SECONDS, values is not None, is_for_one, values or b"").encode()
    return Reply("ok", data, len(data))
