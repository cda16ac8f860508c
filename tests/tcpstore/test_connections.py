"""What holds for the server's TCPStore port and for a relay alike."""

import struct
from contextlib import suppress
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.protocol.tcpstore import GREETING, Command, CommandReader, encode_blobs, encode_number
from rendezvous.core.base.limits import Limits
from tests.support import tcpstore as wire
from tests.support.tcpstore import RawClient, request, stock_client
from tests.support.waiting import in_background, on_each

EVERY_REQUEST = [
    (wire.GREETING, Command("validate", [], [])),
    (request(wire.SET, b"k", b""), Command("set", [b"k"], [b""])),
    (request(wire.COMPARE_SET, b"k", b"old", b"new"), Command("compare_set", [b"k"], [b"old", b"new"])),
    (request(wire.GET, b""), Command("get", [b""], [])),
    (request(wire.ADD, b"k", -5), Command("add", [b"k"], [], -5)),
    (request(wire.CHECK, []), Command("check", [], [])),
    (request(wire.WAIT, [b"a", b"b"]), Command("wait", [b"a", b"b"], [])),
    (request(wire.NUM_KEYS), Command("num_keys", [], [])),
    (request(wire.DELETE, b"k"), Command("delete_key", [b"k"], [])),
    (request(wire.APPEND, b"k", b"v"), Command("append", [b"k"], [b"v"])),
    (request(wire.MULTI_GET, [b"a"]), Command("multi_get", [b"a"], [])),
    (request(wire.MULTI_SET, 2, b"a", b"1", b"b", b"2"), Command("multi_set", [b"a", b"b"], [b"1", b"2"])),
    (request(wire.CANCEL_WAIT), Command("cancel_wait", [], [])),
    (request(wire.PING) + b"abcd", Command("ping", [], [b"abcd"])),
    (request(wire.QUEUE_PUSH, b"q", b"v"), Command("queue_push", [b"q"], [b"v"])),
    (request(wire.QUEUE_POP, b"q"), Command("queue_pop", [b"q"], [])),
    (request(wire.QUEUE_LEN, b"q"), Command("queue_len", [b"q"], [])),
    (request(wire.LIST_KEYS), Command("list_keys", [], [])),
    (request(wire.BARRIER, b"b", 4), Command("barrier", [b"b"], [], 4)),
]
STREAM = b"".join(data for data, _ in EVERY_REQUEST)


def parsed(cuts):
    reader, commands = CommandReader(Limits().tcpstore_bounds), []
    for start, stop in zip([0, *cuts], [*cuts, len(STREAM)], strict=True):
        reader.feed(STREAM[start:stop])
        commands += iter(reader.next_command, None)
    return commands


def test_all_19_requests_parse_the_same_when_split_at_any_byte():
    expected = [command for _, command in EVERY_REQUEST]
    assert len(expected) == 19
    assert all(parsed([cut]) == expected for cut in range(len(STREAM)))
    assert parsed(range(len(STREAM))) == expected


@given(st.lists(st.integers(0, len(STREAM))))
def test_or_at_several(cuts):
    assert parsed(sorted(cuts)) == parsed([])


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 2)), max_size=60))
def test_or_when_the_parsing_lags_behind_the_reads(steps):
    reader, commands, fed = CommandReader(Limits().tcpstore_bounds), [], 0
    for length, count in steps:
        if data := STREAM[fed : fed + length]:
            reader.feed(data)
        fed += length
        commands += islice(iter(reader.next_command, None), count)
    commands += iter(reader.next_command, None)
    whole = CommandReader(Limits().tcpstore_bounds)
    whole.feed(STREAM[: fed or 1])
    assert commands == list(iter(whole.next_command, None))


def test_a_value_that_trickles_in_is_not_looked_at_until_it_is_whole(monkeypatch):
    reader, waits, wait = CommandReader(Limits().tcpstore_bounds), [], CommandReader._wait
    monkeypatch.setattr(CommandReader, "_wait", lambda *arguments: waits.append(wait(*arguments)))
    commands = []
    for byte in wire.GREETING + request(wire.SET, b"k", bytes(10_000)):
        reader.feed(bytes([byte]))
        commands += iter(reader.next_command, None)
    assert (commands[1].values, len(waits) < 10) == ([bytes(10_000)], True)


