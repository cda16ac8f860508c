"""The server's own transports keep asyncio's rules, and a system without epoll is served too."""

import asyncio
import os
import select
import socket
import struct
import time
import tracemalloc
from contextlib import ExitStack

import psutil
import pytest

import rdzv
import rendezvous
from rendezvous.core.core import Core
from rendezvous.server.net.epoll import EpollSockets
from tests.support.waiting import join_all, on_each, until
from tests.support.wire import Wire, frame, join_arguments

LARGE = os.urandom(8 * 2**20)

pytestmark = pytest.mark.skipif(not hasattr(select, "epoll"), reason="needs epoll")


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.events = []

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.events.append(data)
        if data == b"fail":
            raise KeyError

    def pause_writing(self):
        self.events.append("paused")

    def resume_writing(self):
        self.events.append("resumed")

    def connection_lost(self, exc):
        self.events.append("lost")


class Counting(EpollSockets):
    turns = 0

    def _take_turn(self):
        self.turns += 1
        super()._take_turn()


class Rig:
    def __init__(self, stack):
        self.stack, self.protocols = stack, []
        self.sockets = Counting(lambda seconds: None, print)
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1000)

    def new_protocol(self):
        self.protocols.append(Recorder())
        return self.protocols[-1]

    def dial(self):
        return self.stack.enter_context(socket.create_connection(self.listener.getsockname()))

    async def connect(self):
        count, peer = len(self.protocols), self.dial()
        await until(lambda: len(self.protocols) > count)
        return peer, self.protocols[-1]


@pytest.fixture
async def rig():
    descriptors = psutil.Process().num_fds()
    with ExitStack() as stack:
        made = Rig(stack)
        await made.sockets.listen(made.listener, made.new_protocol)
        yield made
        made.sockets.close()
    assert [protocol.events.count("lost") for protocol in made.protocols] == [1] * len(made.protocols)
    assert psutil.Process().num_fds() <= descriptors


async def test_a_crowd_is_accepted_and_read_in_one_turn(rig):
    for _ in range(100):
        rig.dial().sendall(b"hello")
    await until(lambda: [protocol.events for protocol in rig.protocols] == [[b"hello"]] * 100)
    assert rig.sockets.turns == 1


@pytest.fixture
async def crowd_at_the_door(rig, monkeypatch):
    """A hundred are accepted, and most are not yet admitted. Gives a connection from before them."""
    monkeypatch.setattr("rendezvous.server.net.epoll._ADMISSIONS_A_TURN", 2)
    monkeypatch.setattr("rendezvous.server.net.epoll.EVENTS_A_TURN", 4)
    earlier = await rig.connect()
    for _ in range(100):
        rig.dial().sendall(b"hello")
    while len(rig.protocols) == 1:
        await asyncio.sleep(0)
    return earlier


async def test_a_connection_does_not_queue_behind_a_crowd_that_came_later(rig, crowd_at_the_door):
    peer, earlier = crowd_at_the_door
    peer.sendall(b"quick")
    while not earlier.events:
        await asyncio.sleep(0)
    assert sum(bool(protocol.events) for protocol in rig.protocols) < 50
    await until(lambda: [protocol.events for protocol in rig.protocols[1:]] == [[b"hello"]] * 100)


async def test_those_not_yet_admitted_are_closed_with_the_listener(rig, crowd_at_the_door):
    waiting, descriptors = 101 - len(rig.protocols), psutil.Process().num_fds()
    rig.sockets.stop_listening()
    assert 0 < waiting < descriptors - psutil.Process().num_fds()


async def test_connections_send_small_writes_at_once(rig):
    _, protocol = await rig.connect()
    with socket.socket(fileno=os.dup(protocol.transport.fileno())) as copy:
        assert copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize(("closes", "events"), [(False, ["paused", "resumed"]), (True, ["paused", "lost"])])
async def test_what_cannot_go_at_once_goes_whole_and_in_order_even_after_a_close(rig, closes, events):
    peer, protocol = await rig.connect()
    protocol.transport.write(LARGE)
    protocol.transport.write(b"end")
    if closes:
        protocol.transport.close()
        protocol.transport.write(b"too late")
    with peer.makefile("rb") as file:
        assert await asyncio.to_thread(file.read, -1 if closes else len(LARGE) + 3) == LARGE + b"end"
    await until(lambda: protocol.events == events)


