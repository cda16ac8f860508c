"""Maps etcd's error messages to exceptions.

They are matched by text, since the status and the code of an error differ between releases of etcd.
"""

from __future__ import annotations

from rendezvous.journal.storage import BadState, StorageFull, StorageLost

_LOGIN_FLAGS = "--etcd-user and --etcd-password-file"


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
