"""Bad input costs its sender the request or the connection, and nobody else anything."""

import random
import socket
import struct
import time
from contextlib import suppress

import psutil
import pytest

import rdzv
import rendezvous
from rendezvous.core.kv.store import Store
from tests.support.waiting import in_background, peek, wait_until
from tests.support.wire import Wire, frame, hello, opening


def framed(body):
    return struct.pack(">I", len(body)) + body


@pytest.fixture
def bystander(server):
    """A client with a call waiting all through the test, which must then end well on the same connection."""
    with Wire(server.port) as wire:
        wire.greet(job="bystander").send("get", 0, "k", lane=1)
        yield
        wire.send("set", 0, "k", b"unharmed")
        assert [wire.read(), wire.read()] == [[2, "ok", None], [1, "ok", b"unharmed"]]


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n", "speaks the rdzv protocol"),
        (b"\x16\x03\x01\x02\x00\x01", "speaks the rdzv protocol"),
        (random.Random(0).randbytes(100), "speaks the rdzv protocol"),
        (struct.pack(">I", 4097), "speaks the rdzv protocol"),
        (framed(b""), "speaks the rdzv protocol"),
        (framed(b"\x91" * 4000), "speaks the rdzv protocol"),
        (framed(b"\xa3abc"), "must be [id, lane, operation, arguments]"),
        (frame(1, 0, "get", [0, "k"]), "first request must be hello"),
        (hello(version=1), "version 1, and the server 2"),
        (hello(job="evil\n\x1b[2J"), "job must be a string"),
        (hello(nonce=b"short"), "nonce must be 16 random bytes"),
        (hello(nonce=None), "asks for a token"),
        (hello() + frame(1, 0, "get", [0, "k"]), "second request must be open"),
        (hello() + opening(), "has another token"),
        (hello() + opening(bytes(32)), "has another token"),
        (hello() + opening(ttl=float("nan")), "ttl must be at least"),
        (hello() + struct.pack(">I", 4097), "speaks the rdzv protocol"),
        (("in a session", b"\xff\xff\xff\xff"), "--max-frame-bytes"),
        (("in a session", framed(b"\x91" * 100_000)), "not a request in msgpack"),
        (("in a session", framed(b"\x94\x01\x00\xa1\xff\x90")), "not a request in msgpack"),
        (("in a session", frame(1, 65536, "get", [0, "k"])), "must be [id, lane"),
        (("in a session", frame(0, 0, "get", [0, "k"])), "above 0"),
        (("in a session", hello()), "only once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_the_protocol_costs_the_connection(server, bystander, caplog, data, told):
    with Wire(server.port) as wire:
        wire.socket.sendall(wire.opening() + data[1] if isinstance(data, tuple) else data)
        _, kind, (_, message, _) = wire.read_to_end()[-1]
    assert (kind, told in message) == ("refused", True)
    wait_until(lambda: told in caplog.text)
    assert "\x1b" not in caplog.text


def test_a_wrong_type_costs_only_the_request(server, bystander):
    with Wire(server.port) as wire:
        assert wire.greet().call("set", 0, 5, b"v") == [
            "error",
            ["InvalidRequest", "key must be a string, not int", {}],
        ]
        assert wire.call("add", 0, "n", 2) == ["ok", 2]


def test_a_cut_frame_has_no_effect(server, bystander):
    with Wire(server.port) as wire:
        wire.greet().socket.sendall(frame(1, 0, "set", [0, "k", b"value"])[:-1])
        wire.socket.shutdown(socket.SHUT_WR)
        assert wire.read_to_end() == []
    with rdzv.Store("job") as store:
        assert store.keys() == []


def test_requests_may_come_a_byte_at_a_time_or_thousands_at_once(server):
    with Wire(server.port) as wire:
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for byte in wire.opening() + frame(1, 0, "add", [0, "n", 1]):
            wire.socket.sendall(bytes([byte]))
        sending = in_background(
            wire.socket.sendall, b"".join(frame(n, 0, "add", [0, "n", 1]) for n in range(2, 20_001))
        )
        assert [wire.read() for _ in range(20_001)][1:] == [[n, "ok", n] for n in range(1, 20_001)]
        sending.result()


def test_a_peer_that_never_greets_is_dropped():
    with rendezvous.serve(greeting_seconds=0.05) as server, Wire(server.port) as wire:
        wire.socket.sendall(hello()[:10])
        assert wire.read() is None


def test_a_flood_of_junk_is_a_few_lines_in_the_log(daemon):
    for _ in range(300):
        with Wire(daemon.port) as wire:
            wire.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
            wire.read_to_end()
    daemon.process.terminate()
    daemon.succeeds()
    assert daemon.stderr.count("dropped the connection from 127.0.0.1") == 5
    assert "295 more connections" in daemon.stderr
    assert len(daemon.stderr.splitlines()) < 10


@pytest.mark.parametrize("request_", [("get", [0, "k"]), ("multi_get", [0, ["k"]])], ids=["get", "multi_get"])
def test_a_peer_that_does_not_read_is_not_read_and_loses_nothing(server, bystander, request_):
    value, count = bytes(2**20), 200

    def served(core):
        return max(
            request.id for s in core.sessions.values() if s.scope.job.name == "job" for request in s.lanes.values()
        )

    with Wire(server.port, receive_buffer=4096) as wire:
        wire.greet().call("set", 0, "k", value)
        wire.socket.sendall(b"".join(frame(number, 0, *request_) for number in range(2, count + 2)))
        wait_until(lambda: peek(server, served) > 1)
        with rdzv.Store("other") as store:
            for _ in range(2 * count):  # each is a turn of the loop in which the server could have served more
                store.add("turns")
        assert peek(server, served) < 20
        wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        assert [wire.read()[0] for _ in range(count)] == list(range(2, count + 2))


def test_a_stalled_reader_is_cut_off_when_its_lease_ends(daemon):
    server = psutil.Process(daemon.pid)
    before = server.num_fds()
    with Wire(daemon.port, receive_buffer=4096) as wire:
        wire.greet(ttl=2).call("set", 0, "k", bytes(2**23))
        with suppress(ConnectionError):
            wire.socket.sendall(b"".join(frame(number, 0, "get", [0, "k"]) for number in range(2, 10)))
        wait_until(lambda: server.num_fds() <= before + 1 and len(server.net_connections("tcp")) == 1)


def test_a_peer_with_slow_requests_does_not_keep_the_turn(server, monkeypatch):
    served, keys = [], Store.keys_under

    def slow_keys(self, prefix):
        served.append(prefix)
        time.sleep(0.01)  # stands for a scan of many keys
        return keys(self, prefix)

    monkeypatch.setattr(Store, "keys_under", slow_keys)
    with Wire(server.port) as greedy, Wire(server.port) as modest:
        modest.greet(job="other")
        greedy.greet().socket.sendall(b"".join(frame(number, 0, "keys", [0, "greedy"]) for number in range(1, 251)))
        wait_until(lambda: served)
        modest.call("keys", 0, "modest")
    assert served.index("modest") < 250
