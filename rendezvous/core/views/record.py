"""The views of a job's record: its times, and each generation's story. Times of day are Unix times."""

from __future__ import annotations

from itertools import accumulate
from typing import cast

from rdzv.protocol.errors import GroupFailed, InvalidRequest, JobClosed
from rdzv.protocol.messages import Steps
from rendezvous.core.jobs.hangs.stacks import MergedStacks
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.records import GenerationRecord, Run, SafeSteps
from rendezvous.core.views import hangs
from rendezvous.core.views.shapes import (
    AboutView,
    CauseView,
    GenerationView,
    HostView,
    Page,
    RestartView,
    RunView,
    SnapshotsView,
    TimelineView,
    page,
)

_HOSTS_SHOWN, _CAUSE_LENGTH_MAX = 16, 200


def outcome(job: Job) -> JobClosed | None:
    record = job.record
    return None if record is None else record.run.outcome


def last_generation(job: Job) -> int:
    return max(_generations(job), default=job.last_generation)


def restarts(job: Job) -> int:
    """Of a run that has ended. A failure in its last generation brought none."""
    if job.record is None:
        return 0
    return max(job.record.run.failures - (job.record.run.stopped_for in ("failures", "hangs")), 0)


def times(job: Job) -> RunView:
    """Of the latest run under the job's name. A job that is forming again has had none yet."""
    record, now = job.record, job.context.unix_time()
    has_run = record is not None and not (record.run.is_over and job.membership.job_spec is not None)
    run = record.run if record is not None and has_run else Run(now, now)
    if job.watch is not None and (hang := job.watch.hang) is not None:
        run = run._replace(stopped_at=hang.since, stopped_for="hangs")
    end = run.changed_at if run.is_over else now
    ledger = run.ledger_at(end)
    lost = ledger.known_seconds()
    total, steps = sum(filter(None, lost.values())), run.steps or _last_steps(job, run)
    is_whole = None not in lost.values() and end > run.started_at
    return {
        "about": None if run.about is None else cast(AboutView, run.about._asdict()),
        "started_at": round(run.started_at, 3) if has_run else None,
        "ended_at": round(run.changed_at, 3) if run.is_over else None,
        "failures": run.failures,
        "lost_seconds": round(total, 3),
        "lost": {loss: seconds and round(seconds, 3) for loss, seconds in lost.items()},
        "useful_share": round(max(1 - total / (end - run.started_at), 0), 4) if is_whole else None,
        "step": None if steps is None else steps.last,
        "step_at": None if steps is None else round(steps.last_at, 3),
        "step_seconds": None if steps is None else steps.seconds and float(f"{steps.seconds:.4g}"),
        "steps_redone": None if lost["steps_redone"] is None else ledger.steps_redone,
        "snapshots": None if run.safe_steps is None else _snapshots(run.safe_steps),
    }


def timeline(job: Job) -> TimelineView:
    record = job.record
    if record is None or (record.run.is_over and job.membership.job_spec is not None):
        return {"steps": [], "restarts": []}
    restarts: list[RestartView] = [
        {
            "generation": number,
            "at": round(ended_at, 3),
            "kind": ending.kind,
            "text": _cause(job, ending)["text"][:_CAUSE_LENGTH_MAX],
        }
        for number, (started_at, _, _, ended_at, ending, *_) in record.generations.items()
        if started_at >= record.run.started_at and ended_at is not None and isinstance(ending, GroupFailed)
    ]
    return {"steps": [[round(at, 3), step, number] for at, step, number in record.trail], "restarts": restarts}


def _snapshots(safe: SafeSteps) -> SnapshotsView:
    return {"safe_from_lost_process": safe.process, "safe_from_lost_host": safe.host, "trouble": safe.trouble}


def _last_steps(job: Job, run: Run) -> Steps | None:
    """Until a new generation has a step, the job is where the last one left it."""
    earlier = (each for each in reversed(_generations(job).values()) if each.started_at >= run.started_at)
    return next((each.steps for each in earlier if each.steps is not None), None)


def history(job: Job, offset: int, limit: int) -> Page[GenerationView]:
    """Newest first. A workers' job has no record, and neither has a generation from stored format 1."""
    records, current = _generations(job), job.membership.generation
    numbers = {*records, *job.history.endings, *([current.number] if current else ())}

    def describe(number: int) -> GenerationView:
        record = records.get(number)
        ending, hang = job.history.endings.get(number) or (record and record.ending), record and record.hang
        steps = job.record.run.steps if job.record and job.record.latest == number else record and record.steps
        resumed = None if record is None else record.resumed
        state = job.state if current is not None and current.number == number else "ended"
        return {
            "generation": number,
            "state": state if ending is None else "ended" if isinstance(ending, GroupFailed) else "finished",
            "cause": _cause(job, ending) if isinstance(ending, GroupFailed) else None,
            "started_at": record and round(record.started_at, 3),
            "ended_at": record and record.ended_at and round(record.ended_at, 3),
            "size": record and record.size,
            "world_size": record and record.world_size,
            "first_step": steps.first if steps else None,
            "last_step": steps.last if steps else None,
            "resumed": None if resumed is None else {"step": resumed.step, "refusal": resumed.refusal},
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
