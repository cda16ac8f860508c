"""Who may open which job. `rdzv.protocol.tokens` says how tokens and their proofs are made."""

from __future__ import annotations

import hmac
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from rdzv.protocol.errors import AuthError
from rdzv.protocol.messages import NO_JOB, make_record
from rdzv.protocol.tokens import NONCE_BYTES, REMEDIES, expiry_of, job_token, link_key, proofs


def session_id(secret: bytes) -> bytes:
    """The id of a session. It is stored and may be shown, since only the secret resumes the session."""
    return sha256(secret).digest()[:16]


class Challenge(NamedTuple):
    """What the server keeps of a `hello` until the client's proof comes."""

    job: str
    expiry: int
    proof: bytes | None  # that is expected
    payload: tuple[bytes, bytes] | None  # the server's nonce and proof


class Access:
    """With no token the server is open. An agent may have only its job's token, which then stands for the server's."""

    def __init__(self, token: str | None, unix_time: Callable[[], float], random_bytes: Callable[[int], bytes]) -> None:
        self._token = token
        self._own_expiry = None if token is None else expiry_of(token)
        self._job_token = lru_cache(job_token)
        self._random_bytes = random_bytes
        self.unix_time = unix_time

    @property
    def is_open(self) -> bool:
        return self._token is None

    def challenge(self, job: str, expiry: int, client_nonce: bytes | None) -> Challenge:
        if (token := self._token) is None:
            return Challenge(job, 0, None, None)
        if client_nonce is None:
            raise AuthError(f"the server asks for a token, and the client has --insecure: {REMEDIES}")
        if job != NO_JOB and self._own_expiry is None:
            token = self._job_token(token, job, expiry)
        own, theirs = proofs(token, client_nonce, nonce := self._random_bytes(NONCE_BYTES))
        return make_record(Challenge, (job, self._own_expiry or expiry, theirs, (nonce, own)))

    def check_proof(self, challenge: Challenge, proof: bytes | None, is_known: bool) -> None:
        """An expiry does not end a session that `is_known`, or a job would not survive its next reconnection."""
        if challenge.proof is not None and not hmac.compare_digest(challenge.proof, proof or b""):
            raise self.mismatch(challenge)
        if challenge.expiry and not is_known:
            self._check_expiry(challenge.job, challenge.expiry)

    def mismatch(self, challenge: Challenge) -> AuthError:
        client = "a client" if challenge.job == NO_JOB else f"a client of job {challenge.job!r}"
        fact = "has a token, and this server is open" if self.is_open else "has another token than this server"
        return AuthError(f"{client} {fact}: {REMEDIES}")

    def link_correction(self, job: str, expiry: int, secret: bytes) -> bytes:
        if not expiry or self._token is None or self._own_expiry is not None:
            return b""
        common = link_key(self._job_token(self._token, job, 0), secret)
        return link_key(self._job_token(self._token, job, expiry), secret, common)

    # HTTP has no challenge, so there the token itself comes.

    def opens_all(self, token: str | None) -> bool:
        if self._token is None or token is None:
            return self._token is None
        # The time that this takes depends only on the length of the second argument, so it leaks nothing.
        return hmac.compare_digest(self._token.encode(), token.encode("utf-8", "surrogatepass"))

    def check(self, token: str | None, job: str) -> None:
        """Raises unless the token opens the job."""
        if self._token is None or self.opens_all(token):
            return
        if token is None or (expiry := expiry_of(token)) is None:
            raise AuthError("the server did not accept the token")
        if not hmac.compare_digest(token, job_token(self._token, job, expiry)):
            raise AuthError(f"the server did not accept the token for job {job!r}: it is another job's or server's")
        self._check_expiry(job, expiry)

    def _check_expiry(self, job: str, expiry: int) -> None:
        if expiry and (age := self.unix_time() - expiry) >= 0:
            raise AuthError(f"the token for job {job!r} expired {age:.0f} s ago: get a new one from `rdzv token`")
