"""What all parts of one core share, and what all parts of one job do."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rendezvous.core.base.accounts import Account
from rendezvous.core.base.batch import Batch, LogLine
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.timers import TimerQueue


@dataclass
class Counters:
    """What has happened since this core was made, for the metrics."""

    generations_sealed: int = 0
    generations_failed: Counter[str] = field(default_factory=Counter)
    jobs_closed: Counter[str] = field(default_factory=Counter)
    hangs: int = 0
    hosts_benched: int = 0
    stalled_seconds: float = 0.0


class Context:
    def __init__(self, limits: Limits, unix_time: Callable[[], float]) -> None:
        self.limits = limits
        self.unix_clock = unix_time
        self.now = 0.0
        self.unix_lead: float | None = None  # over `now`, during a large job's step, whose `now` is when it was queued
        self.batch = Batch()
        self.is_pacing = False  # whether a large job's step has begun and not ended
        # An agent's server ends with that agent's job. This is the job's name, until the job is over.
        self.host_job: str | None = None
        self.timers = TimerQueue()
        self.counters = Counters()
        self.account = Account(None, "the server", "max_total_bytes", limits.max_total_bytes)

    def unix_time(self) -> float:
        """Of `now`. It is for the record alone: no rule goes by it."""
        return self.unix_clock() if self.unix_lead is None else self.now + self.unix_lead

    def unix_time_of(self, moment: float) -> float:
        return self.unix_time() - (self.now - moment)


class JobScope:
    """A job as the packages below `jobs` know it: a name, memory accounts and the time of its last move."""

    def __init__(self, context: Context, name: str, parent: JobScope | None, parent_generation: int) -> None:
        self.context = context
        self.name = name
        self.parent_generation = parent_generation  # 0, except in a workers' job
        if parent is None:
            self.title = f"job {name!r}"
            self.account = Account(context.account, self.title, "max_job_bytes", context.limits.max_job_bytes)
        else:
            self.title, self.account = workers_job_title(name), Account(parent.account)
        self.waits_account = Account(self.account)
        self.root: JobScope = parent or self
        self.moved_at = context.now  # of the root: when a worker last changed something or began to wait

    def log(self, event: str, text: str, level: int = logging.INFO) -> None:
        self.context.batch.log_lines.append(LogLine(f"{self.title}: {text}", level, event, self.name))


def workers_job_title(name: str) -> str:
    return f"the workers' job of {name!r}"
