"""Maps etcd's error messages to exceptions.

They are matched by text, since the status and the code of an error differ between releases of etcd.
"""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress
from urllib.parse import urlsplit

from rdzv.aio.timeouts import within
from rdzv.session.encryption import describe_error
from rendezvous.journal.storage import BadState, StorageFull, StorageLost

_LOGIN_FLAGS = "--etcd-user and --etcd-password-file"
_TIMEOUT_SECONDS = 1.0


class NoAnswer(Exception):
    """No member answered the request. It may still have taken effect."""


class AuthChanged(NoAnswer):
    """Users or roles have changed since the token was issued, which invalidates a JWT."""


class AuthIsOff(NoAnswer):
    """A login failed because etcd has authentication turned off."""


class Refused(StorageLost):
    """etcd will not serve this server until somebody changes a setting. The message says which."""


class MemberRefused(Refused):
    """The cause lies with one member, so another may serve."""


class BadToken(MemberRefused):
    """The token has expired, or the member does not know it."""


class NoUser(Refused):
    """The request had no token."""


class WrongPassword(Refused):
    """The password is wrong or the user does not exist: etcd does not say which."""


class PermissionDenied(Refused):
    """The user's roles do not allow the request."""


def error_for_message(url: str, message: str) -> Exception:
    """For an error in the gateway's JSON."""

    def says(*phrases: str) -> bool:
        return any(phrase in message for phrase in phrases)

    if says("database space exceeded"):
        return StorageFull("etcd has reached its quota (--quota-backend-bytes)")
    if says("too large", "larger than max", "too many operations"):
        advice = "its --max-request-bytes and --max-txn-ops must be at least their defaults, 1.5 MiB and 128"
        return BadState(f"etcd refuses the journal's requests ({message}): {advice}")
    if says("revision of auth store is old", "revision in header is old"):
        return AuthChanged(message)
    if says("authentication is not enabled"):
        return AuthIsOff(message)
    if says("invalid auth token"):
        return BadToken(f"etcd at {url} refuses the token that it has just given: check the keys in its --auth-token")
    if says("user name is empty"):
        return NoUser(f"etcd has authentication on, and refuses a server with no user: give {_LOGIN_FLAGS}")
    if says("authentication failed"):
        return WrongPassword(message)
    if says("permission denied"):
        return PermissionDenied(message)
    return NoAnswer(message)


def error_for_page(url: str, status: int, text: bytes, may_quote: bool) -> Exception:
    """For an answer that is not JSON, and so has not passed through the gateway."""
    if b"CommonName of client" in text:
        return MemberRefused(
            f"etcd at {url} refuses --etcd-cert because it has a common name, which the JSON gateway does not allow "
            f"while authentication is on: use a certificate with no common name, and give {_LOGIN_FLAGS}"
        )
    if b"HTTP request to an HTTPS server" in text:
        return needs_tls(url)
    if status == 404:
        return MemberRefused(
            f"{url} does not serve etcd's JSON gateway (status 404 under /v3): start etcd with "
            "--enable-grpc-gateway=true, or set that in its configuration file, and check that this is its client port"
        )
    if status in (401, 403):
        return MemberRefused(f"{url} refuses the request with status {status}, as a proxy in front of etcd may")
    return NoAnswer(f"status {status}, {text!r}" if may_quote else f"status {status}")


def needs_tls(url: str) -> MemberRefused:
    return MemberRefused(f"etcd at {url} takes only TLS: write https:// in --etcd")


async def tls_refusal(url: str, tls: ssl.SSLContext | None) -> MemberRefused | None:
    """Whether TLS is certainly why a member dropped a connection. A proxy for a dead member drops them too.

    The request's own error seldom says so. Under TLS 1.3 a client certificate is refused after the handshake, and the
    alert is lost when the request is written. With the wrong scheme, etcd closes the connection with no reply.
    """
    with suppress(TimeoutError):
        return await within(_TIMEOUT_SECONDS, _probe(url, tls or ssl.create_default_context()))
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
