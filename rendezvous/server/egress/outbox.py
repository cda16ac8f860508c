"""Replies as frames of the native protocol, and the outbox for those that cannot simply be written."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from rdzv.protocol.framing import COPY_BYTES_MAX, encode_reply, reply_head
from rendezvous.core.base.context import Replies
from rendezvous.core.base.requests import Reply
from rendezvous.server.egress.budget import LARGE_BYTES

_WRITE_BYTES = 64 * 1024  # TLS, and some transports, copy what cannot go at once, so large replies go in slices
_NOTHING = memoryview(b"")
_SMALL_FRAMES_MAX = 4

# Its receivers may ask at different times, so a large reply stays encoded for as long as the core keeps it.
_large: WeakKeyDictionary[Reply, tuple[bytes, bytes]] = WeakKeyDictionary()
# A fan-out repeats one answer and one event, and members that keep in step use the same id. The last of each is kept.
_last_small: list[tuple[Reply | None, int, bytes, bytes]] = [(None, 0, b"", b"")] * 2


class Outbox:
    """A large reply waits until `claim_room` allows it, and its end is reported to `release_room`."""

    __slots__ = ("_claim_room", "_release_room", "_replies", "_rest")

    def __init__(self, claim_room: Callable[[Reply], bool], release_room: Callable[[], None]) -> None:
        self._claim_room = claim_room
        self._release_room = release_room
        self._replies: deque[tuple[int, Reply]] = deque()
        self._rest = _NOTHING

    def __bool__(self) -> bool:
        return bool(self._replies or self._rest)

    def add(self, replies: Replies) -> None:
        self._replies += replies

    def take(self) -> bytes | memoryview:
        """What to write next. It is empty if there is nothing, or no room."""
        if self._rest:
            piece, self._rest = self._rest[:_WRITE_BYTES], self._rest[_WRITE_BYTES:] or _NOTHING
            if not self._rest:
                self._release_room()
            return piece
        replies, pieces, size = self._replies, list[bytes](), 0
        while replies and size < _WRITE_BYTES and not self._rest:
            request_id, reply = replies[0]
            if reply.size > LARGE_BYTES and not self._claim_room(reply):
                break
            replies.popleft()
            start, rest = frame_parts(request_id, reply)
            if len(rest) > _WRITE_BYTES:
                self._rest, rest = memoryview(rest), b""
            elif reply.size > LARGE_BYTES:
                self._release_room()
            pieces += start, rest
            size += len(start) + len(rest)
        return b"".join(pieces)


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
