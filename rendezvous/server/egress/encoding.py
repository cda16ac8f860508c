"""Replies as frames of the native protocol. A reply that many get, such as a barrier's release, is encoded once."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from rdzv.protocol.framing import COPY_BYTES_MAX, encode_reply, reply_head
from rendezvous.core.base.batch import Replies
from rendezvous.core.base.requests import Reply

_SMALL_FRAMES_MAX = 4

# Its receivers may ask at different times, so a large reply stays encoded for as long as the core keeps it.
_large: WeakKeyDictionary[Reply, tuple[bytes, bytes]] = WeakKeyDictionary()
# A fan-out repeats one answer and one event, and members that keep in step use the same id. The last of each is kept.
_last_small: list[tuple[Reply | None, int, bytes, bytes]] = [(None, 0, b"", b"")] * 2


def frame_parts(request_id: int, reply: Reply) -> tuple[bytes, bytes]:
    """The frame in two parts. The second is empty, or large and shared with other receivers."""
    start, rest = _large.get(reply) or encode_reply(reply.kind, reply.payload)
    if rest:
        _large[reply] = start, rest
    return reply_head(request_id, len(start) + len(rest)) + start, rest


def small_frames(replies: Replies) -> bytes | None:
    """The frames of a few small replies, ready for one write. None if they are many or large."""
    if len(replies) > _SMALL_FRAMES_MAX:
        return None
    frames = b""
    for request_id, reply in replies:
        last_reply, last_id, encoded, frame = _last_small[not request_id]
        if reply is not last_reply:
            if reply.size > COPY_BYTES_MAX:
                return None
            encoded, rest = encode_reply(reply.kind, reply.payload)
            if rest:
                return None
        if reply is not last_reply or request_id != last_id:
            frame = reply_head(request_id, len(encoded)) + encoded
            _last_small[not request_id] = reply, request_id, encoded, frame
        frames += frame
    return frames