@pytest.mark.parametrize(
    "data",
    [
        request(wire.GET, 8193),
        request(wire.SET, b"k", 2**24 + 1),
        request(wire.SET, b"k", -1),
        request(wire.WAIT, 131_073),
        request(wire.MULTI_SET, -1),
        request(wire.MULTI_SET, 5, *[b"k", bytes(2**24)] * 3, b"k", 2**24),
        request(wire.SET, b"junk", b"abc") + request(wire.ADD, b"junk", 1),
        request(wire.SET, b"long", b" " * 64 + b"1") + request(wire.ADD, b"long", 1),
        request(wire.WAIT, [b"never"]) * 65,
        request(19),
        wire.GREETING,
    ],
    ids=[
        "key",
        "value",
        "huge",
        "count",
        "huge count",
        "total",
        "add",
        "long counter",
        "waits",
        "opcode",
        "second greeting",
    ],
)
def test_what_is_past_a_limit_or_wrong_closes_only_that_connection(port, data):
    with RawClient(port) as bystander, RawClient(port) as offender:
        bystander.send(wire.WAIT, [b"/k"])
        assert bystander.heard() == b""
        with suppress(ConnectionError):
            offender.socket.sendall(data)
        assert offender.read(1) == b""
        stock_client(port).set("k", "")
        assert bystander.read(1) == b"\0"


def test_a_write_that_the_server_refuses_closes_the_connection(our_port):
    with our_port(max_job_bytes=10_000) as port, RawClient(port) as client:
        client.send(wire.SET, b"k", bytes(10_000))
        assert client.read(1) == b""


def test_the_last_writes_of_a_client_that_hangs_up_at_once_all_count(port):
    with RawClient(port) as hasty:
        hasty.heard()  # PyTorch's client starts with a round trip too. A closed socket has no user to ask for.
        hasty.socket.sendall(request(wire.APPEND, b"/k", b"x") * 5000 + request(wire.SET, b"/done", b""))
    store = stock_client(port)
    store.wait(["done"])
    assert store.get("k") == b"x" * 5000


def test_pipelined_requests_are_answered_in_order_to_a_slow_reader(port):
    value = bytes(2**20)
    with RawClient(port) as client:
        client.send(wire.SET, b"k", value)
        client.socket.sendall((request(wire.ADD, b"n", 1) + request(wire.GET, b"k")) * 50)
        for count in range(1, 51):
            assert client.read(16 + len(value)) == struct.pack("=qq", count, len(value)) + value


def test_keys_that_are_no_text_stay_apart(port):
    keys = [b"\xff", b"\0\xc3\xbf", b"\xc3\xbf", b"\0\xff"]
    with RawClient(port) as client:
        for key in keys:
            client.send(wire.SET, key, key)
        client.send(wire.MULTI_GET, keys)
        client.send(wire.LIST_KEYS)
        assert client.heard() == request(0, *keys, keys)[1:]


@pytest.mark.needs_torch("Store.barrier", "Store.queue_pop")
def test_blocking_pops_each_get_one_item_and_a_barrier_holds(port):
    def work(index):
        store = stock_client(port)
        store.add("arrived", 1)
        store.barrier("all", 8)
        assert store.add("arrived", 0) == 8
        return store.queue_pop("q")

    popping = in_background(on_each, range(8), work)
    with RawClient(port) as pusher:
        for index in range(8):
            pusher.send(wire.QUEUE_PUSH, b"/q", b"%d" % index)
        assert sorted(popping.result()) == [b"%d" % index for index in range(8)]


def test_a_list_of_keys_that_is_known_is_not_taken_for_one_that_only_starts_alike():
    def read(keys, bounds):
        (reader := CommandReader(bounds)).feed(
            GREETING + b"\x06" + encode_number(len(keys)) + encode_blobs(keys) + b"\x07"
        )
        return [(each.name, each.keys) for each in iter(reader.next_command, None)][1:]

    keys, bounds = [b"/default_pg/%d" % n for n in range(40)], Limits().tcpstore_bounds
    for each in (keys, keys, [*keys[:-1], b"/default_pg/xx"], keys):
        assert read(each, bounds) == [("wait", each), ("num_keys", [])]
    with pytest.raises(rdzv.LimitError):
        read(keys, bounds._replace(max_key_bytes=13))
