"""The log of dropped connections. Any peer can cause a line, so only a few a minute are written."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from functools import partial

_LINES_A_WINDOW = 5
_WINDOW_SECONDS = 60.0
_log = partial(logging.getLogger("rendezvous").warning, "%s", extra={"event": "connection_dropped"})


class DropLog:
    def __init__(self, warn: Callable[[str], object] = _log) -> None:
        self._warn = warn
        self._window_ends_at = -math.inf
        self._count = self.total = 0

    def add(self, text: str) -> None:
        self.total += 1
        self.summarize_when_due()
        if not self._count:
            self._window_ends_at = time.monotonic() + _WINDOW_SECONDS
        self._count += 1
        if self._count <= _LINES_A_WINDOW:
            self._warn(text)

    def summarize_when_due(self) -> None:
        if self._count and time.monotonic() >= self._window_ends_at:
            self.summarize()

    def summarize(self) -> None:
        if self._count > _LINES_A_WINDOW:
            self._warn(f"{self._count - _LINES_A_WINDOW} more connections were dropped or refused")
        self._count = 0
