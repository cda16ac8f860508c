"""A line on stderr that shows how far a phase has come."""

from __future__ import annotations

import sys

_STEPS = 40


class Progress:
    """Redrawn on a terminal; elsewhere one line when the phase is over."""

    def __init__(self, phase: str, total: int, quiet: bool) -> None:
        self._phase, self._total, self._quiet = phase, total, quiet
        self._live = sys.stderr.isatty()
        self._done = self._steps_drawn = 0
        if self._live:
            self._draw()

    def advance(self) -> None:
        self._done += 1
        steps = _STEPS * self._done // self._total
        if steps > self._steps_drawn:
            self._steps_drawn = steps
            if self._live or steps == _STEPS:
                self._draw()

    def _draw(self) -> None:
        if not self._quiet:
            bar = ("#" * self._steps_drawn).ljust(_STEPS, ".")
            end = "\n" if self._done == self._total else "\r"
            print(f"{self._phase:<14}[{bar}] {self._done}/{self._total}", end=end, file=sys.stderr, flush=True)
