"""Where the core's changes are kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from rendezvous.core import Change


class Journal(Protocol):
    def commit(self, changes: Sequence[Change], then: Callable[[], None]) -> None:
        """Call `then`, on the event loop and in the order of the calls, once `changes` are safe."""


class NoJournal:
    """Keeps nothing: the state lives and dies with the process."""

    def commit(self, changes: Sequence[Change], then: Callable[[], None]) -> None:
        then()
