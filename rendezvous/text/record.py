"""A job's generations, its members and its hosts' standing, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rdzv.protocol.messages import shown_name
from rendezvous.core.base.wording import counted
from rendezvous.core.views.shapes import GenerationView, MemberView, Overview, SnapshotsView, StandingView, WholeJob
from rendezvous.text.hangs import stack_lines
from rendezvous.text.terminal import duration, escape_controls, one_line, rank_list, table, time_of_day

_HOSTS_SHOWN, _MEMBERS_SHOWN = 8, 16
_LOSSES = {
    "failures": "failures",
    "hangs": "hangs",
    "planned_stops": "planned stops",
    "start_up": "start-up",
    "steps_redone": "steps done twice",
}


def run_lines(job: Overview) -> Iterator[str]:
    if job["started_at"] is not None:
        facts = [f"started {time_of_day(job['started_at'])}"]
        facts += [f"ended {time_of_day(job['ended_at'])}"] if job["ended_at"] is not None else []
        yield ", ".join(facts)
    if job["step"] is not None and job["step_at"] is not None:
        pace = "" if job["step_seconds"] is None else f", {job['step_seconds']:.3g} s a step"
        yield f"step {job['step']} at {time_of_day(job['step_at'])}{pace}"
    if job["snapshots"]:
        yield one_line(_snapshots(job["snapshots"]))
    if job["lost_seconds"] or job["failures"]:
        yield from _loss_lines(job)


def _snapshots(view: SnapshotsView) -> str:
    if view["trouble"]:
        return f"snapshots are off: {view['trouble']}"
    process, host = (
        "no step" if each is None else f"step {each}"
        for each in (view["safe_from_lost_process"], view["safe_from_lost_host"])
    )
    return f"snapshots: {process} is safe from a lost process, and {host} from a lost host"


def _loss_lines(job: Overview) -> Iterator[str]:
    share, unknown = job["useful_share"], [_LOSSES[loss] for loss, seconds in job["lost"].items() if seconds is None]
    after = f", with {counted(job['failures'], 'failure')}" * bool(job["failures"])
    useful = "" if share is None else f"; {share:.1%} of the time was useful"
    yield f"{'at least ' * bool(unknown)}{duration(job['lost_seconds'])} lost{after}{useful}"
    titles = _LOSSES | {"steps_redone": f"{counted(job['steps_redone'] or 0, 'step')} done twice"}
    if parts := [f"{titles[loss]}: {duration(seconds)}" for loss, seconds in job["lost"].items() if seconds]:
        yield f"  {', '.join(parts)}"
    if unknown:
        yield f"  unknown: {', '.join(unknown)}"


def generation_lines(job: Overview, whole: bool) -> Iterator[str]:
    """Unless `whole`, only the latest cause has its traceback and its stacks."""
    generations = job["generations"]
    if not any(each["cause"] or each["started_at"] is not None for each in generations):
        return
    yield "\ngenerations:"
    latest = next((each for each in generations if each["cause"]), None)
    for each in generations:
        yield one_line(f"  {each['generation']}: {each['cause']['text'] if each['cause'] else each['state']}")
        if each["started_at"] is not None:
            steps = "" if each["first_step"] is None else f", steps {each['first_step']} to {each['last_step']}"
            yield f"     {_span(each['started_at'], each['ended_at'])}{steps}"
            yield one_line(f"     on {_hosts(each, whole)}")
        if resumed := each["resumed"]:
            step, refusal = resumed["step"], resumed["refusal"]
            yield one_line(f"     from no snapshot: {refusal}" if refusal else f"     from the snapshot of step {step}")
        if each["hang"] and not (each["cause"] and each["cause"]["kind"] == "hung"):
            yield one_line(f"     hung since {time_of_day(each['hang']['since'])}: {each['hang']['text']}")
        if whole or each is latest:
            detail = escape_controls(each["cause"]["detail"]).splitlines() if each["cause"] else []
            yield from (f"     | {line}" for line in detail)
            yield from (f"     {line}" for line in (stack_lines(each, whole) if each["stacks"] else ()))
    if (more := job["generation_count"] - len(generations)) > 0:
        yield f"  and {more} earlier ones, which --all shows"


def member_lines(job: WholeJob, whole: bool) -> Iterator[str]:
    """In a long list, those that are not simply running come first."""
    members = shown = job["members"]
    if not whole and len(members) > _MEMBERS_SHOWN:
        shown = sorted(members, key=lambda each: each["state"] in ("running", "arrived"))[:_MEMBERS_SHOWN]
    if shown:
        yield "\nmembers:"
        rows = [
            (_ranks(m), _cell(m["rank"]), m["host"], shown_name(m["name"]), m["state"], m["activity"]) for m in shown
        ]
        yield from table(("RANKS", "NODE RANK", "HOST", "NAME", "STATE", "DOING"), rows, "  ")
    if (more := job["member_count"] - len(shown)) > 0:
        yield f"  and {more} more, which --all shows"


def standing_lines(job: Overview) -> Iterator[str]:
    if standing := job["standing"]:
        yield "\nhosts' standing:"
        yield from table(("HOST", "STANDING", "SINCE", "WHY"), list(map(_standing_row, standing)), "  ")
        if (more := job["standing_count"] - len(standing)) > 0:
            yield f"  and {more} more, which --all shows"


def _standing_row(host: StandingView) -> tuple[str, ...]:
    state = host["state"] + ", with a seat" * host["has_seat"]
    return host["host"], state, time_of_day(host["since"]), " | ".join(host["reason"].splitlines())


def _span(start: float, end: float | None) -> str:
    if end is None:
        return f"since {time_of_day(start)}"
    return f"{time_of_day(start)} to {time_of_day(end)} ({duration(max(end - start, 0))})"


def _hosts(generation: GenerationView, whole: bool) -> str:
    hosts = generation["hosts"] if whole else generation["hosts"][:_HOSTS_SHOWN]
    text = ", ".join(f"{each['host']} ({rank_list([each['worker_ranks']])})" for each in hosts)
    return f"{text} and {more} more" if (more := (generation["size"] or 0) - len(hosts)) else text


def _ranks(member: MemberView) -> str:
    return rank_list([member["worker_ranks"]]) if member["worker_ranks"] else "-"


def _cell(value: object) -> object:
    return "-" if value is None else value
