import pickle
import struct
import tracemalloc

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.protocol.errors import error_from_wire
from rdzv.protocol.framing import (
    FrameReader,
    decode_reply,
    decode_request,
    decode_short_read,
    encode_request,
    reply_frame,
    request_frame,
)
from rdzv.protocol.ranges import format_ranges, from_ranges, in_ranges, to_ranges
from tests.support.world import through_msgpack


@given(st.lists(st.binary(max_size=20), max_size=6), st.data())
def test_frames_survive_any_split(bodies, data):
    stream = b"".join(struct.pack(">I", len(body)) + body for body in bodies)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    reader, frames = FrameReader(), []
    for start, stop in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        reader.feed(stream[start:stop])
        frames += iter(reader.next_frame, None)
    assert frames == bodies


@pytest.mark.parametrize("size", [0, 5000, 100_000])
def test_requests_and_replies_are_plain_msgpack(size):
    arguments = [0, ["k", "é"], [bytes(size), b"v"], None, 1.5]
    frame = request_frame(2**40, 9, encode_request("multi_set", arguments))
    assert struct.unpack(">I", frame[:4]) == (len(frame) - 4,)
    assert msgpack.unpackb(frame[4:]) == decode_request(frame[4:], 10) == [2**40, 9, "multi_set", arguments]
    for payload in (bytes(size), [bytes(size)]):
        frame = reply_frame(7, "ok", payload)
        assert (struct.unpack(">I", frame[:4]), decode_reply(frame[4:])) == ((len(frame) - 4,), (7, "ok", payload))


@given(st.lists(st.binary(max_size=3) | st.integers(0, 999).map(msgpack.packb), max_size=3), st.integers(0, 5))
def test_a_short_read_is_decoded_as_the_reader_would_or_left_to_it(bodies, missing):
    stream = b"".join(struct.pack(">I", len(body)) + body for body in bodies)
    data, reader = stream[: max(len(stream) - missing, 0)], FrameReader()
    reader.feed(data)
    try:
        expected = tuple(decode_request(frame, 10) for frame in iter(reader.next_frame, None))
    except rdzv.InvalidRequest:
        expected = ()
    assert decode_short_read(data) == (expected if len(expected) in (1, 2) and not reader.has_more else None)


@given(st.binary(max_size=40), st.sampled_from([0, 5000]))
def test_any_bytes_decode_or_are_refused(junk, padding):
    frame = b"\x92" + msgpack.packb(bytes(padding)) + junk
    try:
        decoded = decode_request(frame, 100)
    except rdzv.InvalidRequest:
        return
    assert decoded[0] == bytes(padding)


@pytest.mark.parametrize(
    "frame",
    [
        b"\x91" * 4000 + b"\xc0",
        b"\x91" * 1_000_000 + b"\xc0",
        b"\x81\xa1k" * 1_000_000 + b"\xc0",
        b"\xdd\xff\xff\xff\xff" * 2000,
        b"\xdc\x03\xe8" + (b"\xdc\x03\xe8" + b"\x90" * 1000) * 1000,
        b"\xdd\x00\x0f\x42\x40" + b"\xe0" * 1_000_000,
    ],
    ids=["deep", "deeper", "maps", "huge counts", "wide", "long"],
)
def test_a_bomb_is_refused_in_memory_near_its_own_size(frame):
    tracemalloc.start()
    try:
        with pytest.raises(rdzv.InvalidRequest):
            decode_request(frame, 1000)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(frame) + 500_000
    finally:
        tracemalloc.stop()


@given(st.sets(st.integers(0, 40)))
def test_ranges_hold_exactly_their_ranks(ranks):
    bounds = to_ranges(sorted(ranks))
    assert from_ranges(bounds) == [rank for rank in range(-1, 42) if in_ranges(rank, bounds)] == sorted(ranks)


def test_ranges_read_well():
    assert format_ranges(to_ranges([0, 1, 2, 7])) == "0-2, 7"


@pytest.mark.parametrize(
    "error",
    [
        rdzv.Timeout("late", [1, 3], [rdzv.Absentee(1, "m", "h", 0.5, "")]),
        rdzv.GroupFailed("failed", 2, "m", "h", "raised", "why", "more"),
        rdzv.JobClosed("closed", True, "why"),
        rdzv.Conflict("no"),
    ],
)
def test_errors_survive_the_wire_and_pickle(error):
    for twin in (error_from_wire(through_msgpack(error.to_wire())), pickle.loads(pickle.dumps(error)), error.copy()):
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("count", [1, 1000])
def test_records_within_lists_are_read_at_any_size(count):
    """An agent's memory of its job is such an argument, and so are its workers' lines."""
    records = [[number, "a line of some length", [0, 8]] for number in range(count)]
    message = [1, 0, "reclaim", ["x" * 5000, [7, records, [[records[:2]]]]]]
    assert decode_request(msgpack.packb(message), 10_000) == message
