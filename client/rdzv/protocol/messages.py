"""The records that travel as arrays, and the constants that both sides must agree on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rdzv.protocol.errors import FailureKind

VERSION = 1
# What the first servers of this version lack.
FEATURES = ("drop_job", "join_launch", "long_detail", "reclaim", "relay_session", "too_large")
DEFAULT_PORT = 29400
LANES = 65536
JOB_STORE = 0  # in place of a generation: the store that outlives them
LIVE_GENERATION = 0  # in a request for the members: whichever is live, for a session that is no member
NO_JOB = "(no job)"  # for a session that looks at the server as a whole
OPERATOR = "(operator)"  # in place of an address: a session that only looks at jobs or ends them
PAGE_LENGTH_MAX = 1000
SESSION_LINGER_SECONDS = 600.0  # how long a session without a connection is remembered
REASON_LENGTH_MAX = 2000
DETAIL_LENGTH_MAX = 32_000
SHORT_DETAIL_LENGTH_MAX = 4000  # on a server without the feature "long_detail"
TOKEN_LENGTH_MAX = 512

# `make_record(Type, values)` is `Type(*values)` in a third of the time, for records that are made for every member.
make_record = tuple.__new__


class Hello(NamedTuple):
    """The greeting: the first request on every connection."""

    version: int
    job: str
    session: bytes
    attempt: int
    resume: bool
    ttl: float
    reconnect_grace: float
    address: str
    token: str | None
    workers_of: int  # 0, or the generation of `job` whose workers' own job this session is for


class JobSpec(NamedTuple):
    """How a job's generations are formed."""

    min_size: int
    max_size: int
    multiple_of: int
    last_call: float
    rejoin_timeout: float
    max_restarts: int | None
    agree_on: str | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.min_size, self.max_size, self.multiple_of

    @property
    def smallest(self) -> int:
        return self.min_size + -self.min_size % self.multiple_of

    @property
    def largest(self) -> int:
        return self.usable(self.max_size)

    def usable(self, count: int) -> int:
        """How many of `count` members a generation can take."""
        count = min(count, self.max_size)
        return count - count % self.multiple_of

    def last_call_to_grow(self, size: int, waiting: int) -> float:
        """How long a running group lets newcomers wait, in case more come."""
        return 0 if size + waiting >= self.largest else self.last_call

    def describe_size(self) -> str:
        fixed = self.min_size == self.max_size
        size = f"size={self.min_size}" if fixed else f"size=({self.min_size}, {self.max_size})"
        return size if self.multiple_of == 1 else f"{size} with multiple_of={self.multiple_of}"


class MemberSpec(NamedTuple):
    """What a member says of itself when it joins."""

    name: str
    host: str
    address: str | None
    port: int
    rank: int | None
    slots: int
    role: str
    topology: Sequence[str]


class Launch(NamedTuple):
    """What a launcher's agent knows of the launch that it is part of."""

    agent: str  # the same when its command is run again on its host
    launch_id: str | None  # the scheduler's, if there is one
    command: str  # a checksum
    age: float  # for how many seconds it has been trying to join


class Claim(NamedTuple):
    """What an agent knows of its generation, for a server that has lost its state."""

    generation: int
    seat: int  # its rank
    size: int
    restarts: int
    failure_kind: FailureKind | None  # if the generation has failed, or this agent is about to report a failure
    failed_rank: int | None  # if the first cause was announced
    failure_reason: str


class RankAssignment(NamedTuple):
    """The reply to a join: a member's place in its generation, of one size however many there are."""

    generation: int
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    node_count: int
    first_worker: int
    world_size: int
    first_local_worker: int
    local_world_size: int
    first_role_worker: int
    role_world_size: int
    master_addr: str
    master_port: int
    restarts: int
    warning: str | None


class Member(NamedTuple):
    """One row of `Group.members()`. `stayed` is true for a process that was in the generation before."""

    rank: int
    name: str
    host: str
    address: str
    stayed: bool
    slots: int
    role: str
