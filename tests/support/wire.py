"""A client written from docs/protocol.md alone, with a socket and msgpack."""

import hmac
import os
import socket
import struct
from pathlib import Path

import msgpack

from tests.support.waiting import PATIENCE

NONCE = os.urandom(16)


def frame(*message):
    body = msgpack.packb(message)
    return struct.pack(">I", len(body)) + body


def hello(job="job", version=2, nonce=NONCE):
    return frame(0, 0, "hello", [version, job, 0, nonce])


def opening(proof=None, session=None, attempt=1, resume=False, ttl=600, grace=1, workers_of=0):
    return frame(0, 0, "open", [proof, session or os.urandom(16), attempt, resume, ttl, grace, "::1", workers_of])


def proof_for(challenge, job="job", token=None):
    """`token` is the server's."""
    if challenge is None:
        return None
    token = token or os.environ.get("RDZV_TOKEN") or Path(os.environ["XDG_CONFIG_HOME"], "rdzv/token").read_text()
    key = b"job.0." + hmac.digest(token.strip().encode(), f"0.{job}".encode(), "sha256").hex().encode()
    assert challenge[1] == hmac.digest(key, b"rdzv server" + NONCE + challenge[0], "sha256")
    return hmac.digest(key, b"rdzv client" + NONCE + challenge[0], "sha256")


def join_arguments(size, name, host="host", policy=None, launch=None):
    return [
        size,
        size,
        1,
        5,
        60,
        None,
        None,
        name,
        host,
        None,
        0,
        None,
        1,
        "default",
        [],
        bool(launch),
        0,
        None,
        policy,
        launch,
    ]


class Wire:
    def __init__(self, port, receive_buffer=None):
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(("127.0.0.1", port))
        self._file = self.socket.makefile("rb")
        self._last_id = 0

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._file.close()
        self.socket.close()

    def opening(self, job="job", token=None, **fields):
        """Says hello, and returns the frame that answers the challenge."""
        self.socket.sendall(hello(job))
        _, event, challenge = self.read()
        assert event == "challenge", challenge
        return opening(proof_for(challenge, job, token), **fields)

    def greet(self, **fields):
        self.socket.sendall(self.opening(**fields))
        assert self.read()[:2] == [0, "welcome"]
        return self

    def send(self, operation, *arguments, lane=0):
        self._last_id += 1
        self.socket.sendall(frame(self._last_id, lane, operation, arguments))

    def call(self, operation, *arguments):
        self.send(operation, *arguments)
        return self.read()[1:]

    def read(self):
        """The next message, or None once the server has hung up."""
        try:
            header = self._file.read(4)
            return msgpack.unpackb(self._file.read(*struct.unpack(">I", header))) if header else None
        except ConnectionResetError:
            return None

    def read_to_end(self):
        return list(iter(self.read, None))


def assert_heartbeats_and_reads_keep(look, port):
    with Wire(port).greet() as wire:
        generation = wire.call("join", *join_arguments(1, "name"))[1][0]
        wire.call("members", generation)  # frees the record of the join
        before = look()
        wire.socket.sendall(frame(0, 0, "ping", []))
        assert wire.read()[1] == "pong"
        assert wire.call("check", generation, ["key"]) == ["ok", False]
        assert look() == before
