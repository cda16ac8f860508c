"""The views of a job's record: its times, and each generation's story. Times of day are Unix times."""

from __future__ import annotations

from itertools import accumulate
from typing import cast

from rdzv.protocol.errors import GroupFailed, InvalidRequest, JobClosed
from rendezvous.core.jobs.hangs.stacks import MergedStacks
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.records import GenerationRecord
from rendezvous.core.views import hangs
from rendezvous.core.views.shapes import CauseView, GenerationView, HostView, Page, RunView, page

_HOSTS_SHOWN = 16


def outcome(job: Job) -> JobClosed | None:
    record = job.record
    return None if record is None else record.run.outcome


def last_generation(job: Job) -> int:
    return max(_generations(job), default=job.last_generation)


def times(job: Job) -> RunView:
    """Of the latest run under the job's name. A job that is forming again has had none yet."""
    record = job.record
    if record is None or (record.run.is_over and job.membership.job_spec is not None):
        return {"started_at": None, "ended_at": None, "failures": 0, "lost_seconds": 0}
    run, hang = record.run, None if job.watch is None else job.watch.hang
    stopped_at = run.stopped_at if hang is None else hang.since
    lost = run.lost_seconds + (0 if stopped_at is None else max(job.context.unix_time() - stopped_at, 0))
    return {
        "started_at": round(run.started_at, 3),
        "ended_at": round(run.changed_at, 3) if run.is_over else None,
        "failures": run.failures,
        "lost_seconds": round(lost, 3),
    }


def history(job: Job, offset: int, limit: int) -> Page[GenerationView]:
    """Newest first. A workers' job has no record, and neither has a generation from stored format 1."""
    records, current = _generations(job), job.membership.generation
    numbers = {*records, *job.history.endings, *([current.number] if current else ())}

    def describe(number: int) -> GenerationView:
        record = records.get(number)
        ending, hang = job.history.endings.get(number) or (record and record.ending), record and record.hang
        state = job.state if current is not None and current.number == number else "ended"
        return {
            "generation": number,
            "state": state if ending is None else "ended" if isinstance(ending, GroupFailed) else "finished",
            "cause": _cause(job, ending) if isinstance(ending, GroupFailed) else None,
            "started_at": record and round(record.started_at, 3),
            "ended_at": record and record.ended_at and round(record.ended_at, 3),
            "size": record and record.size,
            "world_size": record and record.world_size,
            "hosts": [] if record is None else _hosts(record, 0, _HOSTS_SHOWN)["items"],
            "hang": record and hang and hangs.describe(hang, (record.ended_at or hang.since) - hang.since),
            **hangs.stacks(MergedStacks() if hang is None else hang.stacks),
        }

    return page(sorted(numbers, reverse=True), offset, limit, describe)


def hosts(job: Job, number: int, offset: int, limit: int) -> Page[HostView]:
    """By node rank."""
    if (record := _generations(job).get(number)) is None:
        raise InvalidRequest(f"this server has no record of generation {number} of {job.title}")
    return _hosts(record, offset, limit)


def _generations(job: Job) -> dict[int, GenerationRecord]:
    record = job.record
    return {} if record is None else record.generations


def _cause(job: Job, failure: GroupFailed) -> CauseView:
    _, message, details = failure.to_wire()
    text = message.removeprefix(f"generation {failure.generation} of {job.title} ended: ")
    return cast(CauseView, {**details, "text": text})


def _hosts(record: GenerationRecord, offset: int, limit: int) -> Page[HostView]:
    end = min(offset + limit, record.size)
    names = record.hosts.split("\n", end)
    firsts = [0, *accumulate(list(record.slots) * end if len(record.slots) == 1 else record.slots[:end])]

    def describe(rank: int) -> HostView:
        return {"rank": rank, "host": names[rank], "worker_ranks": [firsts[rank], firsts[rank + 1] - 1]}

    return page(range(record.size), offset, limit, describe)
