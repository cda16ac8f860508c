"""TLS over memory buffers, which both front ends and the server share, and what a session says when it fails."""

from __future__ import annotations

import ssl
from contextlib import suppress

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import AuthError
from rdzv.tls import Tls, client_context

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


class Encryption:
    _channel: TlsChannel

    def __init__(self, settings: Tls) -> None:
        self._settings = settings
        self._context = client_context(settings)

    def connection_made(self, endpoint: Endpoint) -> None:
        with suppress(ValueError):  # the files may be in mid-renewal, so keep the last context
            self._context = client_context(self._settings)
        self._channel = TlsChannel(self._context, self._settings.server_name or endpoint.host.partition("%")[0])

    def encrypt(self, data: bytes) -> bytes:
        self._channel.send(data)
        return self._channel.take_output()

    def decrypt(self, data: bytes) -> bytes:
        try:
            return self._channel.receive(data)
        except ssl.SSLError as error:
            raise AuthError(_explain(error)) from None


def _explain(error: ssl.SSLError) -> str:
    """The rest of a sentence that starts with the server's endpoint."""
    text = describe_error(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        setting = "server_name (RDZV_TLS_SERVER_NAME)" if "mismatch" in text else "the CA file (RDZV_TLS_CA)"
        return f"has a certificate that is not trusted ({text}): check {setting}"
    if "wrong version" in text or "record layer" in text:
        return "does not speak TLS: start it with --tls-cert, or drop the client's TLS settings"
    if "alert" in text:
        return f"refused the TLS connection ({text}): check the client's certificate (RDZV_TLS_CERT)"
    return f"failed at TLS ({text})"
