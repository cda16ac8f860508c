"""The records that travel as arrays, and the constants that both sides must agree on."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from rdzv.protocol.errors import FailureKind, Symptom

VERSION = 2
DEFAULT_PORT = 29400
LANES = 65536
JOB_STORE = 0  # as a generation number, it selects the job's store, which outlives generations
LIVE_GENERATION = 0  # as a generation number, it lets a non-member ask for the live generation's members
NO_JOB = "(no job)"  # the job name of a session that inspects the whole server
OPERATOR = "(operator)"  # sent as the address of a session that only inspects or aborts jobs
OWN_KEYS = "rdzv/"  # the start of the keys that agents keep in a job's store
PAGE_LENGTH_MAX = 1000
SESSION_LINGER_SECONDS = 600.0  # how long a session without a connection is remembered
REASON_LENGTH_MAX = 2000
DETAIL_LENGTH_MAX = 32_000
TOKEN_LENGTH_MAX = 512
SIGNATURE_LENGTH_MAX = 32
STEP_MAX = 2**62
HANG_WARNING_SECONDS, HANG_SECONDS_MIN = 60.0, 1.0
REPORT_BYTES_MAX = 2**20
WATCHED_WORKERS_MAX = 1024  # of one agent
RESTARTS_WITHOUT_LIMIT = 2**31 - 1  # as `max_restarts`, since workers expect a number
HISTORY_LENGTH = 100  # the generations in a record
PLANNED_STOP_SECONDS = 600.0
REMEMBERED_GENERATIONS_MAX, REMEMBERED_MARKS_MAX, REMEMBERED_HOSTS_LENGTH_MAX = 20, 1000, 2000
LOG_LINES_MAX, LOG_LINE_LENGTH_MAX = 5000, 2000
WINDOW_RESTARTS_MAX = 1000  # the time of each restart in a window is kept

# `make_record(Type, values)` is `Type(*values)` in a third of the time, for records that are made for every member.
make_record = tuple.__new__
_GENERATED = re.compile(r"(agent|pid)(\d+)-[0-9a-f]{12}")


class Hello(NamedTuple):
    """The first request on every connection. The server answers with a challenge."""

    version: int
    job: str
    expiry: int  # that of the job's token
    nonce: bytes | None  # None from a client that has no token


class Open(NamedTuple):
    """The second request, which opens a session or resumes one."""

    proof: bytes | None
    session: bytes
    attempt: int
    resume: bool
    ttl: float
    reconnect_grace: float
    address: str
    workers_of: int  # for a worker of `rdzv run`, its agent's generation in the job; otherwise 0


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

    @property
    def is_rigid(self) -> bool:
        """Whether it may neither restart nor change its size."""
        return self.max_restarts == 0 and self.smallest == self.largest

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


class Policy(NamedTuple):
    """How a job restarts, after a failure or by plan. The members that give one must agree."""

    restart_backoff: float = 0.0
    restart_window: float = math.inf
    bench_hosts: bool = False
    stop_timeout: float = PLANNED_STOP_SECONDS  # for a planned stop; with 0, no step is agreed


class MemberSpec(NamedTuple):
    """How a member describes itself when it joins."""

    name: str
    host: str
    address: str | None
    port: int
    rank: int | None
    slots: int
    role: str
    topology: Sequence[str]
    is_agent: bool = False  # whether it stands for workers that it starts
    peer_port: int = 0  # where an agent listens for other agents


class Launch(NamedTuple):
    """What a launcher's agent knows of the launch that it is part of."""

    agent: str  # an id that stays the same when the command is run again on the same host
    launch_id: str | None  # the scheduler's, if there is one
    command: str  # a checksum
    is_spare: bool  # whether the user has said that it is for a job that may be running already
    age: float = 0.0  # for how many seconds it has been trying to join
    is_id_given: bool = False  # by the user. One launch may span several of a scheduler's steps.


class Fault(NamedTuple):
    """What a member says has gone wrong. The server only shows the texts, and acts on the rest."""

    kind: FailureKind
    reason: str = ""
    detail: str = ""
    symptom: Symptom | None = None
    signature: str = ""  # equal for the same error on any host; empty if it is vague, or speaks of the hardware


