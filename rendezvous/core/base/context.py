"""What all parts of one core share, such as the batch that is its output, and what all parts of one job do."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rendezvous.core.base.limits import Account, Limits
from rendezvous.core.base.requests import Reply
from rendezvous.core.base.timers import TimerQueue

# The stored state is a tree of rows. A change puts a row at a path or, with None, drops the path and all below it.
Path = tuple[str | int | bytes, ...]
Row = tuple[Any, ...]
Change = tuple[Path, Row | None]
Replies = list[tuple[int, Reply]]  # each with the id of its request, or 0 for an event


class LogLine(NamedTuple):
    text: str
    level: int
    event: str
    job: str


class HangUp(NamedTuple):
    connection: int
    fault: str | None  # for the log, if the peer did something wrong


class Batch:
    """Persist `changes` first, then write `sends`, then close `hang_ups`."""

    __slots__ = ("changes", "first_joins", "hang_ups", "log_lines", "reply_bytes", "sends")

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.sends: dict[int, Replies] = {}  # by connection
        self.hang_ups: list[HangUp] = []
        self.log_lines: list[LogLine] = []
        self.reply_bytes = 0
        self.first_joins: dict[int, float] = {}  # the ttl of each session that asked to join on its first connection


@dataclass
class Counters:
    """What has happened since this core was made, for the metrics."""

    generations_sealed: int = 0
    generations_failed: Counter[str] = field(default_factory=Counter)
    jobs_closed: Counter[str] = field(default_factory=Counter)
    hangs: int = 0
    hosts_benched: int = 0
    stalled_seconds: float = 0.0


class ServingAgent(NamedTuple):
    """A server in an agent ends with that agent."""

    job: str  # empty once the job is over
    host: str
    name: str = ""  # as a member
    is_leaving: bool = False


class Context:
    def __init__(self, limits: Limits, unix_time: Callable[[], float]) -> None:
        self.limits = limits
        self.unix_time = unix_time  # for the record alone: no rule goes by it
        self.link_correction: Callable[[str, int, bytes], bytes] = lambda job, expiry, secret: b""
        self.now = 0.0
        self.batch = Batch()
        self.agent: ServingAgent | None = None  # if the server runs in one
        self.timers = TimerQueue()
        self.unsettled: dict[JobScope, None] = {}
        self.counters = Counters()
        self.account = Account(None, "the server", "max_total_bytes", limits.max_total_bytes)

    def unix_time_of(self, moment: float) -> float:
        return self.unix_time() - (self.now - moment)


class JobScope(ABC):
    """A job as the packages below `jobs` know it: a name, memory accounts and the time of its last move."""

    parent_generation = 0  # except in a workers' job

    def __init__(self, context: Context, name: str, title: str, account: Account) -> None:
        self.context = context
        self.name = name
        self.title = title
        self.account = account
        self.waits_account = Account(account)
        self.root: JobScope = self  # the named job
        self.moved_at = context.now  # of the root: when a worker last changed something or began to wait

    @property
    def serving_agent(self) -> ServingAgent | None:
        """If the server runs in an agent of this job."""
        agent = self.context.agent
        return agent if agent is not None and agent.job == self.name and not self.parent_generation else None

    def settle_later(self) -> None:
        """Members have come or gone, so the job settles when the step ends."""
        self.context.unsettled[self] = None

    @abstractmethod
    def settle(self) -> None:
        """Draws the conclusions: who may have a seat now, whether to seal, and whether all have gone."""

    def tell(self, event: str, text: str, detail: str = "", host: str = "", key: object = "") -> None:  # noqa: B027
        """For `--on-event`. `key` tells it from others of its name in this generation."""

    def log(self, event: str, text: str, level: int = logging.INFO) -> None:
        self.context.batch.log_lines.append(LogLine(f"{self.title}: {text}", level, event, self.name))
