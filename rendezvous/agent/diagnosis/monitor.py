"""Watches one host's workers in one generation: sends the server a summary, and a report when it asks.

It is a thread of its own, since it reads files and waits for probes, and since torchrun's agent has no event loop.
"""

from __future__ import annotations

import fcntl
import math
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from rdzv.agents.hang_times import HangTimes
from rdzv.protocol.messages import WATCHED_WORKERS_MAX
from rdzv.protocol.reports import TIMED_OUT, HostReport
from rdzv.session.base_group import BaseGroup
from rdzv.session.calls import Call
from rdzv.session.operation import Operation, nothing
from rendezvous.agent.diagnosis.progress import HostProgress
from rendezvous.agent.diagnosis.worker_reports import WorkerProcess, describe_worker, merge_stacks
from rendezvous.agent.process.probe.folder import Look, ProbedProcess, ProbeFolder

_POLL_SECONDS = 0.5
_SUMMARY_SECONDS_MIN = 2.0
_SNAPSHOT_SECONDS_MIN = 1.0
_CALL_SECONDS = 10.0


class Watched(NamedTuple):
    """What is watched. torchrun does not tell its backend the `ranks`, so they then come from the probes."""

    folder: Path
    ranks: range | None
    process_of: Callable[[int], WorkerProcess | None] = lambda rank: None


