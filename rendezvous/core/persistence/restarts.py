"""The rows of what a job knows for its restarts: its policy, its hosts' standing, and a stop that is planned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, get_args

from rdzv.protocol.messages import Policy
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.planned_stop import PlannedStop, Position, StopRecorder
from rendezvous.core.jobs.restart_rules import RestartRecorder, RestartRules
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.standing import Blame, Mark, Standing, StandingRecorder, State
from rendezvous.core.persistence.changes import RowTree, Writer


class RestartsRow(NamedTuple):
    policy: Policy
    failed_at: Sequence[float]  # Unix times, since the server's own clock starts anew
    quick_failures: int
    first_failure: tuple[int, str] | None = None


class HostRow(NamedTuple):
    serial: int
    mark: Mark


class StopRow(NamedTuple):
    cause: Cause
    last_position: Position | None
    stopped_at: int | None
    has_leaver: bool


class RestartWriter(Writer, RestartRecorder):
    def changed(self, rules: RestartRules) -> None:
        failed_at = list(map(rules.context.unix_time_of, rules.failed_at))
        self._log.put(self._path, RestartsRow(rules.policy, failed_at, rules.quick_failures, rules.first_failure))

    def restore(self, node: RowTree, rules: RestartRules) -> None:
        if node.row:
            row = RestartsRow(*node.row)
            rules.policy = Policy(*row.policy)
            with self._log.muted():
                rules.resume(row.failed_at, row.quick_failures, row.first_failure)


class StandingWriter(Writer, StandingRecorder):
    def marked(self, state: State, mark: Mark) -> None:
        self._log.put((*self._path, state, mark.host), HostRow(self._log.next_serial(), mark))

    def unmarked(self, state: State, mark: Mark) -> None:
        self._log.drop((*self._path, state, mark.host))

    def blamed(self, blame: Blame | None) -> None:
        if blame is None:
            self._log.drop((*self._path, "blame"))
        else:
            self._log.put((*self._path, "blame"), blame)

    def restore(self, node: RowTree, standing: Standing) -> None:
        standing.blame = Blame(*node["blame"].row) if node["blame"].row else None
        for state in get_args(State):
            for serial, mark in sorted(HostRow(*child.row) for child in node[state].children.values()):
                self._log.restore_serial(serial)
                standing.put(state, Mark(*mark))


class StopWriter(Writer, StopRecorder):
    def changed(self, stop: PlannedStop) -> None:
        self._log.put(self._path, StopRow(stop.cause, stop.last_position, stop.stopped_at, stop.has_leaver))

    def ended(self) -> None:
        self._log.drop(self._path)

    def restore(self, node: RowTree, job: NamedJob) -> None:
        """Once the workers' job is restored. They get their whole time again."""
        if node.row and job.membership.generation is not None:
            row, seconds = StopRow(*node.row), job.restart_rules.policy.stop_timeout
            stop = job.planned_stop = PlannedStop(job.membership.generation, Cause(*row.cause), seconds, self)
            stop.last_position = row.last_position and (row.last_position[0], row.last_position[1])
            stop.stopped_at, stop.has_leaver = row.stopped_at, row.has_leaver
            stop.ask(job.workers_membership, is_restored=True)
