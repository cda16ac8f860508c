"""The bytes that rdzv's client sends to its server, in the first generation of a job."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from typing import Any

from loadtest.hosts import CheckFailed
from loadtest.side_by_side.driver import Script, Step
from loadtest.side_by_side.stock_scripts import SLOTS
from rdzv.protocol.framing import decode_reply, encode_request, reply_frame, request_frame
from rdzv.protocol.messages import VERSION, Hello, JobSpec, MemberSpec, Open, RankAssignment
from rdzv.protocol.tokens import NONCE_BYTES, job_token, proofs
from rendezvous.core.base.limits import Limits

TOKEN = os.urandom(16).hex()
TTL_SECONDS = 15.0
PING: Step = request_frame(0, 0, encode_request("ping")), reply_frame(0, "pong")
WELCOME = reply_frame(0, "welcome", (VERSION, Limits().max_frame_bytes, None))

_HOSTS_PER_RACK = 32
_JOB_TOKEN = job_token(TOKEN, "job")
_NO_PROOF = bytes(range(32))
_CHALLENGE_BYTES = len(reply_frame(0, "challenge", (bytes(NONCE_BYTES), _NO_PROOF)))


def ranks_of(hosts: int) -> list[int]:
    """Shuffled, so that hosts do not arrive in rank order."""
    return random.Random(0).sample(range(hosts), hosts)


def joins(hosts: int, ttl: float = TTL_SECONDS, min_size: int | None = None) -> list[Script]:
    return [greet(rank, ttl, join(hosts, rank, 1, min_size), len(WELCOME) + 1) for rank in ranks_of(hosts)]


def start_up(hosts: int) -> list[Script]:
    close = call(2, "close")
    return [[*join, close] for join in joins(hosts)]


def call(request_id: int, operation: str, *arguments: Any, result: Any = None) -> Step:
    return request(request_id, operation, *arguments), reply_frame(request_id, "ok", result)


def request(request_id: int, operation: str, *arguments: Any) -> bytes:
    return request_frame(request_id, 0, encode_request(operation, (1, *arguments)))


def check_assignments(join_replies: Sequence[bytes]) -> None:
    for rank, received in zip(ranks_of(len(join_replies)), join_replies, strict=True):
        _, kind, payload = decode_reply(received[len(WELCOME) + 4 :])
        assignment = RankAssignment(*payload) if kind == "ok" else None
        if assignment is None or (assignment.rank, assignment.first_worker) != (rank, rank * SLOTS):
            raise CheckFailed(f"node{rank} was answered {payload!r:.200}")


def greet(rank: int, ttl: float, then: bytes, expected: bytes | int, attempt: int = 1) -> list[Step]:
    """It checks the server's proof and makes its own, as the client does. `then` goes in one write with that."""
    address, nonce = f"10.{rank >> 16}.{rank >> 8 & 255}.{rank & 255}", os.urandom(NONCE_BYTES)
    opening = Open(_NO_PROOF, _secret(rank), attempt, attempt > 1, ttl, 1.0, address, 0)
    template = request_frame(0, 0, encode_request("open", opening)) + then
    hello = request_frame(0, 0, encode_request("hello", Hello(VERSION, "job", 0, nonce)))
    return [(hello, _CHALLENGE_BYTES), (partial(_prove, nonce, template), expected)]


def _prove(nonce: bytes, template: bytes, challenge: bytes) -> bytes:
    if not challenge:  # For the server that does no work.
        return template
    _, _, (server_nonce, server_proof) = decode_reply(challenge[4:])
    expected, proof = proofs(_JOB_TOKEN, nonce, server_nonce)
    if server_proof != expected:
        raise CheckFailed("the server has not proved that it has the token")
    return template.replace(_NO_PROOF, proof, 1)


def join(hosts: int, rank: int, request_id: int, min_size: int | None) -> bytes:
    """An elastic job waits for all of its hosts too, since its last call is long."""
    job_spec = JobSpec(min_size or hosts, hosts, 1, 600.0 if min_size else 5.0, 60.0, None, None)
    name, topology = f"pid{1000 + rank}-{_secret(-1 - rank)[:6].hex()}", [f"rack{rank // _HOSTS_PER_RACK}"]
    member_spec = MemberSpec(name, f"node{rank}", None, 40000, None, SLOTS, "default", topology)
    return request_frame(request_id, 0, encode_request("join", (*job_spec, *member_spec, None, None, None)))


def _secret(number: int) -> bytes:
    """It is the same in each process, so that another can resume the session."""
    return sha256(b"%d" % number).digest()[:16]
