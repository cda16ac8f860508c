"""Each parser with the core behind it. Whatever the bytes, only an `rdzv.Error` may come of them, and how they are
split must not matter. These are the targets of both the property tests and the fuzzer."""

import struct

from rdzv.protocol.errors import Error
from rdzv.protocol.framing import FrameReader, decode_request
from rdzv.protocol.pmi import LineReader
from rdzv.protocol.tcpstore import GREETING, CommandReader
from tests.support.wire import frame, join_arguments
from tests.support.world import World

LIMITS = {"max_request_keys": 16, "max_job_members": 16, "max_value_bytes": 256, "max_key_bytes": 64}


def _splits(data):
    step = 1 + (data[-1] % 8 if data else 0)
    return [data], [data[start : start + step] for start in range(0, len(data), step)]


def _parsed_alike(parse, data):
    def up_to_an_error(chunks):
        found = []
        try:
            found.extend(parse(chunks))
        except Error:
            return found, True
        return found, False

    (whole, failed), (split, split_failed) = map(up_to_an_error, _splits(data))
    assert failed == split_failed
    assert failed or repr(whole) == repr(split)
    return whole


def _served(requests):
    """By one member of two. Afterwards another job must still be served, also by a restored core."""
    world = World(**LIMITS)
    sender, _ = world.group(2)
    for request in requests:
        if sender.connection:
            world.core.receive(sender.connection, request, world.now)
            world.settle()
    world.advance(1)
    world.restart()
    assert world.peer("other").on_job("add", "count", 1).result == 1


def native(data):
    def parse(chunks):
        reader = FrameReader()
        reader.max_bytes = 2**16
        for chunk in chunks:
            reader.feed(chunk)
            while (body := reader.next_frame()) is not None:
                yield decode_request(body, 16)

    messages = _parsed_alike(parse, data)
    _served(messages)
    return len(messages)


def tcpstore(data):
    def parse(chunks):
        reader = CommandReader(World(**LIMITS).core.limits.tcpstore_bounds)
        for chunk in (GREETING, *chunks):
            reader.feed(chunk)
            yield from iter(reader.next_command, None)

    commands = _parsed_alike(parse, data)[1:]
    _served(([100 + n, n, "tcpstore", [1, *command]] for n, command in enumerate(commands[:100])))
    return len(commands)


def pmi(data):
    def parse(chunks):
        reader = LineReader()
        for chunk in chunks:
            yield from reader.feed(chunk)

    lines = _parsed_alike(parse, data)
    _served(([100 + n, n, "pmi", [1, n % 2, n, line]] for n, line in enumerate(lines[:100])))
    return len(lines)


def _blob(data):
    return struct.pack("=Q", len(data)) + data


_REQUESTS = [
    ("join", join_arguments(2, "m0")),
    ("barrier", [1, "name", [0, 2]]),
    ("collective", [1, "scatter", 0, False, [b"a", b"b"]]),
    ("abort", [1, ["aborted", "reason", "detail", None, ""], False]),
    ("multi_set", [0, ["a", "b"], [b"1", b"2"]]),
    ("add", [0, "a", 1]),
    ("queue_pop", [1, "queue"]),
    ("cancel", []),
    ("members", [0]),
    ("close", [1]),
    ("bye", [None, ""]),
]
_PMI_LINES = "init pmi_version=1", "put key=k value=v", "get key=PMI_process_mapping", "barrier_in", "abort exitcode=1"

# Whole requests, to start from.
SAMPLES = {
    "native": [frame(100 + lane, lane, *request) for lane, request in enumerate(_REQUESTS)],
    "tcpstore": [
        b"\x01" + _blob(b"key") + _blob(b"1"),
        b"\x04" + _blob(b"key") + struct.pack("=q", 1),
        b"\x06" + struct.pack("=Q", 1) + _blob(b"key"),
        b"\x0e" + _blob(b"queue") + _blob(b"item"),
        b"\x0f" + _blob(b"queue"),
        b"\x11",
    ],
    "pmi": [f"cmd={line}\n".encode() for line in _PMI_LINES],
}
