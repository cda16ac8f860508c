"""The views of a hang, of stragglers and of stacks. Every rank in them is a worker's."""

from __future__ import annotations

from typing import cast

from rdzv.protocol.ranges import runs_of
from rendezvous.core.jobs.hangs.diagnosis import Suspect
from rendezvous.core.jobs.hangs.stacks import MergedStacks, Ranks
from rendezvous.core.jobs.hangs.watch import Hang
from rendezvous.core.jobs.job import Job
from rendezvous.core.views.shapes import HangView, RanksView, SlowView, StacksView, SuspectView


def current(job: Job, with_stacks: bool) -> HangView | None:
    if job.watch is None or (hang := job.watch.hang) is None:
        return None
    view = describe(hang, max(job.context.unix_time() - hang.since, 0))
    return cast(HangView, {**view, **stacks(hang.stacks)}) if with_stacks else view


def describe(hang: Hang, seconds: float) -> HangView:
    diagnosis = hang.diagnosis
    return {
        "since": round(hang.since, 3),
        "seconds": round(seconds, 3),
        "verdict": diagnosis.verdict,
        "text": diagnosis.describe(),
        "suspects": list(map(_suspect, diagnosis.suspects)),
        "suspect_count": diagnosis.suspect_count,
        "unseen": list(map(_suspect, diagnosis.unseen)),
        "waiting": [{**_ranks(each.ranks, each.title), "where": each.where or None} for each in diagnosis.waiting],
    }


def slow(job: Job) -> list[SlowView]:
    return [] if job.watch is None else [cast(SlowView, each._asdict()) for each in job.watch.stragglers()]


def stacks(merged: MergedStacks) -> StacksView:
    return {
        "stacks": [
            {**_ranks(each.ranks, each.title), "host": each.host, "frames": each.frames.splitlines()}
            for each in merged.stacks
        ],
        "stacks_left_out": merged.left_out,
    }


def _suspect(suspect: Suspect) -> SuspectView:
    return {"rank": suspect.rank, "host": suspect.host, "where": suspect.where or None, "note": suspect.note}


def _ranks(ranks: Ranks, title: str) -> RanksView:
    return {"title": title, "count": ranks.size, "ranks": runs_of(ranks.ranges)}
