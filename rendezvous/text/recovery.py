"""A planned stop and the hosts' standing, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rendezvous.terminal import one_line
from rendezvous.text.tables import View, duration, table, time_of_day


def recovery_lines(job: View) -> Iterator[str]:
    if stop := job["planned_stop"]:
        step = "at a step that is not yet agreed" if stop["after_step"] is None else f"after step {stop['after_step']}"
        yield "\n" + one_line(f"stopping {step}, for {duration(stop['seconds'])} now: {stop['reason']}")
    if standing := job["standing"]:
        yield "\nhosts' standing:"
        rows = [(each["host"], _state(each), time_of_day(each["since"]), _words(each["reason"])) for each in standing]
        yield from table(("HOST", "STANDING", "SINCE", "WHY"), rows, "  ")
        if (more := job["standing_count"] - len(standing)) > 0:
            yield f"  and {more} more, which --all shows"


def _state(host: View) -> str:
    return f"{host['state']}, with a seat" if host["has_seat"] else str(host["state"])


def _words(text: str) -> str:
    return " | ".join(text.splitlines())
