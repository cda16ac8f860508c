"""The log of dropped connections. Any peer can cause a line, so only a few a minute are written."""

from __future__ import annotations

import logging
import math
import time

_LINES_A_WINDOW = 5
_WINDOW_SECONDS = 60.0
_EVENT = {"event": "connection_dropped"}


class DropLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._window_ends_at = -math.inf
        self._count = self.total = 0

    def add(self, text: str) -> None:
        self.total += 1
        self.summarize_when_due()
        if not self._count:
            self._window_ends_at = time.monotonic() + _WINDOW_SECONDS
        self._count += 1
        if self._count <= _LINES_A_WINDOW:
            self._log.warning("%s", text, extra=_EVENT)

    def summarize_when_due(self) -> None:
        if self._count and time.monotonic() >= self._window_ends_at:
            self.summarize()

    def summarize(self) -> None:
        if self._count > _LINES_A_WINDOW:
            self._log.warning(
                "%d more connections were dropped or refused", self._count - _LINES_A_WINDOW, extra=_EVENT
            )
        self._count = 0
