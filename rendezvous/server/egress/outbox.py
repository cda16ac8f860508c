"""The replies of one connection that could not simply be written: they are many or large, or the reader is behind."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from rendezvous.core.base.batch import Replies
from rendezvous.core.base.requests import Reply
from rendezvous.server.egress.budget import LARGE_BYTES
from rendezvous.server.egress.encoding import frame_parts

_WRITE_BYTES = 64 * 1024  # TLS, and some transports, copy what cannot go at once, so large replies go in slices
_NOTHING = memoryview(b"")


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
        replies, pieces, size = self._replies, [], 0
        while replies and size < _WRITE_BYTES and not self._rest:
            request_id, reply = replies[0]
            if reply.size > LARGE_BYTES and not self._claim_room(reply):
                break
            replies.popleft()
            start, rest = frame_parts(request_id, reply)
            pieces.append(start)
            size += len(start)
            if rest:
                self._rest = memoryview(rest)
            elif reply.size > LARGE_BYTES:
                self._release_room()
        return b"".join(pieces)
