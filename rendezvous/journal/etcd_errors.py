"""What etcd's complaints mean.

They are told apart by their words, since the status and the code of one complaint differ between releases of etcd.
"""

from __future__ import annotations

from rendezvous.journal.storage import BadState, StorageFull, StorageLost

_GIVE_USER = "--etcd-user and --etcd-password-file"


class NoAnswer(Exception):
    """No member served the request, which may yet have taken effect."""


class AuthChanged(NoAnswer):
    """Users or roles have changed since the token was given, which voids a JWT."""


class AuthIsOff(NoAnswer):
    """The answer to a login where there is no authentication."""


class Refused(StorageLost):
    """etcd will not serve this server until somebody changes a setting. The message says which."""


class MemberRefused(Refused):
    """The cause lies with one member, so another may serve."""


class BadToken(MemberRefused):
    """It has expired, or the member does not know it."""


class NoUser(Refused):
    """The request had no token."""


class WrongPassword(Refused):
    """Or there is no such user: etcd does not say which."""


class PermissionDenied(Refused):
    """The user's roles do not allow the request."""


def error_for_complaint(url: str, complaint: str) -> Exception:
    """For an error in the gateway's JSON."""

    def says(*phrases: str) -> bool:
        return any(phrase in complaint for phrase in phrases)

    if says("database space exceeded"):
        return StorageFull("etcd has reached its quota (--quota-backend-bytes)")
    if says("too large", "larger than max", "too many operations"):
        advice = "its --max-request-bytes and --max-txn-ops must be at least their defaults, 1.5 MiB and 128"
        return BadState(f"etcd refuses the journal's requests ({complaint}): {advice}")
    if says("revision of auth store is old", "revision in header is old"):
        return AuthChanged(complaint)
    if says("authentication is not enabled"):
        return AuthIsOff(complaint)
    if says("invalid auth token"):
        return BadToken(f"etcd at {url} refuses the token that it has just given: check the keys in its --auth-token")
    if says("user name is empty"):
        return NoUser(f"etcd has authentication on, and refuses a server with no user: give {_GIVE_USER}")
    if says("authentication failed"):
        return WrongPassword(complaint)
    if says("permission denied"):
        return PermissionDenied(complaint)
    return NoAnswer(complaint)


def error_for_page(url: str, status: int, text: bytes, may_quote: bool) -> Exception:
    """For an answer that is not JSON, and so has not passed through the gateway."""
    if b"CommonName of client" in text:
        return MemberRefused(
            f"etcd at {url} refuses --etcd-cert because it has a common name, which the JSON gateway does not allow "
            f"while authentication is on: use a certificate with no common name, and give {_GIVE_USER}"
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
