"""A job's status, for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rdzv.protocol.messages import shown_name
from rdzv.protocol.ranges import format_ranges, to_ranges
from rdzv.session.arguments import clipped
from rendezvous.core.base.wording import rank_noun
from rendezvous.core.views.shapes import RANK_STATES, Overview, Summary, WaitView, WholeJob
from rendezvous.text.hangs import hang_lines, slow_lines
from rendezvous.text.record import generation_lines, member_lines, run_lines, standing_lines
from rendezvous.text.terminal import duration, one_line, rank_list, table, time_of_day

_SCRIPT_LENGTH_MAX = 60


def describe_jobs(jobs: Sequence[Summary]) -> str:
    rows = [
        (
            job["job"],
            _state(job),
            *(job["generation"], members_of(job), job["spares"], job["restarts"], job["bytes"]),
            "-" if job["waited_seconds"] is None else duration(job["waited_seconds"]),
            "-" if job["ended_at"] is None else time_of_day(job["ended_at"]),
            "-" if job["step"] is None else job["step"],
        )
        for job in jobs
    ]
    titles = ("JOB", "STATE", "GENERATION", "MEMBERS", "SPARES", "RESTARTS", "BYTES", "LONGEST WAIT", "ENDED", "STEP")
    return "\n".join(table(titles, rows)) if jobs else "no jobs"


def describe_own_jobs(jobs: Sequence[tuple[str, Summary]]) -> str:
    """Each has the name by which the commands find it."""
    rows = [
        (
            name,
            _state(job),
            members_of(job) if job["size"] or job["joined"] else "-",
            "-" if job["step"] is None else job["step"],
            job["failures"],
            *("-" if at is None else time_of_day(at) for at in (job["started_at"], job["ended_at"])),
            clipped(job["about"]["script"], _SCRIPT_LENGTH_MAX) if job["about"] else "-",
        )
        for name, job in jobs
    ]
    titles = ("JOB", "STATE", "MEMBERS", "STEP", "FAILURES", "STARTED", "ENDED", "SCRIPT")
    return "\n".join(table(titles, rows)) if jobs else "no jobs"


def describe_job(job: WholeJob, whole: bool = False) -> str:
    """Unless `whole`, long lists are cut, with a word on what is left out."""
    lines = [*_job_lines(job, f"job {job['job']}", whole), *member_lines(job, whole)]
    if job["workers"]:
        lines += ["", *_job_lines(job["workers"], "its workers", whole)]
    return "\n".join(lines)


def members_of(job: Summary) -> str:
    """Of a job that forms, those who have come."""
    if job["joined"] is None or job["min_size"] is None:
        return str(job["size"])
    return f"{job['joined']} of {job['min_size']}{'+' * (job['max_size'] != job['min_size'])}"


def _state(job: Summary) -> str:
    return "hung" if job["hang"] and job["state"] in ("running", "failing") else job["state"]


def _job_lines(job: Overview, title: str, whole: bool) -> Iterator[str]:
    noun = rank_noun(of_nodes := job["of_agents"] or job["world_size"] > job["size"])
    counts = {"host" if job["of_agents"] else "member": job["size"], "worker": job["world_size"] * of_nodes}
    counts |= {"spare": job["spares"], "restart": job["restarts"], "key": job["keys"]}
    facts = [_state(job), *[f"generation {job['generation']}"] * bool(job["generation"])]
    facts += [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    yield one_line(f"{title}: {', '.join(facts)}")
    if job["reason"]:
        yield one_line(f"reason: {job['reason']}")
    yield from run_lines(job)
    yield from (one_line(f"{name}: {value}") for name, value in (job["about"] or {}).items() if value)
    if job["ranks"]:
        marks: Counter[str] = Counter(job["ranks"])
        yield f"{noun}s: " + ", ".join(f"{marks[mark]} {state}" for mark, state in RANK_STATES.items() if marks[mark])
    if job["hang"]:
        yield from ["", *hang_lines(job["hang"], whole)]
    if job["slow"]:
        yield from ["", *slow_lines(job["slow"])]
    if stop := job["planned_stop"]:
        step = "at a step that is not yet agreed" if stop["after_step"] is None else f"after step {stop['after_step']}"
        yield "\n" + one_line(f"stopping {step}, for {duration(stop['seconds'])} now: {stop['reason']}")
    yield from standing_lines(job)

    if joining := job["joining"]:
        needed = f"; it needs {joining['needed']}" * (joining["needed"] < joining["size"])
        seconds = joining["last_call_seconds"]
        last_call = f", and starts in {duration(seconds)} unless it fills up" if seconds else ""
        yield from _wait_lines(joining, "the next generation", noun, needed + last_call)
    for barrier in job["barriers"]:
        yield from _wait_lines(barrier, barrier["title"], "rank" if barrier["kind"] in ("pmi", "meeting") else noun)
    of_workers = job["workers"]["open_barriers"] if job["workers"] else 0
    if (unshown := job["open_barriers"] - len(job["barriers"]) - of_workers) > 0:
        yield f"\nand {unshown} newer barriers"
    yield from _key_wait_lines(job, noun)
    yield from _unreachable_lines(job, noun)
    if job["late"]:
        yield "\nlate most often:"
        rows = [(m["rank"], shown_name(m["name"]), m["host"], m["times"], duration(m["seconds"])) for m in job["late"]]
        yield from table((noun.upper(), "NAME", "HOST", "TIMES", "IN ALL"), rows, "  ")
    yield from generation_lines(job, whole)


def _wait_lines(wait: WaitView, title: str, noun: str, more: str = "") -> Iterator[str]:
    line = f"{title}, open for {duration(wait['seconds'])}: {wait['arrived']} of {wait['size']} have arrived{more}"
    if wait["missing"]:
        line += f"; missing {noun}s {rank_list(wait['missing'])}"
    yield "\n" + one_line(line)
    if wait["absent"]:
        rows = [
            (m["rank"], shown_name(m["name"]), m["host"], f"{duration(m['silent_seconds'])} ago", m["activity"])
            for m in wait["absent"]
        ]
        yield from table((noun.upper(), "NAME", "HOST", "LAST HEARD", "DOING"), rows, "  ")
    else:
        yield "  " + one_line(wait["text"])


def _unreachable_lines(job: Overview, noun: str) -> Iterator[str]:
    for mark in "sx":
        if ranks := [rank for rank, each in enumerate(job["ranks"]) if each == mark]:
            hosts = ", ".join(each["host"] for each in job["silent"] if mark == "s")
            hosts += ", ..." * (0 < len(job["silent"]) < len(ranks) and mark == "s")
            yield "\n" + one_line(
                f"{RANK_STATES[mark]}: {noun}s {format_ranges(to_ranges(ranks))}{', on ' * bool(hosts)}{hosts}"
            )


def _key_wait_lines(job: Overview, noun: str) -> Iterator[str]:
    for wait in job["key_waits"]:
        who = f": {noun}{'s' * (wait['count'] > 1)} {rank_list(wait['ranks'])}" if wait["ranks"] else ""
        yield "\n" + one_line(f"{wait['count']} wait{'s' * (wait['count'] == 1)} {wait['title']}{who}")
