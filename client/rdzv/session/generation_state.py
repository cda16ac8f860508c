"""What the client knows of a generation from the server's events: how many wait to join, and whether it has ended."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import index
from typing import Any

from rdzv.process_hooks import tell_probe
from rdzv.protocol.errors import Error
from rdzv.protocol.operations import INT64_MAX, INT64_MIN
from rdzv.protocol.reports import Inspect
from rdzv.session.calls import Operation

AgentEvent = Inspect | str  # a question, or a notice to show
FailureCallback = Callable[[Error], object]
RunCallback = Callable[[Callable[[Any], object], Any], None]  # runs a user's callback in its own thread or task


class StopState:
    """A member's side of a planned stop.

    The program notes each step, and then looks whether a stop is asked for. The session sets that flag, and then
    reports the step. So either the server hears of a step before it chooses one, or the program asks before it goes on.
    """

    __slots__ = ("_position", "announcement", "is_asked", "is_programs", "is_reached")

    def __init__(self) -> None:
        # How often the steps have gone backwards, as at each epoch, and the step. It is one value, for two threads.
        self._position: tuple[int, float] = -1, math.inf
        self.is_asked = self.is_reached = False
        self.is_programs = False  # whether the program itself asks, and not only its snapshots
        self.announcement: str | None = None  # what an agent was told, once its workers have agreed on a step

    def note(self, step: int) -> bool:
        """Returns whether a stop is asked for."""
        (rewinds, last), step = self._position, index(step)
        self._position = rewinds + (step < last), step
        tell_probe(step)
        return self.is_asked

    def withdraw(self) -> None:
        """No more steps will come, so a stop must not wait for one."""
        self._position = -1, math.inf

    def question(self, generation: int) -> Operation[bool]:
        """It outlasts the generation, which a member ends if it stops first and exits with no `close()`."""
        rewinds, step = self._position
        position = (0, None) if rewinds < 0 else (rewinds, min(max(step, INT64_MIN), INT64_MAX))
        return Operation("should_stop", (generation, *position), bool, quiet=True)


class GenerationState:
    """Any thread may use it. Each failure callback runs once, whether it is added before or after the failure."""

    __slots__ = ("_callbacks", "_failure", "_listeners", "_run", "_watchers", "ended", "secret", "stop", "waiting")

    def __init__(self, run: RunCallback) -> None:
        self.waiting = 0
        self.stop = StopState()
        self.secret = b""
        self.ended: Error | None = None  # what calls on this generation raise
        self._failure: Error | None = None
        self._run = run
        self._watchers: tuple[Callable[[int], object], ...] = ()
        self._listeners: tuple[Callable[[AgentEvent], object], ...] = ()
        self._callbacks: list[FailureCallback] = []

    def set_waiting(self, count: int) -> None:
        if count != self.waiting:
            self.waiting = count
            for watcher in self._watchers:
                self._run(watcher, count)

    def on_waiting(self, callback: Callable[[int], object]) -> None:
        self._watchers += (callback,)

    def tell_agent(self, event: AgentEvent) -> None:
        for listener in self._listeners:
            self._run(listener, event)

    def on_agent_event(self, callback: Callable[[AgentEvent], object]) -> None:
        self._listeners += (callback,)

    def end(self, error: Error, *, failed: bool) -> None:
        if self.ended is None:
            self.ended, self.waiting = error, 0
            self._failure = error if failed else None
            self._fire()

    def on_failure(self, callback: FailureCallback) -> None:
        self._callbacks.append(callback)
        self._fire()

    def _fire(self) -> None:
        while self._failure is not None:
            try:  # two threads may be here, and `pop` gives each callback to one of them
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            self._run(callback, self._failure.copy())
