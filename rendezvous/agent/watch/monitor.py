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
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from rdzv.protocol.messages import WATCHED_WORKERS_MAX, Progress
from rdzv.protocol.reports import HostReport, Inspect
from rendezvous.agent.console import describe_own_fault
from rendezvous.agent.plan.agent import HangTimes
from rendezvous.agent.session import AgentSession
from rendezvous.agent.watch.probe.folder import Look, ProbedProcess, ProbeFolder, Sample
from rendezvous.agent.watch.progress import HostProgress
from rendezvous.agent.watch.worker_reports import WorkerProcess, describe_worker, merge_stacks

_POLL_SECONDS = 0.5
_SUMMARY_SECONDS_MIN = 2.0
_SNAPSHOT_SECONDS_MIN = 1.0
_CATCH_UP_SECONDS = 10.0
_UNREAD_SECONDS = 1.0

_told_unread: set[str] = set()  # once for all generations


class Watched(NamedTuple):
    """What is watched. torchrun does not tell its backend the `ranks`, so they then come from the probes."""

    folder: Path
    ranks: range | None
    process_of: Callable[[int], WorkerProcess | None] = lambda rank: None


class Monitor:
    """Make it on the session's event loop. `say` is called there."""

    def __init__(self, session: AgentSession, watched: Watched, times: HangTimes, say: Callable[[str], object]) -> None:
        self._session, self._generation, self._times, self._say = session, session.group.generation, times, say
        self._loop = asyncio.get_running_loop()
        self._folder, self._process_of = ProbeFolder(watched.folder), watched.process_of
        self._given_ranks, self._ranks = watched.ranks, (watched.ranks or range(0))[:WATCHED_WORKERS_MAX]
        self._progress = HostProgress(time.monotonic())
        self._events: SimpleQueue[tuple[float, Inspect | threading.Event] | None] = SimpleQueue()
        self._gone: dict[int, ProbedProcess] = {}
        self._complaints: list[Sample] = []  # the last words of workers that only lost a peer, or gave up on one
        self._has_failed = self._has_gpus = False
        self._summary_due = 0.0
        self._sent_moves, self._sent_still_seconds = 0, 0.0
        self._latest = -math.inf, HostReport()  # the last report, and when it was finished
        self._snapshot = -1, 0.0, HostReport()  # a report from during a wait, with the moves and the wait's age then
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
        self._events.put(None)

    def complaint(self) -> Sample | None:
        """The last word of a worker here that only waited for another, if there is one. It blocks to read them."""
        self._events.put((0, done := threading.Event()))
        done.wait(_CATCH_UP_SECONDS)
        return min(self._complaints, key=lambda each: each.symptom != "timed_out", default=None)

    def _run(self) -> None:
        with ExitStack() as stack:
            with suppress(OSError):  # systemd's cleaner of old files leaves a locked folder alone.
                stack.callback(os.close, descriptor := os.open(self._folder.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            while True:
                try:  # Hosts whose clocks agree poll together, so the server wakes once for many summaries.
                    event: tuple[float, Inspect | threading.Event | None] | None
                    event = self._events.get(timeout=_POLL_SECONDS - time.time() % _POLL_SECONDS)
                except Empty:
                    event = 0, None
                if event is None:
                    return
                try:
                    self._handle(*event)
                except Exception as error:  # One odd sample must not end the watch.
                    if not self._has_failed:
                        self._in_loop(self._say, describe_own_fault("a look for hangs", error) + "; it keeps looking")
                    self._has_failed = True

    def _handle(self, came_at: float, event: Inspect | threading.Event | None) -> None:
        self._poll(checks_all=event is not None)
        if isinstance(event, Inspect):
            has_moved = event.purpose == "hang" and time.monotonic() - self._progress.moved_at < event.still_seconds
            report = HostReport() if has_moved else self._latest[1] if self._latest[0] > came_at else self._report()
            self._poll()
            self._send_summary()
            report = self._before_failure(report) if event.purpose == "failure" else report
            report = report._replace(may_miss_moves=bool(self._unread_since))
            self._in_loop(self._session.send_report, self._generation, event.serial, report)
        elif event is not None:
            event.set()
        else:
            self._send_summary_if_due()
            self._take_snapshot_if_due()

    def _in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _poll(self, checks_all: bool = False) -> None:
        processes, now = self._folder.poll(checks_all), time.monotonic()
        if self._given_ranks is None:
            self._learn_ranks(processes)
        ranks = {process: self._rank_of(process) for process in processes}
        self._gone.update((rank, each) for each, rank in ranks.items() if not each.is_alive and each.sample is not None)
        samples = (each.sample for each in processes if each.sample is not None and each.sample.symptom)
        self._complaints += [each for each in samples if each not in self._complaints]
        self._has_gpus |= any(each.sample.uses_gpu for each in processes if each.sample is not None)
        self._note_unread({each.sample.unread for each in processes if each.sample is not None} - {""}, now)
        waited, sort = now - self._progress.moved_at, self._sort_of_wait
        was_waiting, moves = bool(self._progress.wait_kinds), self._progress.moves
        self._progress.note(ranks, now)
        if was_waiting and self._progress.moves != moves:
            self._longest_waits[sort] = max(self._longest_waits[sort], waited)

    @property
    def _sort_of_wait(self) -> str:
        """The start, and a GPU's own work, may take longer than the backend lets a collective."""
        kinds = self._progress.wait_kinds
        return "init" if "init" in kinds else "gpu" if kinds == {"gpu"} else ""

    def _note_unread(self, backends: set[str], now: float) -> None:
        """A recorder may show nothing until the first operation, so it gets a moment."""
        self._unread_since = {name: self._unread_since.get(name, now) for name in backends}
        for name in backends - _told_unread:
            if now - self._unread_since[name] >= _UNREAD_SECONDS:
                _told_unread.add(name)
                ending = "a hang may be missed or reported wrongly, and --hang-timeout will not end this job"
                self._in_loop(self._say, f"the probe cannot read all moves of the backend {name}, so {ending}")

    def _learn_ranks(self, processes: list[ProbedProcess]) -> None:
        for variables in (each.variables for each in processes if not self._ranks):
            with suppress(KeyError):
                first = max(variables["RANK"] - variables["LOCAL_RANK"], 0)
                self._ranks = range(first, first + variables["LOCAL_WORLD_SIZE"])[:WATCHED_WORKERS_MAX]

    def _rank_of(self, process: ProbedProcess) -> int:
        return process.rank if process.rank is not None and process.rank in self._ranks else self._ranks.start

    def _send_summary_if_due(self) -> None:
        """A move after a standstill is sent at once, since the server may be showing a hang."""
        resumes = self._progress.moves != self._sent_moves and self._sent_still_seconds >= min(self._times) / 2
        if (resumes or time.monotonic() >= self._summary_due) and not self._session.is_progress_unanswered:
            self._send_summary()

    def _send_summary(self) -> None:
        progress, ranks, now = self._progress, self._ranks, time.monotonic()
        self._sent_moves, self._sent_still_seconds = progress.moves, now - progress.moved_at
        self._summary_due = now + self._summary_seconds - _POLL_SECONDS / 2
        facts = progress.moves, self._sent_still_seconds, bool(progress.wait_kinds), ranks.start
        summary = Progress._make([*self._times, *facts, *progress.shares(ranks)])
        self._in_loop(self._session.send_progress, self._generation, summary)

    def _take_snapshot_if_due(self) -> None:
        """When the backend's timeout ends a wait, the evidence is gone, so it is kept beforehand.

        A look is costly, so a wait gets one only once it is longer than all before it, and again when it has doubled.
        """
        progress, (moves, age, _) = self._progress, self._snapshot
        longest = min(self._longest_waits[self._sort_of_wait], min(self._times))
        seconds = time.monotonic() - progress.moved_at
        if progress.wait_kinds and seconds > max(_SNAPSHOT_SECONDS_MIN, longest, 2 * age * (moves == progress.moves)):
            report = self._report()
            if moves != progress.moves or any(each.wait for each in report.workers):
                self._snapshot = progress.moves, seconds, report
            else:
                self._snapshot = moves, seconds, self._snapshot[2]

    def _before_failure(self, report: HostReport) -> HostReport:
        """Workers that have failed, or have given up a wait, are shown as they were during that wait."""
        moves, _, earlier = self._snapshot
        has_timed_out = any(each.symptom == "timed_out" for each in self._complaints)
        if moves != self._progress.moves or len(earlier.workers) != len(report.workers):
            return report._replace(has_timed_out=has_timed_out)
        workers = [
            then if now.state == "failed" or (then.wait and (not now.wait or now.wait.kind == "gpu")) else now
            for then, now in zip(earlier.workers, report.workers, strict=True)
        ]
        return HostReport(workers, earlier.stacks, has_timed_out)

    def _report(self) -> HostReport:
        looks: dict[int, dict[ProbedProcess, Look]] = defaultdict(dict)
        for process, look in self._folder.look().items():
            looks[self._rank_of(process)][process] = look
        described = [
            describe_worker(rank, looks[rank], self._gone.get(rank), self._process_of(rank), self._has_gpus)
            for rank in self._ranks
        ]
        report = HostReport([each for each, _ in described], merge_stacks(s for _, its in described for s in its))
        self._latest = time.monotonic(), report
        return report
