"""One connection between two agents: its frames, and the proof that both ends belong to the job.

A frame is four bytes of length and a msgpack array. The key is the job's token together with a secret that the server
gives to one generation, so an agent of another launch, or one with a token that the server no longer takes, has none.
It also holds the rank that is called, since a wrong address may lead to another agent of the job.

    hello VERSION GENERATION EXPIRY NONCE CALLER    challenge EXPIRY NONCE PROOF, or no REASON
    proof PROOF
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from rdzv.aio.timeouts import within
from rdzv.host import literal_address, look_up
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.messages import VERSION, Peer, Peers
from rdzv.protocol.tokens import NONCE_BYTES, expiry_of, job_token, proofs

ANSWER_SECONDS = 3.0
_GREETING_BYTES_MAX, _FRAME_BYTES_MAX = 1024, 2**20
_UNSENT_BYTES_MAX = 2 * _FRAME_BYTES_MAX

Caller = int | str | None  # a member's rank, a spare's name, or None from one that only checks the network


class Rejected(ConnectionError):
    """Something answered, but not as an agent of this generation. The text continues a sentence about it."""


class Unanswered(ConnectionError):
    """The other host accepted the connection, so the network works, but its agent is busy or not ready."""


class Keys(NamedTuple):
    job: str
    token: str | None  # the server's or the job's; None if the job is open

    @property
    def expiry(self) -> int | None:
        """None if it can make the job's token of any expiry."""
        return None if self.token is None else expiry_of(self.token)

    def for_link(self, peers: Peers, expiry: int, rank: int) -> str:
        token = self.token or ""
        if self.token is not None and self.expiry is None:
            token = job_token(token, self.job, expiry)
        return f"{token} link {peers.secret.hex()} {rank}"


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._frame_bytes_max = _GREETING_BYTES_MAX

    @property
    def segment_bytes(self) -> int:
        """The most that TCP puts in one packet here."""
        size: int = self._writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        return size

    def send(self, *message: object) -> None:
        """It never waits. A peer that reads nothing loses the connection."""
        if self._writer.transport.get_write_buffer_size() > _UNSENT_BYTES_MAX:
            self.abort()
        if not self._writer.is_closing():
            body = msgpack.packb(message)
            self._writer.write(len(body).to_bytes(4, "big") + body)

    async def receive(self) -> Any:
        """Raises `OSError`."""
        try:
            if (length := int.from_bytes(await self._reader.readexactly(4), "big")) > self._frame_bytes_max:
                raise Rejected("is not an agent of rdzv")
            return msgpack.unpackb(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("it closed the connection") from None
        except (ValueError, TypeError):
            raise Rejected("is not an agent of rdzv") from None

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def greet(self, keys: Keys, peers: Peers, caller: Caller, rank: int) -> None:
        nonce = os.urandom(NONCE_BYTES)
        self.send("hello", VERSION, peers.generation, keys.expiry, nonce, caller)
        match await self.receive():
            case ["challenge", int(expiry), bytes(their_nonce), bytes(their_proof)]:
                expected, proof = proofs(keys.for_link(peers, expiry, rank), nonce, their_nonce)
                if not hmac.compare_digest(expected, their_proof):
                    raise Rejected("is another agent, or has a token with another expiry")
                self.send("proof", proof)
                self._frame_bytes_max = _FRAME_BYTES_MAX
            case ["no", _]:
                raise Unanswered("is not in this generation")
            case _:
                raise Rejected("is not an agent of rdzv")

    async def admit(self, keys: Keys, seat: Callable[[], tuple[Peers | None, Caller]]) -> Caller:
        """`seat` gives this agent's generation and rank. Raises `OSError` for a stranger."""
        match await self.receive():
            case ["hello", version, generation, int() | None as expiry, bytes(nonce), int() | str() | None as caller]:
                peers, rank = seat()
                if version != VERSION or peers is None or peers.generation != generation or not isinstance(rank, int):
                    self.send("no", "another version or generation")
                    raise Rejected("is of another generation")
                expiry, own_nonce = (expiry if keys.expiry is None else keys.expiry) or 0, os.urandom(NONCE_BYTES)
                proof, expected = proofs(keys.for_link(peers, expiry, rank), nonce, own_nonce)
                self.send("challenge", expiry, own_nonce, proof)
                match await self.receive():
                    case ["proof", bytes(theirs)] if hmac.compare_digest(expected, theirs):
                        self._frame_bytes_max = _FRAME_BYTES_MAX
                        return caller
        raise Rejected("has not proved that it is of this job")


async def connect(endpoint: Endpoint) -> Connection:
    """Raises `OSError`. Like a worker, it tries each address of a name."""
    addresses = literal_address(endpoint) or await within(ANSWER_SECONDS, asyncio.wrap_future(look_up(endpoint)))
    error = OSError("it has no address")
    for family, (host, port, *more) in addresses:
        scope = f"%{more[1]}" if more and more[1] else ""
        try:
            opening = asyncio.open_connection(host + scope, port, family=family)
            return Connection(*await within(ANSWER_SECONDS, opening))
        except OSError as each:
            error = each
    raise error


async def dial(peer: Peer, keys: Keys, peers: Peers, caller: Caller) -> Connection:
    """Raises `OSError`."""
    connection = await connect(Endpoint(peer.address, peer.port))
    try:
        await within(ANSWER_SECONDS, connection.greet(keys, peers, caller, peer.rank))
    except BaseException as error:
        connection.abort()
        if isinstance(error, TimeoutError):
            raise Unanswered("did not answer") from None
        raise
    return connection
