"""The client's side of the proof of the token, on one connection. Until it is given, the peer may be anyone."""

from __future__ import annotations

import hmac
import os
from typing import Any

from rdzv.protocol.errors import AuthError, Error, InvalidRequest
from rdzv.protocol.messages import VERSION, Hello
from rdzv.protocol.tokens import NONCE_BYTES, REMEDIES, expiry_of, is_job_token, narrowed, proofs
from rdzv.session.credentials import Token

_REFUSALS: dict[str, type[Error]] = {"AuthError": AuthError, "InvalidRequest": InvalidRequest}


class Greeting:
    def __init__(self, job: str, token: Token | None) -> None:
        self._job, self._token = job, token
        self._key = "" if token is None else narrowed(token.text, job)
        self._nonce = os.urandom(NONCE_BYTES)
        self.hello = Hello(VERSION, job, expiry_of(self._key) or 0, None if token is None else self._nonce)

    def answer(self, challenge: Any) -> bytes | None:
        """Returns this client's proof. Raises `AuthError`, whose text continues the server's endpoint."""
        if (token := self._token) is None:
            return None
        match challenge:
            case [bytes(nonce), bytes(their_proof)]:
                expected, proof = proofs(self._key, self._nonce, nonce)
                if hmac.compare_digest(expected, their_proof):
                    return proof
                doubt = f", which may be for another job than {self._job!r}" * is_job_token(token.text)
                raise AuthError(f"has another token than this host ({token.source}{doubt}): {REMEDIES}")
        raise AuthError(
            "is open to anyone, so it cannot prove that it is yours: start it with the RDZV_TOKEN of this host, "
            "or pass --insecure here too (RDZV_INSECURE=1, or insecure=True)"
        )


def refusal_in(kind: str, payload: Any) -> Error | None:
    """A peer that has proved nothing may say why it will not go on. It cannot say how a job has ended."""
    match kind, payload:
        case "refused", [str(name), str(text), _] if name in _REFUSALS:
            return _REFUSALS[name](text)
    return None
