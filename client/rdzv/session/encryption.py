"""A session's TLS: a channel for each connection, and the error messages for its failures."""

from __future__ import annotations

import ssl
from contextlib import suppress

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import AuthError
from rdzv.protocol.tls import TlsChannel, describe_error
from rdzv.tls import Tls, client_context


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
