"""Replies as frames of the native protocol. A reply that many get, such as a barrier's release, is encoded once."""

from __future__ import annotations

from functools import lru_cache
from weakref import WeakKeyDictionary

from rdzv.protocol.framing import COPY_BYTES_MAX, encode_reply, reply_head
from rendezvous.core.base.batch import Replies
from rendezvous.core.base.requests import Reply

_SMALL_FRAMES_MAX = 4

# Its receivers may ask at different times, so a large reply stays encoded for as long as the core keeps it.
_large: WeakKeyDictionary[Reply, tuple[bytes, bytes]] = WeakKeyDictionary()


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
        if reply.size > COPY_BYTES_MAX or (frame := _small_frame(request_id, reply)) is None:
            return None
        frames += frame
    return frames


@lru_cache(maxsize=16)  # members that keep in step use the same ids, so a fan-out repeats a few frames
def _small_frame(request_id: int, reply: Reply) -> bytes | None:
    start, rest = encode_reply(reply.kind, reply.payload)
    return None if rest else reply_head(request_id, len(start)) + start
