"""The calls of one session, and their lanes.

The server remembers the last request of each lane, so that a request that is sent again takes effect once. A lane is
therefore reused only when nobody can want its last request any more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

from rdzv.protocol.errors import Error, LimitError
from rdzv.protocol.framing import encode_request
from rdzv.protocol.messages import LANES
from rdzv.protocol.operations import check_arguments

T = TypeVar("T")


def nothing(payload: Any) -> None:
    return None


class Operation(Generic[T]):
    """Some requests can take effect after their caller has stopped waiting. Those have a `resume_key`: the next call
    with the same key and `variant` takes over the request, and does not make a second one."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        decode: Callable[[Any], T],
        *,
        generation: int = 0,
        resume_key: Hashable = None,
        quiet: bool = False,
    ) -> None:
        check_arguments(name, arguments)
        self.name = name
        self.arguments = arguments if resume_key == "join" else ()  # for claiming the seat again
        self.encoded = encode_request(name, arguments)
        self.decode = decode
        self.generation = generation  # the call fails at once if this generation has ended
        self.resume_key = resume_key
        self.quiet = quiet  # it is made for another program, so `on_wait` is not told of it
        self.variant: Hashable = None
        self.survives_timeout = False  # it can be resumed even after the server has answered with a timeout
        self.if_too_large: Callable[[int], bytes] | None = None  # encodes a substitute, given the request's length
        self.with_age: Callable[[float], bytes] | None = None  # encodes it anew, given how long the call has waited


class Call:
    """One use of an operation. `wake` is called once, when `payload` or `error` holds the outcome."""

    def __init__(self, operation: Operation[Any], timeout: float, now: float, wake: Callable[[], object]) -> None:
        self.operation = operation
        self.timeout = timeout
        self.deadline = now + timeout
        self.wake = wake
        self.id = self.lane = self.slack_steps = 0
        self.started_at = now
        self.sent_at = self.explain_at = math.inf
        self.expired = self.resumed = self.done = False
        self.payload: Any = None
        self.error: Error | None = None

    def finish(self, payload: Any, error: Error | None) -> None:
        self.payload, self.error, self.done = payload, error, True
        self.wake()

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.operation.decode(self.payload)


class Calls:
    """A call is in flight or suspended. A suspended call has no caller, and keeps its lane until it is resumed."""

    def __init__(self) -> None:
        self.in_flight: dict[int, Call] = {}
        self._suspended: dict[int, Call] = {}
        self._ids = count(1)
        self._lanes_opened = 0
        self._free_lanes: list[int] = []

    def start(self, call: Call) -> None:
        """Give the call an id and a lane, which are those of the suspended call if it resumes one."""
        earlier = self._take_suspended(call.operation) if self._suspended else None
        if earlier is None:
            call.lane = self._take_lane()
            call.id = next(self._ids)
        elif earlier.done and earlier.error is None:
            call.id = earlier.id
            call.finish(earlier.payload, None)
            return
        else:
            call.id, call.lane, call.resumed = earlier.id, earlier.lane, True
        self.in_flight[call.id] = call

    def remove(self, call: Call, *, resumable: bool = False) -> None:
        del self.in_flight[call.id]
        if resumable and call.operation.resume_key is not None:
            self._suspended[call.id] = call
        else:
            self._free_lanes.append(call.lane)

    def keep_result(self, call: Call) -> None:
        """Keep a reply whose caller was cancelled before reading it, for the call that resumes it."""
        if call.operation.resume_key is not None and call.error is None:
            self._suspended[call.id] = call

    def cancel_confirmed(self, request_id: int) -> None:
        """The server confirms that a cancelled request has had no effect so far."""
        call = self._suspended.get(request_id)
        # Keep a call that was resumed: this may answer an earlier cancel, and the resumed request may have succeeded.
        if call is not None and not call.operation.survives_timeout and not call.resumed:
            self._discard(call)

    def forget_generation(self, number: int) -> None:
        for call in list(self._suspended.values()):
            if call.operation.generation == number:
                self._discard(call)

    def _take_suspended(self, operation: Operation[Any]) -> Call | None:
        if operation.resume_key is None:
            return None
        for call in [call for call in self._suspended.values() if call.operation.resume_key == operation.resume_key]:
            if call.operation.variant == operation.variant:
                return self._suspended.pop(call.id)
            self._discard(call)
        return None

    def _discard(self, call: Call) -> None:
        del self._suspended[call.id]
        if not call.done or call.error is not None:
            self._free_lanes.append(call.lane)

    def _take_lane(self) -> int:
        if self._free_lanes:
            return self._free_lanes.pop()
        if self._lanes_opened == LANES:
            raise LimitError(f"one client can have at most {LANES} unfinished calls")
        self._lanes_opened += 1
        return self._lanes_opened - 1
