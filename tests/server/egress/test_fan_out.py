"""A fan-out to a large job is written in slices, which costs nobody a reply or its order."""

import asyncio
import os
from contextlib import ExitStack

import pytest

import rendezvous
from rendezvous.server.egress.fan_out import FanOut
from tests.support.waiting import parked, wait_until
from tests.support.wire import Wire, frame, join_arguments

SIZE = 20
ARRIVAL, RELEASE = frame(2, 0, "barrier", [1, "b", []]), [2, "ok", None]


@pytest.fixture(autouse=True)
def two_writes_a_turn(monkeypatch):
    monkeypatch.setattr("rendezvous.server.egress.fan_out._WRITES_A_TURN", 2)


class Connection:
    def __init__(self, number, written):
        self.send = lambda replies: written.extend((number, reply) for reply in replies)


async def test_a_slice_goes_in_each_turn_and_the_first_is_the_two_ends():
    written = []
    connections = {number: Connection(number, written) for number in range(8)}
    FanOut(connections).send({number: ["ok"] for number in connections})
    del connections[4]
    for expected in ([0, 7], [1, 2], [3], [5, 6], []):
        assert [number for number, _ in written] == expected
        written.clear()
        await asyncio.sleep(0)


async def test_two_fan_outs_keep_their_order_and_share_the_slices():
    written = []
    deliveries = FanOut({number: Connection(number, written) for number in range(9)})
    deliveries.send({number: ["first"] for number in range(7)})
    deliveries.send({number: ["second"] for number in range(5, 9)})
    assert written == [(0, "first"), (6, "first"), (5, "first"), (5, "second"), (8, "second")]
    for count in (7, 9, 11, 11):
        await asyncio.sleep(0)
        assert len(written) == count


@pytest.fixture
def all_but_one_in_a_barrier():
    with ExitStack() as stack, rendezvous.serve() as server:
        wires = [stack.enter_context(Wire(server.port)).greet() for _ in range(SIZE)]
        for index, wire in enumerate(wires):
            wire.socket.sendall(frame(1, 0, "join", join_arguments(SIZE, f"m{index}")))
        assert [wire.read()[2][1] for wire in wires] == list(range(SIZE))
        for wire in wires[:-1]:
            wire.socket.sendall(ARRIVAL)
        wait_until(lambda: parked(server) == SIZE - 1)
        yield server, wires


def test_a_request_that_comes_during_a_fan_out_is_answered_before_its_end(all_but_one_in_a_barrier, monkeypatch):
    (server, wires), writes, write = all_but_one_in_a_barrier, [], os.write

    def write_and_interrupt(descriptor, data):
        if not writes:
            other.send("get", 0, "k")
        writes.append(b"value" in data)
        return write(descriptor, data)

    with Wire(server.port).greet() as other, monkeypatch.context() as patch:
        other.send("set", 0, "k", b"value")
        other.read()
        patch.setattr(os, "write", write_and_interrupt)
        wires[-1].socket.sendall(ARRIVAL)
        assert ([wire.read() for wire in wires], other.read()[2]) == ([RELEASE] * SIZE, b"value")
    assert writes.index(True) < SIZE / 2


@pytest.fixture
def release_put_off(all_but_one_in_a_barrier, monkeypatch):
    server, wires = all_but_one_in_a_barrier
    monkeypatch.setattr(FanOut, "_take_turn", lambda self: None)
    wires[-1].socket.sendall(ARRIVAL)
    wait_until(lambda: not parked(server))
    return server, wires


def test_one_that_is_hung_up_on_first_gets_what_was_put_off(release_put_off):
    _, wires = release_put_off
    wires[SIZE // 2].socket.sendall(frame(0, 0, "bye", [None, ""]))
    assert wires[SIZE // 2].read_to_end() == [RELEASE]


def test_a_server_that_stops_first_ends_the_fan_out(release_put_off):
    server, wires = release_put_off
    server.stop()
    assert [wire.read_to_end() for wire in wires] == [[RELEASE]] * SIZE
