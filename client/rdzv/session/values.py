"""The values of collectives as bytes: msgpack, or pickle where both sides ask for it."""

from __future__ import annotations

from typing import Any

import msgpack


def encode_value(value: Any, use_pickle: bool) -> bytes:
    if use_pickle:
        import pickle

        return pickle.dumps(value, protocol=5)
    try:
        return msgpack.packb(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"msgpack cannot carry this value ({error}): send plain data, or pass pickle=True on every member"
        ) from None


def decode_value(encoded: bytes, use_pickle: bool) -> Any:
    if use_pickle:
        import pickle

        return pickle.loads(encoded)
    try:
        return msgpack.unpackb(encoded, strict_map_key=False)
    except TypeError:  # a tuple was a key, and a list cannot be
        return msgpack.unpackb(encoded, strict_map_key=False, object_pairs_hook=_dict_with_tuple_keys)


def _dict_with_tuple_keys(pairs: Any) -> dict[Any, Any]:
    return {_frozen(key): value for key, value in pairs}


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if isinstance(key, list) else key