class Claim(NamedTuple):
    """What an agent knows of its generation, for a server that has lost its state."""

    generation: int
    seat: int  # its rank
    size: int
    restarts: int
    failed_rank: int  # -1 if the cause names nobody
    fault: Fault | None  # the first cause, if that was announced
    server_seat: int | None  # the rank of the agent that ran the server
    is_stopping: bool  # whether the workers have agreed on a step to stop at
    has_finished: bool  # whether it waits in the exit barrier with its work done
    was_cut_off: bool  # whether the lost server may have gone on without it


class Peer(NamedTuple):
    """Another agent of a generation."""

    rank: int
    host: str
    address: str
    port: int


class Peers(NamedTuple):
    """What an agent needs for its link to the others. A spare has no neighbours."""

    generation: int
    secret: bytes
    server_seat: int | None  # the rank of the agent that runs the server
    first: Peer  # rank 0
    neighbours: Sequence[Peer]
    correction: bytes = b""  # for an agent whose token has an expiry: see `tokens.link_key`
    run: float = 0.0  # when the launch began, by which its agents know it


class Rivals(NamedTuple):
    """The agents that could take a generation's place if all of its members were cut off."""

    waiting: int = 0  # spares
    away: int = 0  # those that the server has lost, or that fail their checks, and that may yet join
    silent: int = 0  # those among them that fell silent, and so may only be cut off


# The best is last. "counted" is since the workers' start, and "cyclic" is one of the others that has gone backwards.
StepSource = Literal["counted", "optimizer", "given", "cyclic"]


class Steps(NamedTuple):
    """The first and the latest step of a generation. On the wire, the times are ages."""

    source: StepSource
    first: int
    last: int
    first_at: float
    last_at: float
    seconds: float | None = None  # that a step has taken lately

    def seen_from(self, now: float) -> Steps:
        """Turns times into ages, and ages into times."""
        return self._replace(first_at=max(now - self.first_at, 0), last_at=max(now - self.last_at, 0))

    def outranks(self, other: Steps | None) -> bool:
        """A lower step counts only if it is clearly the newer, as after a rollback."""
        if other is None or self.source != other.source:
            return other is None or _SOURCES.index(self.source) > _SOURCES.index(other.source)
        return (self.last > other.last and self.last_at > other.last_at - 1) or self.last_at > other.last_at + 1


_SOURCES = get_args(StepSource)


class Progress(NamedTuple):
    """An agent's summary of its workers, which takes the place of its heartbeat."""

    warning: float  # its --hang-warning
    timeout: float
    moves: int  # rises when a worker begins a collective, a send, a recv or a wait, or takes a step
    still_seconds: float  # since the last move
    is_waiting: bool  # whether any worker may be waiting for another
    first_rank: int
    samples: int
    shares: bytes  # for each worker, the percentage of those samples in which it waited
    works: int = 0  # rises while a worker computes or moves data, or may be doing so unseen
    idle_seconds: float = 0.0  # since that last rose
    steps: Steps | None = None


class About(NamedTuple):
    """What a job is, in the words of its first host."""

    script: str
    owner: str
    folder: str
    logs: str


class JobEvent(NamedTuple):
    """For `--on-event`. Its `key` tells it from the job's others."""

    event: str
    key: str
    generation: int
    text: str
    detail: str = ""
    host: str = ""  # that is at fault

    @property
    def is_end(self) -> bool:
        return self.event in ("job_failed", "job_finished")


class LogQuery(NamedTuple):
    first_generation: int
    last_generation: int | None
    ranks: Sequence[int] | None = None  # as ranges
    host: str | None = None
    lines: int = 40
    reader: str | None = None  # one that follows, and gets only what is new to it


class RankAssignment(NamedTuple):
    """The reply to a join: a member's ranks in its generation. Its size does not grow with the group."""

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
    secret: bytes  # by which the generation's members know each other


class Member(NamedTuple):
    """One row of `Group.members()`. `stayed` is true for a process that was in the generation before."""

    rank: int
    name: str
    host: str
    address: str
    stayed: bool
    slots: int
    role: str


def generated_name(is_agent: bool, pid: int, random: bytes) -> str:
    return f"{'agent' if is_agent else 'pid'}{pid}-{random[:6].hex()}"


def shown_name(name: str) -> str:
    """A process goes by its pid, and an agent by its host alone."""
    if (parts := _GENERATED.fullmatch(name)) is None:
        return name
    return "" if parts[1] == "agent" else f"pid {parts[2]}"
