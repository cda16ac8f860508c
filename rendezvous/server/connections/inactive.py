"""A connection to a server that is not the active one."""

from __future__ import annotations

import asyncio
from typing import cast

from rdzv.protocol.framing import reply_frame


class InactiveConnection(asyncio.Protocol):
    """Says why, which sends a client on to its next endpoint. A TCPStore client can be told nothing."""

    def __init__(self, why_not: str | None, greeting_seconds: float) -> None:
        self._why_not = why_not
        self._greeting_seconds = greeting_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(self._greeting_seconds, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        """It answers only after a read, since closing with unread input would reset the socket and lose the answer."""
        if self._why_not is not None:
            self._transport.write(reply_frame(0, "inactive", self._why_not))
        self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
