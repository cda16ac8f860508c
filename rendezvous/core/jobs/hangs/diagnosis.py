"""Who holds a job up: follows who waits for whom, through all process groups and rdzv's own waits.

A suspect is a rank that others wait for, and that waits for nobody. Only what the evidence shows is said.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from rdzv.protocol.messages import WATCHED_WORKERS_MAX
from rdzv.protocol.ranges import format_ranges
from rdzv.protocol.reports import ON_GPU, WorkerReport, WorkerWait
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.jobs.hangs.stacks import Ranks
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.membership.membership import Membership
from rendezvous.core.sync.round import EXIT
from rendezvous.core.sync.standalone import StandaloneBarriers

Verdict = Literal["suspects", "deadlock", "unclear", "stalled"]

_SUSPECTS_MAX, _SETS_MAX, _SETS_IN_TEXT = 32, 16, 3
_VISITS_FOR_EACH_RANK = 64  # A rank is in few groups. This bounds the work that false reports can cause.


class OwnWait(NamedTuple):
    """A wait on this server: a barrier, a key, a join or PMI."""

    title: str  # completes "waiting ..."
    waiters: Iterable[int]
    absent: Iterable[int] | None  # None if any rank could end it
    is_certain: bool = False  # Otherwise a thread may be waiting there while the worker gets on with its work.


class Suspect(NamedTuple):
    rank: int
    host: str
    where: str
    note: str

    def describe(self) -> str:
        place = f"is at {self.where}" if self.where else ""
        return " and ".join(filter(None, [place, self.note])) or "shows no stack"


class WaitingSet(NamedTuple):
    ranks: Ranks
    title: str
    where: str

    def describe(self) -> str:
        return f"{name_ranks(self.ranks)} wait{'s' * (self.ranks.size == 1)} {self.title}" + (
            f" at {self.where}" if self.where else ""
        )

    def describe_as_stalled(self) -> str:
        """Its title is then what is noted of each of them."""
        place = f" at {self.where}" if self.where else ""
        text = f"{name_ranks(self.ranks)} stand{'s' * (self.ranks.size == 1)} still{place}"
        return f"{text}, and {'it' if self.ranks.size == 1 else 'each'} {self.title}" if self.title else text


class Diagnosis(NamedTuple):
    verdict: Verdict
    suspects: Sequence[Suspect]  # the first few
    suspect_count: int
    waiting: Sequence[WaitingSet]  # the smallest first
    unseen: Sequence[Suspect] = ()  # with no suspects: ranks that are awaited, and may be waiting themselves

    def describe(self) -> str:
        shown = self.waiting if len(self.waiting) <= _SETS_IN_TEXT else [*self.waiting[:2], self.waiting[-1]]
        describe = WaitingSet.describe_as_stalled if self.verdict == "stalled" else WaitingSet.describe
        waits = "; ".join(map(describe, shown)) + "; and more" * (len(shown) < len(self.waiting))
        if self.verdict == "stalled":
            return f"no rank waits for another, and none is working: {waits}"
        if self.suspects:
            first, more = self.suspects[0], self.suspect_count - 1
            others = f" ({more} more {'is' if more == 1 else 'are'} awaited too)" if more else ""
            return f"rank {first.rank} on {first.host} {first.describe()}{others}, while {waits}"
        if self.verdict == "deadlock":
            return f"the ranks wait for each other: {waits}"
        return f"there is too little evidence to blame a rank: {waits}"


def name_ranks(ranks: Ranks) -> str:
    text = format_ranges(ranks.ranges)
    return f"rank {text}" if ranks.size == 1 else f"ranks {text}" + f" ({ranks.size} in all)" * text.endswith("...")


def with_gpu_waits_settled(workers: dict[int, WorkerReport]) -> dict[int, WorkerReport]:
    """A rank that waits for its GPU surely waits for others if it has begun a collective that one of them has not."""
    unsure = [each for each in workers.values() if each.wait is not None and each.wait.kind == "gpu"]
    least = _extreme_counts(workers.values(), min) if unsure else {}
    for each in unsure:
        if not any(count > least.get(group, count) for group, count in (each.counts or {}).items()):
            workers[each.rank] = each._replace(state="may_wait", wait=None, note="waits for its GPU")
    return workers


def _extreme_counts(workers: Iterable[WorkerReport], choose: Callable[[int, int], int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for worker in workers:
        for group, count in (worker.counts or {}).items():
            if group.endswith(ON_GPU):
                found[group] = choose(found.get(group, count), count)
    return found


def diagnose(
    workers: Mapping[int, WorkerReport], hosts: Mapping[int, str], own_waits: Iterable[OwnWait]
) -> Diagnosis | None:
    """None if nobody waits. Both mappings have every rank."""
    graph = _WaitGraph(workers)
    graph.add_own_waits(own_waits)
    graph.add_reported_waits()
    if not graph.titles:
        return None
    idle = workers.keys() - graph.titles.keys()
    awaited: set[int] = set()
    for more in graph.awaited_among(idle):
        if suspects := _most_likely(awaited := awaited | more, workers):
            break
    if not awaited and graph.has_open_wait:
        suspects = _most_likely(awaited := _odd_ones_out(idle, workers), workers)
    if not suspects and awaited == idle and all(_is_only_unsure(workers[rank]) for rank in idle):
        suspects = idle  # No other rank is left that they could be waiting for.
    suspects = {rank for rank, each in workers.items() if each.is_culprit} or suspects

    def listed(ranks: Iterable[int]) -> list[Suspect]:
        # A rank that cannot run at all comes first.
        ordered = sorted(ranks, key=lambda rank: (workers[rank].state != "held", rank))[:_SUSPECTS_MAX]
        return [Suspect(rank, hosts[rank], workers[rank].where, workers[rank].note) for rank in ordered]

    waiting = graph.waiting_sets()
    if suspects:
        return Diagnosis("suspects", listed(suspects), len(suspects), waiting)
    is_deadlock = not awaited and (graph.has_crossed_waits or bool(graph.awaited) or (graph.has_open_wait and not idle))
    # Ranks that are all in one call may be stuck in the network.
    is_deadlock &= (len(waiting) > 1 or graph.is_all_on_server) and not graph.has_matched_wait
    return Diagnosis("deadlock" if is_deadlock else "unclear", (), 0, waiting, listed(awaited))


def diagnose_stall(workers: Mapping[int, WorkerReport]) -> Diagnosis | None:
    """For ranks of which none waits or works. None if one may be doing so unseen, or if all have exited."""
    stuck = {rank: each.note for rank, each in workers.items() if each.where or each.state == "held"}
    if not stuck or any(each.state in ("unknown", "may_wait") for each in workers.values()):
        return None
    return Diagnosis("stalled", (), 0, _sets_of((rank, note, workers[rank].where) for rank, note in stuck.items()))


def _sets_of(places: Iterable[tuple[int, str, str]]) -> list[WaitingSet]:
    """Each place is a rank, a title and a line."""
    ranks = defaultdict(list)
    for rank, title, where in places:
        ranks[title, where].append(rank)
    ordered = sorted(ranks.items(), key=lambda item: (len(item[1]), min(item[1])))
    kept = ordered if len(ordered) <= _SETS_MAX else [*ordered[: _SETS_MAX - 1], ordered[-1]]
    return [WaitingSet(Ranks.of(its_ranks), *key) for key, its_ranks in kept]


def _is_only_unsure(worker: WorkerReport) -> bool:
    """With no counts, it may have begun all that it is awaited for."""
    return worker.state == "may_wait" and worker.counts is not None


def _odd_ones_out(idle: set[int], workers: Mapping[int, WorkerReport]) -> set[int]:
    """For a wait that any rank could end. If most ranks are not waiting, none of them stands out."""
    present = {rank for rank in idle if workers[rank].state != "left"}
    held = {rank for rank in present if workers[rank].state == "held"}
    candidates = held or present or idle
    return candidates if 2 * len(candidates) <= len(workers) else set()


def _most_likely(awaited: set[int], workers: Mapping[int, WorkerReport]) -> set[int]:
    """A rank that has left may have done its part first. Ranks with no probe may be waiting for each other."""
    by_state = defaultdict(set)
    for rank in awaited:
        state = workers[rank].state
        by_state[state if state in ("left", "failed", "unknown", "may_wait") else "seen"].add(rank)
    if by_state["seen"] or by_state["failed"] or by_state["may_wait"]:
        return by_state["seen"] or by_state["failed"]
    if by_state["unknown"]:
        return by_state["unknown"] if len(by_state["unknown"]) == 1 else set()
    return by_state["left"]


class _WaitGraph:
    def __init__(self, workers: Mapping[int, WorkerReport]) -> None:
        self._workers = workers
        self._visits_left = _VISITS_FOR_EACH_RANK * len(workers)
        self.titles: dict[int, str] = {}  # of each waiting rank
        self.awaited: set[int] = set()
        self.has_open_wait = False  # whether some wait does not say whom it is for
        self.has_crossed_waits = False  # whether a rank that a collective needs is in another operation
        self.has_matched_wait = False  # whether all ranks of some operation have come to it
        self._posted: list[set[int]] = []  # the peers of each rank's unfinished sends and receives on a GPU
        self.is_all_on_server = True

    def add_own_waits(self, waits: Iterable[OwnWait]) -> None:
        for title, waiters, absent, is_certain in waits:
            blocked = [rank for rank in waiters if rank not in self.titles and self._is_blocked(rank, is_certain)]
            if blocked:
                self.titles.update(dict.fromkeys(blocked, title))
                self.awaited.update(absent or ())
                self.has_open_wait |= absent is None

    def add_reported_waits(self) -> None:
        collectives: dict[tuple[str, Sequence[int]], set[WorkerWait]] = defaultdict(set)
        titles: dict[WorkerWait, str] = {}
        for rank, worker in self._workers.items():
            if (wait := worker.wait) is None or rank in self.titles:
                continue
            if wait not in titles:
                titles[wait] = _title(wait)
                if wait.kind == "collective":
                    collectives[wait.group, wait.runs].add(wait)
            if wait.kind == "peer":
                self._await_peers(rank, wait)
            self.titles[rank], self.is_all_on_server = titles[wait], False
        kinds = {wait.kind for wait in titles}
        self.has_open_wait |= not kinds.isdisjoint(("rdzv", "other"))
        if "init" in kinds:
            self.awaited.update(
                rank for rank, each in self._workers.items() if each.counts is None and rank not in self.titles
            )
        for waits in collectives.values():
            self._await_members(max(waits, key=lambda wait: (wait.number, wait.operation)))

    def awaited_among(self, idle: set[int]) -> Iterator[set[int]]:
        """By ever weaker evidence, for when the stronger names nobody."""
        yield self.awaited & idle
        # Whatever a backend has recorded, a GPU cannot finish a collective that another rank has not begun.
        most = _extreme_counts((self._workers[rank] for rank in self.titles.keys() | self.awaited & idle), max)
        counts = ((rank, (self._workers[rank].counts or {}).items()) for rank in idle)
        yield {rank for rank, its in counts if any(count < most.get(group, 0) for group, count in its)}
        # A receive may be posted long before it is needed, and some peers of a batch may have done their part.
        yield {rank for peers in self._posted if len(peers & idle) == 1 for rank in peers & idle}

    def waiting_sets(self) -> list[WaitingSet]:
        """A culprit's line is given with it as a suspect, and may be of another process than its wait."""
        workers = ((self._workers[rank], title) for rank, title in self.titles.items())
        return _sets_of((each.rank, title, "" if each.is_culprit else each.where) for each, title in workers)

    def _is_blocked(self, rank: int, is_certain: bool) -> bool:
        if (worker := self._workers.get(rank)) is None or worker.state in ("held", "left", "failed", "may_wait"):
            return False
        if worker.wait is not None:
            return worker.wait.kind in ("rdzv", "init")
        return is_certain or worker.state != "running"

    def _await_members(self, wait: WorkerWait) -> None:
        """A member that cannot say how far it is counts as absent."""
        is_matched = True
        for rank in self._ranks_in(wait.runs or (0, 2**31, 1)):
            counts, its_wait = self._workers[rank].counts, self._workers[rank].wait
            if not (wait.runs or counts is None or wait.group in counts):
                continue
            if (counts or {}).get(wait.group, 0) < wait.number:
                self.awaited.add(rank)
                is_matched = False
            elif its_wait not in (None, wait):
                self.has_crossed_waits, is_matched = True, False
        self.has_matched_wait |= is_matched

    def _await_peers(self, rank: int, wait: WorkerWait) -> None:
        peers = set(self._ranks_in(wait.runs))
        if wait.group:
            self._posted.append(peers)
        else:
            self.awaited |= peers
        answers = (self._workers[each].wait for each in peers)
        is_matched = all(each is not None and self._answers(each, wait, rank) for each in answers)
        self.has_matched_wait |= is_matched
        self.has_crossed_waits |= not is_matched

    def _answers(self, other: WorkerWait, wait: WorkerWait, rank: int) -> bool:
        is_the_same_way = other.operation == wait.operation in ("send", "recv")
        return other.kind == "peer" and not is_the_same_way and rank in self._ranks_in(other.runs)

    def _ranks_in(self, runs: Sequence[int]) -> Iterable[int]:
        for start, stop, step in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
            ranks = range(start, min(stop, len(self._workers)), step)
            self._visits_left -= len(ranks)
            if self._visits_left >= 0:
                yield from filter(self._workers.__contains__, ranks)


