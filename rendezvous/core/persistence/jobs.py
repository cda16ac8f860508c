"""The rows of a job itself, of its history and of its launch."""

from __future__ import annotations

from typing import NamedTuple

from rdzv.protocol.errors import GroupFailed, JobClosed, WireError, error_from_wire
from rdzv.protocol.messages import JobSpec
from rendezvous.core.base.context import Path
from rendezvous.core.jobs.job import Job, JobRecorder
from rendezvous.core.jobs.launches import LaunchRecorder
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.records import HistoryRecorder
from rendezvous.core.membership.generation import Ending
from rendezvous.core.persistence.changes import ChangeLog, MarkRow, RowTree, Writer
from rendezvous.core.persistence.generations import GenerationWriter
from rendezvous.core.persistence.restarts import RestartWriter, StandingWriter, StopWriter
from rendezvous.core.persistence.sessions import SessionWriter
from rendezvous.core.persistence.stores import StoreWriter


class JobRow(NamedTuple):
    last_generation: int
    job_spec: JobSpec | None
    restarts: int
    outcome: WireError | None


class EndingRow(NamedTuple):
    error: WireError


class AgentRow(NamedTuple):
    launch_id: str | None
    command: str


class HistoryWriter(Writer, HistoryRecorder):
    def added(self, generation: int, ending: Ending) -> None:
        self._log.put((*self._path, generation), EndingRow(ending.to_wire()))

    def removed(self, generation: int) -> None:
        self._log.drop((*self._path, generation))


class LaunchWriter(Writer, LaunchRecorder):
    def agent_added(self, agent: str, launch_id: str | None, command: str) -> None:
        self._log.put((*self._path, agent), AgentRow(launch_id, command))

    def ended(self) -> None:
        self._log.put(self._path, MarkRow())

    def forgotten(self) -> None:
        self._log.drop(self._path)

    def restore(self, node: RowTree, job: NamedJob) -> None:
        for agent, child in node.children.items():
            job.launches.remember(agent, *AgentRow(*child.row))
        if node.row and job.outcome is not None:
            job.launches.resume_ended(job.outcome)


class JobWriter(Writer, JobRecorder):
    store: StoreWriter
    sessions: SessionWriter
    generation: GenerationWriter
    launch: LaunchWriter
    restarts: RestartWriter
    standing: StandingWriter
    stop: StopWriter

    def __init__(self, log: ChangeLog, path: Path, job: Job) -> None:
        super().__init__(log, path)
        self._job = job
        self.store = StoreWriter(log, (*path, "store"))
        self.sessions = SessionWriter(log, path, job)
        self.generation = GenerationWriter(log, (*path, "generation"))
        self.history = HistoryWriter(log, (*path, "ending"))
        self.launch = LaunchWriter(log, (*path, "launch"))
        self.restarts = RestartWriter(log, (*path, "restarts"))
        self.standing = StandingWriter(log, (*path, "host"))
        self.stop = StopWriter(log, (*path, "stop"))

    def changed(self) -> None:
        job = self._job
        outcome = None if job.outcome is None else job.outcome.to_wire()
        self._log.put(self._path, JobRow(job.last_generation, job.membership.job_spec, job.restarts, outcome))

    def dropped(self) -> None:
        self._log.drop(self._path)

    def restore(self, node: RowTree) -> None:
        job, row = self._job, JobRow(*node.row)
        job.last_generation, job.restarts = row.last_generation, row.restarts
        for number, child in node["ending"].in_order():
            ending = error_from_wire(EndingRow(*child.row).error)
            assert isinstance(ending, GroupFailed | JobClosed), "a generation's ending is of an unknown kind"
            job.history.add(number, ending)
        if row.outcome is not None:
            outcome = error_from_wire(row.outcome)
            assert isinstance(outcome, JobClosed), "the outcome is of an unknown kind"
            job.outcome = outcome
        self.restarts.restore(node["restarts"], job.restart_rules)
        self.standing.restore(node["host"], job.standing)
        self.store.restore(node["store"], job.kv.store)
        self.sessions.restore(node)
        if node["generation"].row:
            job.membership.job_spec = JobSpec(*row.job_spec or ())
            self.generation.restore(node["generation"], job)

    def repair(self, node: RowTree) -> None:
        self.sessions.drop_orphans(node)
        self._job.settle_later()  # Spares have no rows, so a job of only spares is now empty.
