"""The types of the views, as the server makes them and the commands read them. docs/operating.md has their meanings.

Times of day are Unix times. A run of ranks is its first and its last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Generic, TypeVar, cast, get_args, get_origin, get_type_hints

from typing_extensions import TypedDict

from rdzv.protocol.errors import FailureKind, Symptom
from rendezvous.core.jobs.ledger import Loss

T = TypeVar("T")
V = TypeVar("V")
Runs = list[list[int]]

RANK_STATES = {".": "running", "+": "arrived", "?": "awaited", "s": "silent", "x": "dead"}
RANK_STATES |= {"!": "suspect", "c": "cordoned", "b": "benched", "_": "spare", "j": "joining"}
ENDED_STATES = ("finished", "failed", "stopped", "lost")


class Page(TypedDict, Generic[V]):
    items: list[V]
    total: int
    next: int | None


def page(items: Sequence[T], offset: int, limit: int, describe: Callable[[T], V]) -> Page[V]:
    end, total = offset + limit, len(items)
    return {"items": list(map(describe, items[offset:end])), "total": total, "next": end if end < total else None}


class Placed(TypedDict):
    rank: int
    host: str


class RanksView(TypedDict):
    title: str
    count: int
    ranks: Runs


class SuspectView(Placed):
    where: str | None
    note: str


class WaitingView(RanksView):
    where: str | None


class StackView(RanksView):
    host: str
    frames: list[str]


class StacksView(TypedDict):
    stacks: list[StackView]
    stacks_left_out: int


class HangView(TypedDict):
    since: float
    seconds: float
    verdict: str
    text: str
    suspects: list[SuspectView]
    suspect_count: int
    unseen: list[SuspectView]
    waiting: list[WaitingView]


class SlowView(Placed):
    share: float
    seconds: float
    of_seconds: float


class AbsentView(Placed):
    name: str
    silent_seconds: float
    activity: str


class WaitView(TypedDict):
    size: int
    arrived: int
    seconds: float
    missing: Runs
    absent: list[AbsentView]
    text: str


class JoiningView(WaitView):
    """Its `size` is the most that the job takes."""

    needed: int
    last_call_seconds: float | None


class BarrierView(WaitView):
    kind: str
    title: str


class KeyWaitView(RanksView):
    hosts: list[str]


class LateView(Placed):
    name: str
    times: int
    seconds: float


class MemberView(TypedDict):
    rank: int | None
    worker_ranks: list[int] | None
    state: str
    name: str
    host: str
    address: str | None
    slots: int
    role: str
    topology: Sequence[str]
    silent_seconds: float
    activity: str


class HostView(Placed):
    worker_ranks: list[int]


class SilentView(AbsentView, HostView):
    pass


class StandingView(TypedDict):
    host: str
    state: str
    reason: str
    since: float
    has_seat: bool


class StopView(TypedDict):
    reason: str
    after_step: int | None
    seconds: float


class CauseView(Placed):
    member: str
    kind: FailureKind
    symptom: Symptom | None
    reason: str
    detail: str
    generation: int
    text: str


class ResumedView(TypedDict):
    step: int | None
    refusal: str


class SnapshotsView(TypedDict):
    safe_from_lost_process: int | None
    safe_from_lost_host: int | None
    trouble: str


class GenerationView(StacksView):
    generation: int
    state: str
    cause: CauseView | None
    started_at: float | None
    ended_at: float | None
    size: int | None
    world_size: int | None
    first_step: int | None
    last_step: int | None
    resumed: ResumedView | None
    hosts: list[HostView]
    hang: HangView | None


class Outcome(TypedDict):
    launch_ids: list[str]  # for as long as a late host would get this outcome
    failed: bool
    reason: str
    detail: str
    exit_code: int | None


class AboutView(TypedDict):
    script: str
    owner: str
    folder: str
    logs: str


class RestartView(TypedDict):
    generation: int
    at: float
    kind: FailureKind
    text: str


class TimelineView(TypedDict):
    steps: list[list[float]]  # each a time, the step then, and its generation
    restarts: list[RestartView]


class LineView(TypedDict):
    generation: int
    text: str
    at: float
    ranks: Runs
    count: int


class NoteView(TypedDict):
    text: str  # continues a sentence about each of the hosts
    hosts: list[str]
    count: int


class LogsView(TypedDict):
    lines: list[LineView]
    left_out: int
    notes: list[NoteView]
    hosts: int  # that were asked


class RunView(TypedDict):
    about: AboutView | None
    started_at: float | None
    ended_at: float | None
    failures: int
    lost_seconds: float  # the sum of the known parts of `lost`
    lost: dict[Loss, float | None]
    useful_share: float | None
    step: int | None
    step_at: float | None
    step_seconds: float | None
    steps_redone: int | None
    snapshots: SnapshotsView | None


class Summary(RunView):
    job: str
    state: str
    reason: str | None  # why it has ended without finishing
    generation: int
    of_agents: bool
    size: int
    world_size: int
    min_size: int | None
    max_size: int | None
    spares: int
    joined: int | None  # of those for the next generation
    restarts: int
    open_barriers: int
    waited_seconds: float | None
    sessions: int
    keys: int
    bytes: int
    outcome: Outcome | None
    hang: HangView | None  # In an `Overview`, it is a `StacksView` too.


class Overview(Summary):
    ranks: str  # a key of `RANK_STATES` for each member
    unseated: str  # likewise, for those who wait without a seat
    timeline: TimelineView
    silent: list[SilentView]
    slow: list[SlowView]
    planned_stop: StopView | None
    standing: list[StandingView]
    standing_count: int
    key_waits: list[KeyWaitView]
    joining: JoiningView | None
    barriers: list[BarrierView]
    late: list[LateView]
    generations: list[GenerationView]
    generation_count: int
    workers: Overview | None


class WholeJob(Overview):
    members: list[MemberView]
    member_count: int


def blank_job(name: str) -> WholeJob:
    """For a job of which the server could not be asked."""
    hints = get_type_hints(WholeJob)
    empty = {key: None if NoneType in get_args(hint) else (get_origin(hint) or hint)() for key, hint in hints.items()}
    return cast(WholeJob, empty | {"job": name, "timeline": {"steps": [], "restarts": []}})


class ServerView(TypedDict):
    version: str
    backlog: int
    needs_token: bool
    runs_in_agent: bool
    loopback_only: bool
    descriptors: int
    max_job_members: int
    connections: int
