"""Which ranks the others keep waiting for. Such a rank spends much less of its time waiting than most do."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from rdzv.protocol.reports import UNKNOWN_SHARE

_SAMPLES_MIN = 20
_SAMPLES_A_SECOND = 4
_PERCENT_MIN = 10
_FALSE_ALARM_ODDS = 10_000
_SHOWN = 10


class Shares(NamedTuple):
    """For each of a host's workers, the percentage of its latest samples in which it was waiting."""

    host: str
    first_rank: int
    samples: int
    percents: bytes


class Straggler(NamedTuple):
    rank: int
    host: str
    share: float  # of the time, in which a typical rank waits and this one does not
    seconds: float  # the same, as a time
    of_seconds: float


def find_stragglers(hosts: Collection[Shares]) -> list[Straggler]:
    """The worst first. A difference that chance could give some rank in a job of this size is not shown."""
    measured = [each for each in hosts if each.samples >= _SAMPLES_MIN]
    percents = sorted(b"".join(each.percents for each in measured).replace(bytes([UNKNOWN_SHARE]), b""))
    if len(percents) < 2:
        return []
    typical = min(percents[len(percents) // 2], 100)
    deviations = math.sqrt(2 * math.log(_FALSE_ALARM_ODDS * len(percents)))
    found = []
    for host, first_rank, samples, own in measured:
        for slot, percent in enumerate(own) if 2 * min(own, default=100) <= typical else ():
            if 2 * percent > typical:  # as an unknown share always is
                continue
            mean = (typical + percent) / 2
            chance = deviations * math.sqrt(mean * (100 - mean) / samples)
            if typical - percent >= max(chance, _PERCENT_MIN):
                share, seconds = (typical - percent) / 100, samples / _SAMPLES_A_SECOND
                found.append(Straggler(first_rank + slot, host, share, round(share * seconds, 1), seconds))
    return sorted(found, key=lambda each: (-each.share, each.rank))[:_SHOWN]
