"""A port that serves two protocols. Under torchrun's static flags, agents and workers are both told the same one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import cast

from rdzv.protocol import tcpstore

Factory = Callable[[], asyncio.Protocol | None]


class SharedPortConnection(asyncio.Protocol):
    """Waits for the first bytes, and then gives the connection to the protocol that they belong to."""

    _transport: asyncio.Transport

    def __init__(self, native: Factory, store: Factory, greeting_seconds: float) -> None:
        self._native = native
        self._store = store
        self._greeting_seconds = greeting_seconds
        self._first_bytes = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(self._greeting_seconds, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        data = self._first_bytes = self._first_bytes + data
        if len(data) < 2:  # both start with a zero
            return
        self._timer.cancel()
        if (chosen := (self._store if data.startswith(tcpstore.GREETING[:2]) else self._native)()) is None:
            self._transport.abort()  # It is between two generations.
        else:
            self._transport.set_protocol(chosen)
            chosen.connection_made(self._transport)
            chosen.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
