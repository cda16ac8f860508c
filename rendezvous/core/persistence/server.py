"""The rows that belong to no job, and the restore of a whole server."""

from __future__ import annotations

import logging
from typing import NamedTuple

from rdzv.protocol.errors import JobClosed
from rendezvous.core.base.context import LogLine
from rendezvous.core.base.wording import quote
from rendezvous.core.invariants import check_job
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.registry import JobRegistry, Recorder
from rendezvous.core.persistence.changes import ChangeLog, MarkRow, RowTree, Writer
from rendezvous.core.persistence.jobs import JobWriter
from rendezvous.core.persistence.records import RecordWriter
from rendezvous.core.session_manager import SessionManager
from rendezvous.core.sessions.leases import TombstoneRecorder


class FloorRow(NamedTuple):
    generation_floor: int = 0


class RetiredRow(NamedTuple):
    last_generation: int


class TombstoneWriter(Writer, TombstoneRecorder):
    def added(self, session_id: bytes) -> None:
        self._log.put((*self._path, session_id), MarkRow())

    def removed(self, session_id: bytes) -> None:
        self._log.drop((*self._path, session_id))


class ServerWriter(Recorder):
    def __init__(self, log: ChangeLog) -> None:
        self._log = log
        self.tombstones = TombstoneWriter(log, ("farewell",))
        self.records: RecordWriter = RecordWriter(log, ("record",))

    def for_job(self, job: Job) -> JobWriter:
        child = ("child", job.parent_generation) if job.parent_generation else ()
        return JobWriter(self._log, ("job", job.name, *child), job)

    def name_retired(self, name: str, last_generation: int) -> None:
        self._log.put(("retired", name), RetiredRow(last_generation))

    def retired_name_removed(self, name: str) -> None:
        self._log.drop(("retired", name))

    def floor_raised(self, generation_floor: int) -> None:
        self._log.put(("floor",), FloorRow(generation_floor))

    def set_aside_dropped(self, name: str) -> None:
        self._log.drop(("aside", name))

    def restore(self, root: RowTree, jobs: JobRegistry, manager: SessionManager) -> None:
        """The log is left with the changes that repair the rows, and with nothing else."""
        context = jobs.context
        jobs.generation_floor = FloorRow(*root["floor"].row).generation_floor
        jobs.retired = {name: RetiredRow(*node.row).last_generation for name, node in root["retired"].children.items()}
        jobs.set_aside = set(root["aside"].children)
        for name in jobs.set_aside:
            text = (
                f"rows of job {name!r} that could not be restored are kept aside, until `rdzv abort --drop` frees them"
            )
            context.batch.log_lines.append(LogLine(text, logging.WARNING, "rows_kept_aside", name))
        for name in self.records.restore(root["record"], jobs.records):
            text = f"the record of job {name!r} cannot be read, so its story is not shown"
            context.batch.log_lines.append(LogLine(text, logging.WARNING, "rows_kept_aside", name))
        for name, node in root["job"].children.items():
            last_timer, used_bytes = context.timers.last_id, context.account.used
            try:
                self._restore_job(jobs, name, node)
            except Exception as error:  # one job's rows must not stop the others
                context.timers.cancel_all_after(last_timer)
                context.unsettled.clear()
                context.account.used = used_bytes
                self._set_aside(jobs, name, root, error)
        for name in jobs.by_name:
            jobs.drop_when_idle(name)
        jobs.settle()
        jobs.records.trim()
        for job in jobs.by_name.values():
            manager.adopt_restored(session for each in job.with_children() for session in each.sessions)
        with self._log.muted():
            for session_id in root["farewell"].children:
                manager.tombstones.add(session_id)

    def _restore_job(self, jobs: JobRegistry, name: str, node: RowTree) -> None:
        with self._log.muted():
            job = jobs.add(name, 0)
            nodes: dict[Job, RowTree] = {job: node}
            nodes |= {jobs.add_child(job, n): child for n, child in node["child"].children.items()}
            for each, its_node in nodes.items():
                _writer_of(each).restore(its_node)
            _writer_of(job).launch.restore(node["launch"], job)
            _writer_of(job).stop.restore(node["stop"], job)
        for each, its_node in nodes.items():
            _writer_of(each).repair(its_node)
        jobs.settle()
        check_job(job)

    def _set_aside(self, jobs: JobRegistry, name: str, root: RowTree, error: Exception) -> None:
        """Move the job's rows out of the way, and leave it closed as failed, so that its status says why."""
        node = root["job"][name]
        self._log.drop(("job", name))
        for path, row in node.items(("aside", name, len(root["aside"][name].children))):
            self._log.put(path, row)
        jobs.set_aside.add(name)
        # The rows may have any shape, so they are not read by name.
        numbers = [*node.row[:1], *node["generation"].row[:1], *node["ending"].children, jobs.generation_floor]
        job = jobs.add(name, max(number for number in numbers if isinstance(number, int)))
        finding = f"{type(error).__name__}: {quote(str(error))}"
        reason = f"its stored rows could not be restored, and are kept aside ({finding})"
        job.log("job_set_aside", reason, logging.ERROR)
        job.close(JobClosed(f"{job.title} failed: {reason}", True, reason))


def _writer_of(job: Job) -> JobWriter:
    assert isinstance(job.recorder, JobWriter)
    return job.recorder
