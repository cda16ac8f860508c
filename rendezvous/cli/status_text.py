"""A job's status, for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.views.status import RANK_STATES
from rendezvous.terminal import escape_controls, one_line

View = dict[str, Any]


def describe_jobs(jobs: Sequence[View]) -> str:
    rows = [
        (
            *(job[field] for field in ("job", "state", "generation", "size", "spares", "restarts", "bytes")),
            "-" if job["waited_seconds"] is None else _duration(job["waited_seconds"]),
        )
        for job in jobs
    ]
    titles = ("JOB", "STATE", "GENERATION", "MEMBERS", "SPARES", "RESTARTS", "BYTES", "LONGEST WAIT")
    return "\n".join(_table(titles, rows)) if jobs else "no jobs"


def describe_job(job: View) -> str:
    return "\n".join(_job_lines(job, f"job {job['job']}"))


def _job_lines(job: View, title: str) -> Iterator[str]:
    counts = {"member": job["size"], "worker": job["world_size"] * (job["world_size"] > job["size"])}
    counts |= {"spare": job["spares"], "restart": job["restarts"], "key": job["keys"]}
    facts = [job["state"], *[f"generation {job['generation']}"] * bool(job["generation"])]
    facts += [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    yield one_line(f"{title}: {', '.join(facts)}")
    if job["state"] == "failed":
        yield one_line(f"reason: {job['outcome']['reason']}")
    if job["ranks"]:
        marks: Counter[str] = Counter(job["ranks"])
        yield "ranks: " + ", ".join(f"{marks[mark]} {state}" for mark, state in RANK_STATES.items() if marks[mark])

    if job["joining"]:
        yield from _wait_lines(job["joining"] | {"title": "the next generation"})
    for barrier in job["barriers"]:
        yield from _wait_lines(barrier)
    if (unshown := job["open_barriers"] - len(job["barriers"]) - (job["workers"] or {}).get("open_barriers", 0)) > 0:
        yield f"\nand {unshown} newer barriers"
    yield from _unreachable_lines(job)
    if job["late"]:
        yield "\nlate most often:"
        rows = [(m["rank"], m["name"], m["host"], m["times"], _duration(m["seconds"])) for m in job["late"]]
        yield from _table(("RANK", "NAME", "HOST", "TIMES", "IN ALL"), rows, "  ")
    yield from _generation_lines(job["generations"])
    if job["workers"]:
        yield ""
        yield from _job_lines(job["workers"], "its workers")


def _wait_lines(wait: View) -> Iterator[str]:
    line = f"{wait['title']}, open for {_duration(wait['seconds'])}: {wait['arrived']} of {wait['size']} have arrived"
    if wait["missing"]:
        line += (
            f"; missing ranks {format_ranges([end for first, last in wait['missing'] for end in (first, last + 1)])}"
        )
    yield "\n" + one_line(line)
    if wait["absent"]:
        rows = [
            (m["rank"], m["name"], m["host"], f"{_duration(m['silent_seconds'])} ago", m["activity"])
            for m in wait["absent"]
        ]
        yield from _table(("RANK", "NAME", "HOST", "LAST HEARD", "DOING"), rows, "  ")
    else:
        yield "  " + one_line(wait["text"])


def _unreachable_lines(job: View) -> Iterator[str]:
    for mark in "sx":
        if ranks := [rank for rank, each in enumerate(job["ranks"]) if each == mark]:
            yield f"\n{RANK_STATES[mark]}: ranks {format_ranges(to_ranges(ranks))}"


def _generation_lines(generations: Sequence[View]) -> Iterator[str]:
    """Only the latest cause is shown with its detail."""
    if any(each["cause"] for each in generations):
        yield "\ngenerations:"
        latest = next(each for each in generations if each["cause"])
        for each in generations:
            yield one_line(f"  {each['generation']}: {each['cause']['text'] if each['cause'] else each['state']}")
            if each is latest:
                yield from (f"     | {line}" for line in escape_controls(each["cause"]["detail"]).splitlines())


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> Iterator[str]:
    lines = [[one_line(str(cell)) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        yield (indent + "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))).rstrip()


def _duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {int(seconds % 60)} s" if minutes else f"{seconds:.1f} s"
