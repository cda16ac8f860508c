"""`--hang-warning` and `--hang-timeout`, for every kind of agent."""

from __future__ import annotations

import math
from typing import NamedTuple

from rdzv.protocol.messages import HANG_SECONDS_MIN, HANG_WARNING_SECONDS
from rdzv.session.arguments import parse_seconds


class HangTimes(NamedTuple):
    warning: float = HANG_WARNING_SECONDS
    timeout: float = math.inf

    def notice_without_probe(self) -> str | None:
        if self == HangTimes():
            return None
        return "with no probe, the hang warning and the hang timeout see only rdzv's own barriers, and not PyTorch's"


def parse_hang_seconds(text: str) -> float:
    if (seconds := parse_seconds(text)) < HANG_SECONDS_MIN:
        raise ValueError(f"it must be at least {HANG_SECONDS_MIN:g} s, or 'inf' for never")
    return seconds
