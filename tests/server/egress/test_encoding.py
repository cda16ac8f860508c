import weakref

from rdzv.protocol.framing import reply_frame
from rendezvous.core.base.requests import Reply
from rendezvous.server.egress.outbox import frame_parts, small_frames


def test_the_quick_way_to_frame_a_reply_agrees_with_the_plain_one():
    for reply in (Reply("ok"), Reply("ok", [1, "a"]), Reply("ok", (3, "é"))):
        for request_id in (1, 1, 2, 1):
            assert small_frames([(request_id, reply)]) == reply_frame(request_id, "ok", reply.payload)
    assert small_frames([(1, Reply("ok", [bytes(100_000)]))]) is None


def test_a_large_reply_is_encoded_once_for_all_receivers_and_then_freed():
    reply = Reply("ok", [bytes(100_000)], 100_000)
    assert small_frames([(1, reply)]) is None
    assert frame_parts(1, reply)[1] is frame_parts(2, reply)[1]
    assert b"".join(frame_parts(3, reply)) == reply_frame(3, "ok", reply.payload)
    reference = weakref.ref(reply)
    del reply
    assert reference() is None