class Monitor:
    """`start_call` and `say` are called from its thread."""

    def __init__(
        self,
        group: BaseGroup,
        watched: Watched,
        times: HangTimes,
        start_call: Callable[[Call], object],
        say: Callable[[str], object],
    ) -> None:
        self._group, self._times, self._start_call, self._say = group, times, start_call, say
        self._folder, self._process_of = ProbeFolder(watched.folder), watched.process_of
        self._given_ranks, self._ranks = watched.ranks, (watched.ranks or range(0))[:WATCHED_WORKERS_MAX]
        self._progress = HostProgress(time.monotonic())
        self._events: SimpleQueue[tuple[float, list[Any]] | None] = SimpleQueue()
        self._gone: dict[int, ProbedProcess] = {}
        self._summary: Call | None = None
        self._summary_due = 0.0
        self._sent_moves, self._sent_still_seconds = 0, 0.0
        self._latest = -math.inf, HostReport()  # the last report, and when it was finished
        self._snapshot = -1, 0.0, HostReport()  # a report from during a wait, with the moves and the wait's age then
        self._longest_waits: dict[bool, float] = defaultdict(float)  # that ended well, at the start and later
        self.max_restarts: int | None = None  # torchrun's, as its workers were told
        # A summary comes a little before the session's own heartbeat would, and so takes its place.
        heartbeat = max(group._session.options.ttl / 3 - 2 * _POLL_SECONDS, _SUMMARY_SECONDS_MIN)
        self._summary_seconds = min(heartbeat, min(times) / 3 - _POLL_SECONDS, 25)
        group._state.on_agent_event(lambda event: self._events.put((time.monotonic(), event)))
        threading.Thread(target=self._run, name="rdzv-monitor", daemon=True).start()

    def stop(self) -> None:
        self._events.put(None)

    def error_like(self, pattern: re.Pattern[str]) -> str:
        """A worker's uncaught exception that matches, if there is one."""
        endings = (each.sample.ending or "" for each in list(self._gone.values()) if each.sample is not None)
        return next(filter(pattern.search, endings), "")

    def catch_up(self) -> None:
        """Returns once it has read the probes' last words."""
        self._events.put((0, ["catch up", done := threading.Event()]))
        done.wait(_CALL_SECONDS)

    def _run(self) -> None:
        with ExitStack() as stack:
            with suppress(OSError):  # systemd's cleaner of old files leaves a locked folder alone.
                stack.callback(os.close, descriptor := os.open(self._folder.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            while True:
                try:  # Hosts whose clocks agree poll together, so the server wakes once for many summaries.
                    event = self._events.get(timeout=_POLL_SECONDS - time.time() % _POLL_SECONDS)
                except Empty:
                    event = 0, []
                if event is None:
                    return
                self._poll(checks_all=bool(event[1]))
                self._handle(*event)

    def _handle(self, came_at: float, event: list[Any]) -> None:
        match event:
            case ["hang" | "stopping", text, *_]:
                self._say(text)
            case ["inspect", serial, purpose, still_seconds, *_]:
                has_moved = purpose == "hang" and time.monotonic() - self._progress.moved_at < still_seconds
                report = HostReport() if has_moved else self._latest[1] if self._latest[0] > came_at else self._report()
                self._poll()
                self._send_summary()
                self._send(
                    "report", serial, (self._before_failure(report) if purpose == "failure" else report).encode()
                )
            case ["catch up", done]:
                done.set()
            case _:
                self._send_summary_if_due()
                self._take_snapshot_if_due()

    def _poll(self, checks_all: bool = False) -> None:
        processes, now = self._folder.poll(checks_all), time.monotonic()
        if self._given_ranks is None:
            self._learn_ranks(processes)
        ranks = {process: self._rank_of(process) for process in processes}
        self._gone.update((rank, each) for each, rank in ranks.items() if not each.is_alive and each.sample is not None)
        waited, was_at_start = now - self._progress.moved_at, "init" in self._progress.wait_kinds
        was_waiting, moves = bool(self._progress.wait_kinds), self._progress.moves
        self._progress.note(ranks, now)
        if was_waiting and self._progress.moves != moves:
            self._longest_waits[was_at_start] = max(self._longest_waits[was_at_start], waited)

    def _learn_ranks(self, processes: list[ProbedProcess]) -> None:
        for variables in (each.variables for each in processes if not self._ranks):
            with suppress(KeyError):
                first = max(variables["RANK"] - variables["LOCAL_RANK"], 0)
                self._ranks = range(first, first + variables["LOCAL_WORLD_SIZE"])[:WATCHED_WORKERS_MAX]
                self.max_restarts = variables["TORCHELASTIC_MAX_RESTARTS"]

    def _rank_of(self, process: ProbedProcess) -> int:
        return process.rank if process.rank is not None and process.rank in self._ranks else self._ranks.start

    def _send_summary_if_due(self) -> None:
        """A move after a standstill is sent at once, since the server may be showing a hang."""
        resumes = self._progress.moves != self._sent_moves and self._sent_still_seconds >= min(self._times) / 2
        is_away = self._summary is not None and not self._summary.done
        if (resumes or time.monotonic() >= self._summary_due) and not is_away:
            self._send_summary()

    def _send_summary(self) -> None:
        progress, ranks, now = self._progress, self._ranks, time.monotonic()
        self._sent_moves, self._sent_still_seconds = progress.moves, now - progress.moved_at
        self._summary_due = now + self._summary_seconds - _POLL_SECONDS / 2
        facts = progress.moves, self._sent_still_seconds, bool(progress.wait_kinds), ranks.start
        self._summary = self._send("progress", *self._times, *facts, *progress.shares(ranks))

    def _send(self, name: str, *arguments: object) -> Call:
        """Nobody waits for the reply. If the server is away, the next summary says it all again."""
        number = self._group.generation
        operation = Operation(name, (number, *arguments), nothing, generation=number, quiet=True)
        self._start_call(call := Call(operation, _CALL_SECONDS, time.monotonic(), lambda: None))
        return call

    def _take_snapshot_if_due(self) -> None:
        """When the backend's timeout ends a wait, the evidence is gone, so it is kept beforehand.

        A look is costly, so a wait gets one only once it is longer than all before it, and again when it has doubled.
        """
        progress, (moves, age, _) = self._progress, self._snapshot
        longest = min(self._longest_waits["init" in progress.wait_kinds], min(self._times))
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
        has_timed_out = bool(self.error_like(TIMED_OUT)) or any(TIMED_OUT.search(each.note) for each in report.workers)
        if moves != self._progress.moves or len(earlier.workers) != len(report.workers):
            return report._replace(has_timed_out=has_timed_out)
        workers = [
            then if now.state == "failed" or (then.wait and not now.wait) else now
            for then, now in zip(earlier.workers, report.workers, strict=True)
        ]
        return HostReport(workers, earlier.stacks, has_timed_out)

    def _report(self) -> HostReport:
        looks: dict[int, dict[ProbedProcess, Look]] = defaultdict(dict)
        for process, look in self._folder.look().items():
            looks[self._rank_of(process)][process] = look
        described = [
            describe_worker(rank, looks[rank], self._gone.get(rank), self._process_of(rank)) for rank in self._ranks
        ]
        report = HostReport([each for each, _ in described], merge_stacks(s for _, its in described for s in its))
        self._latest = time.monotonic(), report
        return report
