"""At which calls of `save` a worker takes a snapshot, and its side of each round. A process has one schedule."""

from __future__ import annotations

import time
import warnings
from typing import Any

from rdzv.handoff.torch.snapshots.channel import Channel
from rdzv.handoff.torch.snapshots.copying import MappedSlot
from rdzv.protocol.snapshots import Saved

_SLOTS = 2
_OTHERS_SECONDS = 5.0  # An outage of the server must not hold up the training for longer.


class Off(Exception):
    """The agent has said why, unless this has a text."""


class Schedule:
    """Each method that listens to the agent may raise `Off`."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.channel, self._timeout = channel, timeout
        self.is_on = True
        self.call = 0
        self.safe_call: int | None = None
        self._due = self._interval = 1
        self._is_pending = self._is_late = False  # the verdict on the last snapshot
        self._copy_seconds: float | None = None
        self._slots: dict[int, MappedSlot] = {}
        self._paced_from = 0, time.monotonic()

    def note_call(self, step: int) -> None:
        self.call += 1
        self.channel.send("step", step, may_drop=True)
        while self._hear(0):
            pass

    def is_due(self, every: int | None) -> bool:
        if every is None:
            return not self._is_pending and self.call >= self._due and (self.call - self._due) % self._interval == 0
        is_free = (self.call - 1) % every == 0 and not self._is_late and self.wait_for_verdict()
        # Another rank may have used this call for the last round. This one would then stay a round apart for good.
        return is_free and self.call > self._due - self._interval

    def wait_for_verdict(self) -> bool:
        """Returns whether a slot is free."""
        while self._is_pending:
            seconds = self._timeout if self._copy_seconds is None else _OTHERS_SECONDS + 2 * self._copy_seconds
            if not self._hear(seconds):
                self._is_late = True
                return False
        return True

    def begin_pace(self) -> None:
        self._paced_from = self.call, time.monotonic()

    def pace(self) -> float:
        call, at = self._paced_from
        return (time.monotonic() - at) / max(self.call - call, 1)

    def take_slot(self, size: int) -> tuple[MappedSlot, bool]:
        """With whether it is new."""
        self.channel.send("slot", size)
        _, serial, capacity, file = self.expect()
        self._is_pending, self._copy_seconds = True, None
        with file:
            is_new = serial not in self._slots
            slot = self._slots[serial] = MappedSlot(file, capacity) if is_new else self._slots.pop(serial)
        while len(self._slots) > _SLOTS:
            self._slots.pop(next(iter(self._slots))).close()
        return slot, is_new

    def tell_saved(self, saved: Saved) -> None:
        """On any thread."""
        self.channel.send("saved", *saved)

    def expect(self) -> list[Any]:
        if (message := self.channel.receive(self._timeout)) is None:
            raise Off(f"the agent has not answered in {self._timeout:g} s")
        if message[0] == "off":
            raise Off(message[1])
        return message

    def turn_off(self, error: Exception) -> None:
        if not isinstance(error, Off):
            self.channel.send("off", f"{type(error).__name__}: {error}"[:1000])
        elif str(error):
            self.channel.send("off", str(error))
            warnings.warn(f"rdzv keeps no snapshots, since {error}", RuntimeWarning, stacklevel=3)
        self.is_on = False
        while self._slots:
            self._slots.popitem()[1].close()

    def _hear(self, seconds: float) -> bool:
        match self.channel.receive(seconds):
            case None:
                return False
            case ["copied", seconds]:
                self._copy_seconds = seconds
            case ["verdict", safe_call, due, interval]:
                self.safe_call, self._due, self._interval = safe_call, due, interval
                self._is_pending = self._is_late = False
            case ["off", reason]:
                raise Off(reason)
        return True