def _title(wait: WorkerWait) -> str:
    if wait.kind == "collective":
        return f"in {wait.operation} (collective {wait.number} of group {wait.group.removesuffix(ON_GPU)})"
    if wait.kind == "peer" and wait.runs:
        towards = {"send": "to", "recv": "from"}.get(wait.operation, "with")
        has_more = len(wait.runs) > 3 or wait.runs[1] - wait.runs[0] > 1
        return f"in {wait.operation} {towards} rank {wait.runs[0]}" + " and others" * has_more
    return f"in {wait.operation}"


class Meeting(Protocol):
    """A job whose members are workers."""

    membership: Membership
    standalone_barriers: StandaloneBarriers


def waits_among(job: Meeting) -> Iterator[OwnWait]:
    generation, queue = job.membership.generation, job.membership.queue
    if generation is not None and generation.live:
        yield from _waits_of_members(generation)
    elif queue.by_requested_rank and job.membership.job_spec is not None:
        came = list(queue.by_requested_rank)
        yield OwnWait("to join", came, RankSet.all_but(came, job.membership.job_spec.max_size))
    for barrier in job.standalone_barriers.open.values():
        if came := list(barrier.hosts_by_rank):  # The worker itself is a script that waits for this command.
            yield OwnWait(barrier.describe(), came, RankSet.all_but(came, barrier.size), is_certain=True)


