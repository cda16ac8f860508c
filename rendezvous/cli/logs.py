"""`rdzv logs`: what have the workers printed lately?"""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import closing, suppress
from typing import Any

import click

import rdzv
from rdzv.protocol.messages import LOG_LINES_MAX, LogQuery
from rdzv.protocol.ranges import merge_ranges
from rendezvous.cli.common import check_is_known, client_options, connection_from, found_job, say, told_errors
from rendezvous.cli.finding import Found
from rendezvous.cli.viewer import Viewer
from rendezvous.core.membership.standing import is_same_host
from rendezvous.core.views.shapes import ENDED_STATES, LineView, LogsView
from rendezvous.text.terminal import escape_controls, rank_list

_FOLLOW_SECONDS, _SECONDS_FOR_EACH_HOST = 0.5, 0.001
_RUNS_SHOWN, _RANK_MAX = 4, 2**31


def _ranks(text: str) -> list[int]:
    parts = [
        re.fullmatch(r"(\d+)(?:-(\d+))?", each)
        for each in re.split(r"[\s,]+", re.sub(r"\s*-\s*", "-", text).strip(", "))
    ]
    runs = [(int(each[1]), int(each[2] or each[1])) for each in parts if each]
    if len(runs) < len(parts) or not all(first <= last < _RANK_MAX for first, last in runs):
        raise ValueError(f"{text!r} is not a rank, or several such as 0-7,12")
    return [end for first, last in runs for end in (first, last + 1)]


def _generation(text: str) -> int:
    word = text.strip().lower()
    if word != "all" and not (word.isdecimal() and 0 < int(word) < _RANK_MAX):
        raise ValueError(f"{text!r} is not a generation's number, or 'all'")
    return 0 if word == "all" else int(word)


@click.command()
@click.argument("job")
@click.option("--rank", "ranks", type=_ranks, multiple=True, metavar="R", help="Only these ranks, such as 3 or 0-7,12.")
@click.option("--host", help="Only the workers of this host.")
@click.option("--generation", type=_generation, metavar="N|all", help="Of this generation.  [default: the latest]")
@click.option("--lines", "-n", type=click.IntRange(1, LOG_LINES_MAX), default=40, show_default=True, help="How many.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines, until the job ends.")
@client_options(timeout=10)
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --follow, one line for each batch.")
def logs(
    job: str,
    ranks: tuple[list[int], ...],
    host: str | None,
    generation: int | None,
    lines: int,
    follow: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Print the latest output of JOB's workers, from all hosts. Lines that are equal across ranks are shown once."""
    with (
        told_errors(),
        closing(Viewer(found := found_job(job, connection_from(flags), looks_only=True), say)) as viewer,
    ):
        check_is_known(overview := viewer.view("job", False, 0, 1))
        if viewer.entry is not None and viewer.entry.place is None:
            raise ValueError(f"{job} is a log folder: give the job's name, or read the files of --tee there")
        if notice := viewer.notice:
            say(notice)
        latest, bounds = viewer.latest_generation(), merge_ranges([end for each in ranks for end in each])
        if generation and generation > latest and not follow:
            raise ValueError(f"the job has no generation {generation}: its latest is {latest}")
        first = latest if generation is None else generation
        last = generation or (None if follow or generation == 0 else latest)
        query = LogQuery(first, last, bounds or None, host and host.strip(), lines)
        printer = _Printer(as_json, None if generation == 0 else first)
        follows = follow and overview["state"] not in ENDED_STATES
        if follows and found.is_on_other_loopback:
            _follow_files(viewer, query, printer)
        elif follows:
            _follow(found, query, printer)
        else:
            printer.show(view := viewer.logs(query))
            if (remark := _remark(view, query, overview)) and not as_json:
                say(remark)


class _Printer:
    def __init__(self, as_json: bool, generation: int | None) -> None:
        self._as_json, self._generation = as_json, generation
        self._notes: list[str] = []

    def show_news(self, view: LogsView) -> None:
        if view["lines"] or view["notes"]:
            self.show(view)

    def show(self, view: LogsView) -> None:
        if self._as_json:
            click.echo(json.dumps(view))
            return
        for line in view["lines"]:
            if line["generation"] != self._generation:
                self._generation = line["generation"]
                click.echo(f"--- generation {self._generation} ---")
            click.echo(f"[{_who(line)}] {escape_controls(line['text'])}")
        notes = []
        for note in view["notes"]:
            more = f" and {note['count'] - len(note['hosts'])} more" * (note["count"] > len(note["hosts"]))
            notes.append(f"{', '.join(note['hosts'])}{more}: its agent {note['text']}")
        for text in (each for each in notes if each not in self._notes):
            say(text)
        self._notes = notes


def _who(line: LineView) -> str:
    runs = line["ranks"]
    shown = rank_list(runs[:_RUNS_SHOWN]).replace(" ", "")
    return shown if len(runs) <= _RUNS_SHOWN else f"{line['count']} ranks: {shown},..."


def _remark(view: LogsView, query: LogQuery, job: Any) -> str | None:
    if view["left_out"]:
        return "earlier lines are not shown: pass --lines, --rank or --host"
    if view["lines"] or view["notes"]:
        return None
    if not view["hosts"] and query.host:
        return f"no host {query.host!r} of this job has any output now"
    if not view["hosts"]:
        return "no agent of this job has any output now" + ": it has ended" * (job["state"] in ENDED_STATES)
    which = " of those ranks" * bool(query.ranks) + f" in generation {query.first_generation}" * bool(
        query.last_generation
    )
    return f"there is no output{which}" + ": --generation all has the earlier ones" * (query.first_generation > 1)


def _follow(found: Found, query: LogQuery, printer: _Printer) -> None:
    """Agents know what is new to a reader, so it goes on where it was when a server has been away."""
    query = query._replace(reader=os.urandom(8).hex())
    while True:
        with closing(Viewer(found, say)) as viewer:
            with suppress(rdzv.StateLost, rdzv.Unavailable):
                while viewer.link is not None:
                    is_over, view = viewer.summary()["state"] in ENDED_STATES, viewer.logs(query)
                    printer.show_news(view)
                    if is_over and not view["hosts"]:
                        return
                    query = query._replace(lines=LOG_LINES_MAX)
                    time.sleep(max(_FOLLOW_SECONDS, _SECONDS_FOR_EACH_HOST * view["hosts"]))
                    if not viewer.link.session.is_connected:
                        break
            if viewer.has_ended():
                return
        time.sleep(_FOLLOW_SECONDS)


def _follow_files(viewer: Viewer, query: LogQuery, printer: _Printer) -> None:
    """For a server that only another host can reach. Each host writes its file in its own time."""
    assert viewer.entry is not None
    shown_until: dict[str, float] = {}
    while True:
        has_ended, hosts = viewer.has_ended(), {host for host, _ in viewer.entry.output()}
        for host in sorted(each for each in hosts if query.host is None or is_same_host(each, query.host)):
            view = viewer.logs(query._replace(host=host, lines=LOG_LINES_MAX if host in shown_until else query.lines))
            view["lines"] = [each for each in view["lines"] if each["at"] > shown_until.get(host, 0)]
            shown_until[host] = max((each["at"] for each in view["lines"]), default=shown_until.get(host, 0))
            printer.show_news(view)
        if has_ended:
            return
        time.sleep(_FOLLOW_SECONDS)
