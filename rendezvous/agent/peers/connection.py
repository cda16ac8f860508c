"""One connection between two agents: its frames, and the proof that both ends belong to the job.

A frame is four bytes of length and a body, which is a msgpack array or a piece of a snapshot. The key comes from the
job's token and a secret that the server gives to one generation, so an agent of another launch, or one with a token
that the server no longer takes, has none. It also holds the rank or the name that is called, since a wrong address may
lead to another agent of the job. After the proof, each body is sealed with AES-GCM, under a key for each direction.

    hello VERSION GENERATION NONCE CALLER BY_NAME    challenge NONCE PROOF, or no REASON
    proof PROOF
"""

from __future__ import annotations

import asyncio
import hmac
import os
import socket
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import msgpack

from rdzv.aio.timeouts import within
from rdzv.host import as_endpoint, literal_address, look_up
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.messages import VERSION, Peer, Peers
from rdzv.protocol.tokens import NONCE_BYTES, link_key, narrowed, proofs

ANSWER_SECONDS = 3.0
PIECE_BYTES = 2**19
_GREETING_BYTES_MAX, _FRAME_BYTES_MAX = 1024, 2**20
_UNSENT_BYTES_MAX = 2 * _FRAME_BYTES_MAX

# A member's rank, a spare's name, or None from one that checks the network or moves snapshots.
Caller = int | str | None


class Rejected(ConnectionError):
    """Something answered, but not as an agent of this generation. The text continues a sentence about it."""


class Unanswered(ConnectionError):
    """The other host accepted the connection, so the network works, but its agent is busy or not ready."""


class Keys(NamedTuple):
    job: str
    token: str | None  # the server's or the job's; None if the job is open

    def for_link(self, peers: Peers, callee: int | str) -> str:
        token = "" if self.token is None else narrowed(self.token, self.job)
        return f"{link_key(token, peers.secret, peers.correction).hex()} {callee!r}"


class Seat(NamedTuple):
    """How an agent can be called."""

    peers: Peers | None  # of the latest generation that it has heard of
    rank: int | None  # if it is a member of that
    name: str


class _Cipher:
    """For one direction. The frames are numbered, so none can be dropped, repeated or moved."""

    def __init__(self, key: str, label: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # A job of one host starts sooner without it.

        self._aes = AESGCM(hmac.digest(key.encode(), label, "sha256"))
        self._numbers = (each.to_bytes(12, "big") for each in count())

    def seal(self, body: bytes) -> bytes:
        return self._aes.encrypt(next(self._numbers), body, None)

    def open(self, body: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._aes.decrypt(next(self._numbers), body, None)
        except InvalidTag:
            raise Rejected("sent bytes that were changed on the way") from None


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sending: _Cipher | None = None
        self._receiving: _Cipher | None = None

    @property
    def segment_bytes(self) -> int:
        """The most that TCP puts in one packet here."""
        size: int = self._writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        return size

    def send(self, *message: object) -> None:
        """It never waits. A peer that reads nothing loses the connection."""
        if self._writer.transport.get_write_buffer_size() > _UNSENT_BYTES_MAX:
            self.abort()
        self._write(msgpack.packb(message))

    async def receive(self) -> Any:
        """Raises `OSError`."""
        try:
            return msgpack.unpackb(await self.receive_piece())
        except (ValueError, TypeError):
            raise Rejected("is not an agent of rdzv") from None

    async def send_piece(self, piece: bytes) -> None:
        """Of at most `PIECE_BYTES`. Raises `OSError`."""
        self._write(piece)
        await self._writer.drain()

    async def receive_piece(self) -> bytes:
        """Raises `OSError`."""
        try:
            length = int.from_bytes(await self._reader.readexactly(4), "big")
            if length > (_GREETING_BYTES_MAX if self._receiving is None else _FRAME_BYTES_MAX):
                raise Rejected("is not an agent of rdzv")
            body = await self._reader.readexactly(length)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("it closed the connection") from None
        return body if self._receiving is None else self._receiving.open(body)

    def _write(self, body: bytes) -> None:
        if not self._writer.is_closing():
            body = body if self._sending is None else self._sending.seal(body)
            self._writer.write(len(body).to_bytes(4, "big") + body)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    async def greet(self, keys: Keys, peers: Peers, caller: Caller, callee: int | str) -> None:
        nonce, key = os.urandom(NONCE_BYTES), keys.for_link(peers, callee)
        self.send("hello", VERSION, peers.generation, nonce, caller, isinstance(callee, str))
        match await self.receive():
            case ["challenge", bytes(their_nonce), bytes(their_proof)]:
                expected, proof = proofs(key, nonce, their_nonce)
                if not hmac.compare_digest(expected, their_proof):
                    raise Rejected("is another agent")
                self.send("proof", proof)
                self._sending, self._receiving = _ciphers(key, nonce + their_nonce)
            case ["no", _]:
                raise Unanswered("is not in this generation")
            case _:
                raise Rejected("is not an agent of rdzv")

    async def admit(self, keys: Keys, seat: Callable[[], Seat]) -> tuple[Caller, int]:
        """Returns who calls, and in which generation. Raises `OSError` for a stranger."""
        match await self.receive():
            case ["hello", version, generation, bytes(nonce), int() | str() | None as caller, bool(by_name)]:
                peers, rank, name = seat()
                callee = name if by_name else rank
                if version != VERSION or peers is None or peers.generation != generation or callee is None:
                    self.send("no", "another version or generation")
                    raise Rejected("is of another generation")
                own_nonce, key = os.urandom(NONCE_BYTES), keys.for_link(peers, callee)
                proof, expected = proofs(key, nonce, own_nonce)
                self.send("challenge", own_nonce, proof)
                match await self.receive():
                    case ["proof", bytes(theirs)] if hmac.compare_digest(expected, theirs):
                        self._receiving, self._sending = _ciphers(key, nonce + own_nonce)
                        return caller, peers.generation
        raise Rejected("has not proved that it is of this job")


def _ciphers(key: str, nonces: bytes) -> tuple[_Cipher, _Cipher]:
    return _Cipher(key, b"rdzv from caller" + nonces), _Cipher(key, b"rdzv to caller" + nonces)


async def connect(endpoint: Endpoint) -> Connection:
    """Raises `OSError`. Like a worker, it tries each address of a name."""
    addresses = literal_address(endpoint) or await within(ANSWER_SECONDS, asyncio.wrap_future(look_up(endpoint)))
    error = OSError("it has no address")
    for address in addresses:
        try:
            opening = asyncio.open_connection(*as_endpoint(address), limit=PIECE_BYTES)
            return Connection(*await within(ANSWER_SECONDS, opening))
        except OSError as each:
            error = each
    raise error


async def dial(peer: Peer, keys: Keys, peers: Peers, caller: Caller) -> Connection:
    """Raises `OSError`."""
    return await dial_agent(Endpoint(peer.address, peer.port), peer.rank, keys, peers, caller)


async def dial_agent(place: Endpoint, callee: int | str, keys: Keys, peers: Peers, caller: Caller) -> Connection:
    """By its rank, or by its name, which a spare has too."""
    connection = await connect(place)
    try:
        await within(ANSWER_SECONDS, connection.greet(keys, peers, caller, callee))
    except BaseException as error:
        connection.abort()
        if isinstance(error, TimeoutError):
            raise Unanswered("did not answer") from None
        raise
    return connection
