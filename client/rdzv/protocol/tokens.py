"""Tokens, and the proofs that travel in their place.

The server's token opens all jobs. A job's token is `job.EXPIRY.MAC`. EXPIRY is in Unix seconds, or 0 for never, and MAC
is the HMAC-SHA256 of `EXPIRY.JOB` under the server's token, in hex. So the server keeps no list of them.
"""

from __future__ import annotations

import hmac
import re

from rdzv.protocol.messages import NO_JOB

NONCE_BYTES = 16
REMEDIES = "give both the same RDZV_TOKEN, or pass --insecure to both"
_JOB_TOKEN = re.compile(r"job\.(0|[1-9][0-9]{0,17})\.[0-9a-f]{64}")


def job_token(server_token: str, job: str, expiry: int = 0) -> str:
    return f"job.{expiry}.{hmac.digest(server_token.encode(), f'{expiry}.{job}'.encode(), 'sha256').hex()}"


def expiry_of(token: str) -> int | None:
    """None for a server's token."""
    return None if (parts := _JOB_TOKEN.fullmatch(token)) is None else int(parts[1])


def is_job_token(token: str) -> bool:
    return expiry_of(token) is not None


def narrowed(token: str, job: str) -> str:
    """The least that opens `job`. Only the server's token opens `NO_JOB`."""
    return token if job == NO_JOB or is_job_token(token) else job_token(token, job)


def proofs(token: str, client_nonce: bytes, server_nonce: bytes) -> tuple[bytes, bytes]:
    """The server's and the client's. The nonces stop a replay, and the labels keep one from passing for the other."""
    key, nonces = token.encode(), client_nonce + server_nonce
    return hmac.digest(key, b"rdzv server" + nonces, "sha256"), hmac.digest(key, b"rdzv client" + nonces, "sha256")


def link_key(token: str, secret: bytes, correction: bytes = b"") -> bytes:
    """The key of a generation's agents, from a job's token.

    Tokens that differ in their expiry give different keys. So the server sends what turns one into the common key,
    which tells nothing to those who have neither.
    """
    own = hmac.digest(token.encode(), b"rdzv link" + secret, "sha256")
    return bytes(a ^ b for a, b in zip(own, correction or bytes(len(own)), strict=False))
