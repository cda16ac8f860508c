"""Watches one host's workers in one generation: sends the server a summary, and a report when it asks.

It is a thread of its own, since it reads files and waits for probes.
"""

from __future__ import annotations

import asyncio
import fcntl
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from rdzv.protocol.messages import WATCHED_WORKERS_MAX, Progress, Steps
from rdzv.protocol.reports import HostReport, Inspect, WorkerReport
from rendezvous.agent.console import describe_own_fault
from rendezvous.agent.plan.agent import HangTimes
from rendezvous.agent.session import AgentSession
from rendezvous.agent.watch.probe.folder import ProbeFolder
from rendezvous.agent.watch.probe.process import Look, ProbedProcess, Sample
from rendezvous.agent.watch.progress import HostProgress
from rendezvous.agent.watch.worker_reports import WorkerProcess, describe_worker, merge_stacks

_POLL_SECONDS = 0.5
_SUMMARY_SECONDS_MIN = 2.0
_EVIDENCE_SECONDS_MIN = 1.0
_CATCH_UP_SECONDS = 10.0
_UNREAD_SECONDS = 1.0
_FLUSH_SECONDS = 0.2
_CLEAN_UP_SECONDS = 3.0  # between a timeout and the exit that it leads to

_told: set[str] = set()  # once for all generations


class Watched(NamedTuple):
    """What is watched. torchrun does not tell its backend the `ranks`, so they then come from the probes."""

    folder: Path
    ranks: range | None
    process_of: Callable[[int], WorkerProcess | None] = lambda rank: None
    agent_moved_at: Callable[[], float] = lambda: -math.inf  # when it last did something that a worker may wait for


