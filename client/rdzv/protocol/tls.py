"""TLS over memory buffers, so that both front ends and the server share one implementation."""

from __future__ import annotations

import ssl
from contextlib import suppress

HANDSHAKE_START = b"\x16"
_READ_BYTES = 2**16


class TlsChannel:
    """A client gives the name of the server that it expects. After any call, `take_output` may have more to send."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._unsent = b""  # held until the handshake is over
        self.is_open = False
        self.receive(b"")

    def receive(self, data: bytes) -> bytes:
        """Returns the plain bytes that `data` completes. Raises `ssl.SSLError`."""
        self._incoming.write(data)
        parts = []
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            if not self.is_open:
                self._tls.do_handshake()
                self.is_open = True
                self.send(self._unsent)
                self._unsent = b""
            while part := self._tls.read(_READ_BYTES):
                parts.append(part)
        return b"".join(parts)

    def send(self, data: bytes | memoryview) -> None:
        if not self.is_open:
            self._unsent += data
        elif data:
            self._tls.write(data)

    def take_output(self) -> bytes:
        return self._outgoing.read()


def describe_error(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return str(error.verify_message).rstrip(".")
    return str(error.reason or error).lower().replace("_", " ")
