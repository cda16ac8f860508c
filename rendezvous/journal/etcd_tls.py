"""Finds out whether TLS is why a member dropped a connection.

The request's own error seldom says so. Under TLS 1.3 a client certificate is refused after the handshake, and the alert
is lost when the request is written. With the wrong scheme, etcd closes the connection with no reply.
"""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress
from urllib.parse import urlsplit

from rdzv.protocol.tls import describe_error
from rendezvous.journal.etcd_errors import MemberRefused, needs_tls

_TIMEOUT_SECONDS = 1.0


async def tls_refusal(url: str, tls: ssl.SSLContext | None) -> MemberRefused | None:
    """Returns None unless TLS is certainly the cause, since a proxy for a dead member also drops connections."""
    with suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(_probe(url, tls or ssl.create_default_context()), _TIMEOUT_SECONDS)
    return None


async def _probe(url: str, tls: ssl.SSLContext) -> MemberRefused | None:
    is_plain = url.startswith("http://")
    try:
        await _first_bytes(url, tls, b"")
    except ssl.SSLError as error:
        if refusal := _refusal_for(url, error):
            return needs_tls(url) if is_plain else refusal
    except OSError:
        pass
    if not is_plain:
        with suppress(OSError):
            # Only a success counts, since a TLS server may answer a plain request with a plain error.
            if (await _first_bytes(url, None, b"GET /version HTTP/1.0\r\n\r\n")).split()[1:2] == [b"200"]:
                return MemberRefused(f"etcd at {url} does not speak TLS: write http:// in --etcd, or turn its TLS on")
    return None


async def _first_bytes(url: str, tls: ssl.SSLContext | None, request: bytes) -> bytes:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port, ssl=tls)
    try:
        if request:
            writer.write(request)
        return await reader.read(100)
    finally:
        writer.transport.abort()


def _refusal_for(url: str, error: ssl.SSLError) -> MemberRefused | None:
    reason = describe_error(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return MemberRefused(
            f"the TLS certificate of etcd at {url} is not trusted ({reason}): give its CA as --etcd-ca, "
            "and use a host name that it lists"
        )
    if "alert" in reason and "internal error" not in reason:
        return MemberRefused(
            f"etcd at {url} refuses the TLS connection ({reason}): give a valid client certificate "
            "from a CA in its --trusted-ca-file as --etcd-cert"
        )
    return None
