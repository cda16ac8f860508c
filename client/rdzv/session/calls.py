"""The calls of one session, and the lanes that they travel on."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count
from typing import Any

from rdzv.protocol.errors import Error, LimitError
from rdzv.protocol.messages import LANES
from rdzv.session.operation import Operation


class Call:
    """One use of an operation. `wake` is called once, when `payload` or `error` holds the outcome."""

    __slots__ = (
        "deadline",
        "done",
        "error",
        "expired",
        "explain_at",
        "id",
        "lane",
        "operation",
        "payload",
        "resumed",
        "sent_at",
        "slack_steps",
        "started_at",
        "timeout",
        "wake",
    )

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
    """A call is in flight, or set aside: its caller has gone, but it keeps its lane for one that resumes it."""

    def __init__(self) -> None:
        self.in_flight: dict[int, Call] = {}
        self._set_aside: dict[int, Call] = {}
        self._ids = count(1)
        self._lanes_opened = 0
        self._free_lanes: list[int] = []

    def start(self, call: Call) -> None:
        """Give the call an id and a lane, or finish it with a result that its forerunner left uncollected."""
        forerunner = self._take_forerunner(call.operation) if self._set_aside else None
        if forerunner is None:
            call.lane = self._take_lane()
            call.id = next(self._ids)
        elif forerunner.done and forerunner.error is None:
            call.id = forerunner.id
            call.finish(forerunner.payload, None)
            return
        else:
            call.id, call.lane, call.resumed = forerunner.id, forerunner.lane, True
        self.in_flight[call.id] = call

    def retire(self, call: Call, *, resumable: bool = False) -> None:
        del self.in_flight[call.id]
        if resumable and call.operation.resumes is not None:
            self._set_aside[call.id] = call
        else:
            self._free_lanes.append(call.lane)

    def keep_result(self, call: Call) -> None:
        """The reply came, but its caller was cancelled before it could look."""
        if call.operation.resumes is not None and call.error is None:
            self._set_aside[call.id] = call

    def withdrawn(self, request_id: int) -> None:
        """The server confirms that a cancelled request has had no effect so far."""
        call = self._set_aside.get(request_id)
        # After a resumption, this may be the answer to an earlier cancellation.
        if call is not None and not call.operation.stands and not call.resumed:
            self._discard(call)

    def forget_generation(self, number: int) -> None:
        for call in list(self._set_aside.values()):
            if call.operation.generation == number:
                self._discard(call)

    def _take_forerunner(self, operation: Operation[Any]) -> Call | None:
        if operation.resumes is None:
            return None
        for call in [call for call in self._set_aside.values() if call.operation.resumes == operation.resumes]:
            if call.operation.variant == operation.variant:
                return self._set_aside.pop(call.id)
            self._discard(call)
        return None

    def _discard(self, call: Call) -> None:
        del self._set_aside[call.id]
        if not call.done or call.error is not None:
            self._free_lanes.append(call.lane)

    def _take_lane(self) -> int:
        if self._free_lanes:
            return self._free_lanes.pop()
        if self._lanes_opened == LANES:
            raise LimitError(f"one client can have at most {LANES} unfinished calls")
        self._lanes_opened += 1
        return self._lanes_opened - 1