class Monitor:
    """Make it on the session's event loop. `say` is called there."""

    def __init__(self, session: AgentSession, watched: Watched, times: HangTimes, say: Callable[[str], object]) -> None:
        self._session, self._generation, self._times, self._say = session, session.group.generation, times, say
        self._loop = asyncio.get_running_loop()
        self._folder, self._process_of = ProbeFolder(watched.folder), watched.process_of
        self._agent_moved_at = watched.agent_moved_at
        self._given_ranks, self._ranks = watched.ranks, (watched.ranks or range(0))[:WATCHED_WORKERS_MAX]
        self._progress = HostProgress(time.monotonic())
        self._events: SimpleQueue[tuple[float, Inspect | Future[None]] | None] = SimpleQueue()
        self._gone: dict[int, ProbedProcess] = {}
        self._seen_waiting_at: dict[int, float] = {}  # by rank, until its main thread has long gone on
        self._last_words: list[Sample] = []  # of the Pythons that have ended with an exception
        self._has_failed = self._has_gpus = self._is_stopped = False
        self._sent_steps: Steps | None = None
        self._summary_due = 0.0
        self._sent_moves, self._sent_still_seconds = 0, 0.0
        self._sent_works, self._sent_idle_seconds = 0, 0.0
        self._latest = -math.inf, HostReport()  # the last report, and when it was finished
        self._evidence = -1, 0.0, HostReport()  # a report from during a wait, with the moves and the wait's age then
        self._longest_waits: dict[str, float] = defaultdict(float)  # of each sort, that ended well
        self._unread_since: dict[str, float] = {}  # by backend whose moves cannot be read
        # A summary comes a little before the session's own heartbeat would, and so takes its place.
        heartbeat = max(session.options.session.ttl / 3 - 2 * _POLL_SECONDS, _SUMMARY_SECONDS_MIN)
        self._summary_seconds = min(heartbeat, min(times) / 3 - _POLL_SECONDS, 25)
        session.on_event(
            lambda each: say(each) if isinstance(each, str) else self._events.put((time.monotonic(), each))
        )
        threading.Thread(target=self._run, name="rdzv-monitor", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._events.put(None)

    async def flush(self) -> None:
        """Sends the latest step, which the server needs before the generation's account is closed."""
        await asyncio.wait([asyncio.wrap_future(self._catch_up())], timeout=_FLUSH_SECONDS)

    def last_word(self) -> Sample | None:
        """Of a worker here that has failed: one with an error of its own, if there is one. It blocks to read them."""
        futures.wait([self._catch_up()], _CATCH_UP_SECONDS)
        return min(self._last_words, key=lambda each: (bool(each.symptom), each.symptom != "timed_out"), default=None)

    def was_waiting(self, rank: int) -> bool:
        """For a worker that has just exited: whether it did so from an unusually long wait, with no move since."""
        moves, _, report = self._evidence
        is_shown = any(each.rank == rank and each.wait for each in report.workers)
        return is_shown and moves == self._progress.moves and rank in self._seen_waiting_at

    def _catch_up(self) -> Future[None]:
        self._events.put((0, done := Future[None]()))
        return done

    def _run(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._folder.close)
            with suppress(OSError):  # systemd's cleaner of old files leaves a locked folder alone.
                stack.callback(os.close, descriptor := os.open(self._folder.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            while True:
                try:  # Hosts whose clocks agree poll together, so the server wakes once for many summaries.
                    event: tuple[float, Inspect | Future[None] | None] | None
                    event = self._events.get(timeout=_POLL_SECONDS - time.time() % _POLL_SECONDS)
                except Empty:
                    event = 0, None
                if event is None or self._is_stopped:
                    return
                try:
                    self._handle(*event)
                except Exception as error:  # One odd sample must not end the watch.
                    if not self._has_failed:
                        self._in_loop(self._say, describe_own_fault("a look for hangs", error) + "; it keeps looking")
                    self._has_failed = True

    def _handle(self, came_at: float, event: Inspect | Future[None] | None) -> None:
        self._poll(checks_all=event is not None)
        if isinstance(event, Inspect):
            has_moved = event.purpose == "hang" and time.monotonic() - self._progress.moved_at < event.still_seconds
            report = HostReport() if has_moved else self._latest[1] if self._latest[0] > came_at else self._report()
            self._send_summary()
            report = self._before_failure(report) if event.purpose == "failure" else report
            report = report._replace(may_miss_moves=bool(self._unread_since) or self._folder.is_blind)
            self._in_loop(self._session.send_report, self._generation, event.serial, report)
        elif event is not None:
            if self._progress.steps != self._sent_steps:
                self._send_summary()
            event.set_result(None)
        else:
            self._send_summary_if_due()
            self._keep_evidence_if_due()

    def _in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _poll(self, checks_all: bool = False) -> None:
        processes, now = self._folder.poll(checks_all), time.monotonic()
        if self._given_ranks is None:
            self._learn_ranks(processes)
        ranks = {process: self._rank_of(process) for process in processes}
        for each, rank in ranks.items():
            if not each.is_alive and each.sample is not None and not _has_just_raised(self._gone.get(rank)):
                self._gone[rank] = each
            elif each.is_alive and each.sample is not None and each.sample.ending is None:
                if each.sample.wait_kind:
                    self._seen_waiting_at[rank] = now
                elif now - self._seen_waiting_at.get(rank, now) > _CLEAN_UP_SECONDS:
                    del self._seen_waiting_at[rank]
        samples = (each.sample for each in processes if each.sample is not None and each.sample.ending)
        self._last_words = [*self._last_words, *(each for each in samples if each not in self._last_words)][-64:]
        self._note_trouble()
        self._has_gpus |= any(each.sample.uses_gpu for each in processes if each.sample is not None)
        self._note_unread({each.sample.unread for each in processes if each.sample is not None} - {""}, now)
        waited, sort = now - self._progress.moved_at, self._sort_of_wait
        was_waiting, moves = bool(self._progress.wait_kinds), self._progress.moves
        self._progress.note(ranks, now)
        self._progress.note_move(min(self._agent_moved_at(), now))
        self._progress.note_work(self._times_of_work(ranks, now), now)
        if was_waiting and self._progress.moves != moves:
            self._longest_waits[sort] = max(self._longest_waits[sort], waited)

    def _times_of_work(self, ranks: Mapping[ProbedProcess, int], now: float) -> Iterator[float]:
        """A worker that cannot be seen may be working."""
        seen = {rank for each, rank in ranks.items() if each.is_alive}
        if self._folder.is_blind or not seen or not all(rank in seen or self._has_exited(rank) for rank in self._ranks):
            yield -math.inf if self._ranks and all(map(self._has_exited, self._ranks)) else now
        yield from (each.worked_at(now) for each in ranks if each.is_alive)

    def _has_exited(self, rank: int) -> bool:
        return rank in self._gone if (process := self._process_of(rank)) is None else process.code is not None

    def _note_trouble(self) -> None:
        if (trouble := self._folder.trouble) and not self._is_stopped:
            unwatched = "no worker is" if self._folder.is_blind else "processes that start now are not"
            ending = f"{unwatched} watched for hangs, steps and errors: make room there, or set TMPDIR"
            self._say_once(unwatched, f"the probes cannot write to {self._folder.path} ({trouble}), so {ending}")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in _told:
            _told.add(topic)
            self._in_loop(self._say, text)

    @property
    def _sort_of_wait(self) -> str:
        """The start, and a GPU's own work, may take longer than the backend lets a collective."""
        kinds = self._progress.wait_kinds
        return "init" if "init" in kinds else "gpu" if kinds == {"gpu"} else ""

    def _note_unread(self, backends: set[str], now: float) -> None:
        """A recorder may show nothing until the first operation, so it gets a moment."""
        self._unread_since = {name: self._unread_since.get(name, now) for name in backends}
        for name in backends:
            if now - self._unread_since[name] >= _UNREAD_SECONDS:
                ending = "a hang may be missed or reported wrongly, and --hang-timeout will not end this job"
                self._say_once(name, f"the probe cannot read all moves of the backend {name}, so {ending}")

    def _learn_ranks(self, processes: list[ProbedProcess]) -> None:
        for variables in (each.variables for each in processes if not self._ranks):
            with suppress(KeyError):
                first = max(variables["RANK"] - variables["LOCAL_RANK"], 0)
                self._ranks = range(first, first + variables["LOCAL_WORLD_SIZE"])[:WATCHED_WORKERS_MAX]

    def _rank_of(self, process: ProbedProcess) -> int:
        return process.rank if process.rank is not None and process.rank in self._ranks else self._ranks.start

    def _send_summary_if_due(self) -> None:
        """The end of a standstill is sent at once, since the server may be showing a hang, and so is the first step."""
        progress, sent, long = self._progress, self._sent_steps, min(self._times) / 2
        is_news = progress.moves != self._sent_moves and self._sent_still_seconds >= long
        is_news |= progress.works != self._sent_works and self._sent_idle_seconds >= long
        is_news |= progress.steps is not None and (sent is None or sent[:2] != progress.steps[:2])
        if (is_news or time.monotonic() >= self._summary_due) and not self._session.is_progress_unanswered:
            self._send_summary()

    def _send_summary(self) -> None:
        progress, ranks, now = self._progress, self._ranks, time.monotonic()
        self._sent_moves, self._sent_still_seconds = progress.moves, now - progress.moved_at
        self._sent_works, self._sent_idle_seconds = progress.works, now - max(progress.worked_at, progress.moved_at)
        self._sent_steps = progress.steps
        self._summary_due = now + self._summary_seconds - _POLL_SECONDS / 2
        facts = progress.moves, self._sent_still_seconds, bool(progress.wait_kinds), ranks.start
        work = progress.works, now - progress.worked_at, progress.steps and progress.steps.seen_from(now)
        summary = Progress._make([*self._times, *facts, *progress.shares(ranks), *work])
        self._in_loop(self._session.send_progress, self._generation, summary)

    def _keep_evidence_if_due(self) -> None:
        """When the backend's timeout ends a wait, the evidence is gone, so it is kept beforehand.

        A look is costly, so a wait gets one only once it is longer than all before it, and again when it has doubled.
        """
        progress, (moves, age, _) = self._progress, self._evidence
        longest = min(self._longest_waits[self._sort_of_wait], min(self._times))
        seconds = time.monotonic() - progress.moved_at
        if progress.wait_kinds and seconds > max(_EVIDENCE_SECONDS_MIN, longest, 2 * age * (moves == progress.moves)):
            self._evidence = progress.moves, seconds, self._with_earlier_evidence(self._report())

    def _before_failure(self, report: HostReport) -> HostReport:
        has_timed_out = any(each.symptom == "timed_out" for each in self._last_words)
        return self._with_earlier_evidence(report)._replace(has_timed_out=has_timed_out)

    def _with_earlier_evidence(self, report: HostReport) -> HostReport:
        """Workers that have failed, given up a wait or fallen silent are shown as they were in this standstill."""
        moves, _, earlier = self._evidence
        if moves != self._progress.moves or len(earlier.workers) != len(report.workers):
            return report
        workers = [_with_lost_evidence(*pair) for pair in zip(earlier.workers, report.workers, strict=True)]
        return report if workers == report.workers else earlier._replace(workers=workers)

    def _report(self) -> HostReport:
        looks: dict[int, dict[ProbedProcess, Look]] = defaultdict(dict)
        for process, look in self._folder.look().items():
            looks[self._rank_of(process)][process] = look
        self._poll()  # A look takes time, in which a worker may move or exit.
        described = [
            describe_worker(rank, looks[rank], self._gone.get(rank), self._process_of(rank), self._has_gpus)
            for rank in self._ranks
        ]
        stacks, left_out = merge_stacks(stack for _, its in described for stack in its)
        left_out += sum(look.threads_left_out for its in looks.values() for look in its.values())
        report = HostReport([each for each, _ in described], stacks, stacks_left_out=left_out)
        self._latest = time.monotonic(), report
        return report


def _with_lost_evidence(then: WorkerReport, now: WorkerReport) -> WorkerReport:
    """One that has left is shown with both facts, since its wait may have timed out or ended well."""
    has_given_up = then.wait is not None and (now.wait is None or now.wait.kind == "gpu")
    is_unseen = now.state == "failed" or (now.state in ("unknown", "held") and bool(then.where) and not now.where)
    if now.is_culprit or not (is_unseen or has_given_up):
        return now
    return then._replace(state="left", note=now.note) if now.state == "left" else then


def _has_just_raised(process: ProbedProcess | None) -> bool:
    """It then stands for its worker, and not the processes that it has brought down."""
    return process is not None and process.has_just_gone() and bool(process.sample and process.sample.raised)
