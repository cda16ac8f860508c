"""What the server has pushed about a generation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdzv.protocol.errors import Error

FailureCallback = Callable[[Error], object]
RunCallback = Callable[[Callable[[Any], object], Any], None]  # calls a user's function away from the session


class GenerationState:
    """Read from any thread. Each callback fires once, whichever of `end` and `on_failure` comes first."""

    __slots__ = ("_callbacks", "_failure", "_run", "_watchers", "ended", "waiting")

    def __init__(self, run: RunCallback) -> None:
        self.waiting = 0
        self.ended: Error | None = None
        self._failure: Error | None = None
        self._run = run
        self._watchers: tuple[Callable[[int], object], ...] = ()
        self._callbacks: list[FailureCallback] = []

    def set_waiting(self, count: int) -> None:
        if count != self.waiting:
            self.waiting = count
            for watcher in self._watchers:
                self._run(watcher, count)

    def on_waiting(self, callback: Callable[[int], object]) -> None:
        self._watchers += (callback,)

    def end(self, ending: Error, *, failed: bool) -> None:
        if self.ended is None:
            self.ended, self.waiting = ending, 0
            self._failure = ending if failed else None
            self._fire()

    def on_failure(self, callback: FailureCallback) -> None:
        self._callbacks.append(callback)
        self._fire()

    def _fire(self) -> None:
        while self._failure is not None:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            self._run(callback, self._failure.copy())
