"""TLS under any of the server's protocols.

The event loops have their own, but that keeps a buffer of 256 KiB for each connection, hides from back-pressure what
the socket has not taken, and leaves a client that came without TLS to guess what is wrong.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable
from typing import Any, cast

from rdzv.session.encryption import HANDSHAKE_START, TlsChannel, describe_error
from rendezvous.server.peer import describe_peer


class TlsConnection(asyncio.Protocol):
    """The socket's protocol. The deadline that `inner` has for a greeting covers the handshake too."""

    def __init__(
        self, context: ssl.SSLContext, inner: asyncio.Protocol, if_plain: bytes, log_drop: Callable[[str], object]
    ) -> None:
        """`if_plain` is the answer to a client that comes without TLS."""
        self._if_plain = if_plain
        self._channel = TlsChannel(context)
        self._inner = inner
        self._log_drop = log_drop
        self._has_begun = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._encrypting = _EncryptingTransport(self._transport, self._channel)
        self._inner.connection_made(cast(asyncio.Transport, self._encrypting))

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def data_received(self, data: bytes) -> None:
        if not self._has_begun and not data.startswith(HANDSHAKE_START):
            self._refuse(self._if_plain, "it came without TLS")
            return
        self._has_begun = True
        try:
            plain = self._channel.receive(data)
        except ssl.SSLError as error:
            self._refuse(self._channel.take_output(), f"TLS failed: {describe_error(error)}")
            return
        self._encrypting.write(b"")
        if plain:
            self._inner.data_received(plain)

    def _refuse(self, answer: bytes, reason: str) -> None:
        self._log_drop(f"dropped the connection from {describe_peer(self._transport)}: {reason}")
        self._transport.write(answer)
        self._transport.close()


class _EncryptingTransport:
    def __init__(self, transport: asyncio.Transport, channel: TlsChannel) -> None:
        self._transport = transport
        self._channel = channel

    def write(self, data: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._channel.send(data)
            if output := self._channel.take_output():
                self._transport.write(output)

    def __getattr__(self, name: str) -> Any:
        """All else is the socket's."""
        return getattr(self._transport, name)