async def test_what_waits_for_many_readers_is_not_copied(rig):
    connections = [await rig.connect() for _ in range(10)]
    tracemalloc.start()
    try:
        for _, protocol in connections:
            protocol.transport.write(LARGE)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert all(protocol.transport.get_write_buffer_size() for _, protocol in connections)


async def test_a_reset_while_reading_is_paused_causes_no_busy_loop(rig):
    (peer, paused), (other, witness) = await rig.connect(), await rig.connect()
    paused.transport.pause_reading()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()
    other.sendall(b"later")
    await until(lambda: witness.events)
    for _ in range(10):
        await asyncio.sleep(0)
    assert (rig.sockets.turns, paused.events) == (1, [])
    paused.transport.resume_reading()
    await until(lambda: paused.events == ["lost"])


async def test_a_fault_in_one_protocol_ends_only_its_connection(rig, caplog):
    (first, failing), (second, sound) = await rig.connect(), await rig.connect()
    first.sendall(b"fail")
    second.sendall(b"fine")
    await until(lambda: (failing.events, sound.events) == ([b"fail", "lost"], [b"fine"]))
    assert "KeyError" in caplog.text


def test_a_member_that_reconnects_behind_a_crowd_is_not_given_up(monkeypatch):
    """Here the passing of time is the fault: the crowd takes twice the grace, in turns too short to be stalls."""
    monkeypatch.setattr("rendezvous.server.net.epoll._ADMISSIONS_A_TURN", 1)
    session, connected = os.urandom(16), Core.connected
    with ExitStack() as stack, rendezvous.serve() as server:
        with Wire(server.port).greet(session=session, grace=1) as member:
            generation = member.call("join", *join_arguments(1, "member"))[1][0]
            monkeypatch.setattr(Core, "connected", lambda *arguments: time.sleep(0.02) or connected(*arguments))
            for _ in range(100):
                stack.enter_context(Wire(server.port))
        member = stack.enter_context(Wire(server.port)).greet(session=session, attempt=2, resume=True)
        member.socket.sendall(frame(2, 0, "barrier", [generation, "b", []]))
        assert [member.read()[1] for _ in range(2)] == ["waiting", "ok"]


def test_a_goodbye_that_shares_a_read_with_a_request_ends_the_session_first(server):
    with Wire(server.port).greet() as wire:
        wire.socket.sendall(frame(0, 0, "bye", [None, ""]) + frame(1, 0, "set", [0, "k", b"v"]))
        assert wire.read_to_end() == []
    with rdzv.Store("job") as store:
        assert not store.check("k")


def test_a_join_gets_its_welcome_and_its_seat_in_one_write(monkeypatch):
    writes, write = [], os.write
    monkeypatch.setattr("rendezvous.server.egress.fan_out._HOLD_SECONDS", 600)
    with rendezvous.serve() as server, ExitStack() as stack:
        monkeypatch.setattr(os, "write", lambda to, data: writes.append(bytes(data)) or write(to, data))
        wires = [stack.enter_context(Wire(server.port)) for _ in range(20)]
        for index, wire in enumerate(wires):
            wire.socket.sendall(wire.opening() + frame(1, 0, "join", join_arguments(20, f"m{index}")))
        assert [(wire.read()[1], wire.read()[2][1]) for wire in wires] == [("welcome", rank) for rank in range(20)]
    assert sum(b"welcome" in data or b"ok" in data for data in writes) == 20


def test_a_system_without_epoll_gets_the_loops_own_transports(monkeypatch):
    monkeypatch.delattr(select, "epoll")

    def member(group):
        with group:
            return group.broadcast(LARGE if group.rank == 0 else None) == LARGE

    with rendezvous.serve() as server:
        assert not isinstance(server.server._sockets, EpollSockets)
        assert on_each(join_all(3, endpoint=server.endpoint), member) == [True] * 3