def waits_in_mpi(generation: Generation) -> Iterator[OwnWait]:
    if generation.process_manager is not None and (found := generation.process_manager.open_wait()):
        absent = RankSet(found.report.missing)
        came = (rank for rank in range(generation.world_size) if rank not in absent)
        yield OwnWait("in MPI's start or end", came, absent, is_certain=True)


def _waits_of_members(generation: Generation) -> Iterator[OwnWait]:
    """Ranks that finish early wait in the exit barrier, which is no hang. `finished_ranks` lists them."""
    ranks = [_workers_of(member) for member in generation.members]
    for round_ in generation.rounds:
        if round_.key != EXIT:
            came = [each for rank, _ in round_.requests for each in ranks[rank]]
            yield OwnWait(round_.describe(), came, (each for rank in round_.absent for each in ranks[rank]))
    by_title = defaultdict[str, list[int]](list)
    for member in generation.members:
        for request in member.session.parked():
            if request.wait is not None and request.wait.is_for_keys:
                by_title[request.wait.describe()].extend(ranks[member.rank])
    for title, waiters in by_title.items():
        yield OwnWait(title, waiters, None)


def _workers_of(member: Member) -> Sequence[int]:
    """A member with several slots waits for all of its workers."""
    generation = member.generation
    if generation.world_size > generation.size:
        return generation.worker_ranks(member.rank)[:WATCHED_WORKERS_MAX]
    return (member.rank if member.spec.rank is None else member.spec.rank,)


def finished_ranks(job: Meeting) -> Iterator[int]:
    """Those in the exit barrier."""
    generation = job.membership.generation
    if generation is not None and generation.rounds.exit is not None:
        for member in generation.members:
            if generation.rounds.is_closing(member.rank):
                yield from _workers_of(member)
