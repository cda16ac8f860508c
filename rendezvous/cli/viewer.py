"""Looks at one job: on its server if that can be asked, and else in the files that its agents have left."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import rdzv
from rdzv.blocking.link import Link
from rdzv.protocol.messages import LogQuery
from rdzv.protocol.ranges import from_ranges, in_ranges, to_ranges
from rdzv.session.calls import Operation, T
from rendezvous import operations, saved_jobs
from rendezvous.cli.finding import LOOK_SECONDS, Found, is_same_launch
from rendezvous.core.base.folding import Folding
from rendezvous.core.jobs.logs import describe_line
from rendezvous.core.membership.standing import is_same_host
from rendezvous.core.views.shapes import LogsView, Summary, WholeJob, page
from rendezvous.exit_codes import UnknownJob
from rendezvous.text.terminal import duration

_LISTS = {"members": "members", "barriers": "barriers", "history": "generations", "standing": "standing"}


class Viewer:
    """Any thread may use it. Its methods raise what the client does."""

    def __init__(self, found: Found, on_wait: Callable[[str], object] | None = None) -> None:
        self.entry, self.link = found.entry, None
        self._why_not_asked = found.why_out_of_reach()
        if self._why_not_asked is None:
            try:
                self.link = Link(found.connection.options(found.job)._replace(on_wait=on_wait))
                if self.entry is not None:
                    self._check_launch(self.entry)
            except (rdzv.Error, ValueError) as error:
                if self.entry is None:
                    raise
                self._why_not_asked = str(error)
        if self._why_not_asked is not None:
            self.close()

    def close(self) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()

    @property
    def notice(self) -> str | None:
        """For a job that runs, and is shown from its files."""
        if self.link is not None or self.entry is None or not self.entry.is_live:
            return None
        age = (
            f"this is from the files that its agent wrote {duration(max(time.time() - self.entry.stamp['at'], 0))} ago"
        )
        return age if self.entry.place is None else f"{age}, since {self._why_not_asked}"

    def job(self, whole: bool) -> WholeJob:
        if self.link is None:
            return self._saved()
        return self._with_about(operations.fetch_now(self._ask, partial(operations.fetch_job, whole=whole)))

    def summary(self) -> Summary:
        return self._saved() if self.link is None else self._ask(operations.get_summary())

    def view(self, name: str, of_workers: bool, offset: int, limit: int, word: str = "") -> Any:
        """As the operation `status` gives it."""
        if self.link is not None:
            operation = (
                operations.find_members(word, offset, limit)
                if word
                else operations.get_view(name, of_workers, offset, limit)
            )
            return self._with_about(self._ask(operation)) if name == "job" else self._ask(operation)
        job: Any = self._saved()
        job = job["workers"] if of_workers else job
        if name == "job":
            return job | {"generations": job["generations"][:10]}
        items = [each for each in (job or {}).get(_LISTS[name], []) if not word or _matches(each, word)]
        return page(items, offset, limit, lambda each: each)

    def hosts(self, generation: int, offset: int, limit: int) -> Any:
        if self.link is not None:
            return self._ask(operations.get_hosts(generation, offset, limit))
        found = (each["hosts"] for each in self._saved()["generations"] if each["generation"] == generation)
        return page(next(found, []), offset, limit, lambda each: each)

    def latest_generation(self) -> int:
        return next((each["generation"] for each in self.view("history", False, 0, 1)["items"]), 0)

    def logs(self, query: LogQuery) -> LogsView:
        """A reader that follows a server gets nothing from the files."""
        if self.link is not None:
            view = self._ask(operations.get_logs(query))
            if view["hosts"] or self.entry is None or query.reader:
                return view
        assert self.entry is not None
        folding, hosts = Folding(), 0
        for host, lines in self.entry.output():
            if query.host is None or is_same_host(host, query.host):
                hosts += 1
                chosen = (
                    each
                    for each in lines
                    if query.first_generation <= each.generation <= (query.last_generation or each.generation)
                )
                narrowed = (each._replace(ranks=_among(each.ranks, query.ranks)) for each in chosen)
                folding.add(each for each in narrowed if each.ranks)
        shown = folding.last(query.lines)
        found = {"lines": list(map(describe_line, shown)), "left_out": len(folding) - len(shown)}
        return cast(LogsView, found | {"notes": [], "hosts": hosts})

    def has_ended(self) -> bool:
        """By its entry as it is now."""
        with suppress(OSError, ValueError):
            return self.entry is not None and not saved_jobs.read_entry(self.entry.folder).is_live
        return False

    def _ask(self, operation: Operation[T]) -> T:
        assert self.link is not None
        return self.link.call(operation, None)

    def _check_launch(self, entry: saved_jobs.Entry) -> None:
        assert self.link is not None
        if not is_same_launch(entry, self.link.call(operations.get_overview(), LOOK_SECONDS)):
            self._why_not_asked = "its server does not know this launch"

    def _with_about(self, job: WholeJob) -> WholeJob:
        """The server hears of the script only with the first generation."""
        return {**job, "about": job["about"] or (self.entry and self.entry.job["about"]) or None}

    def _saved(self) -> WholeJob:
        assert self.entry is not None
        try:
            return self.entry.whole()
        except (OSError, ValueError) as error:
            raise UnknownJob(f"cannot read the record in {self.entry.folder}: {error}") from None


def _among(ranks: Any, wanted: Any) -> Any:
    return ranks if wanted is None else to_ranges(each for each in from_ranges(ranks) if in_ranges(each, wanted))


def _matches(member: Any, word: str) -> bool:
    first, last = member["worker_ranks"] or (0, -1)
    has_rank = word.isdecimal() and (first <= int(word) <= last or member["rank"] == int(word))
    return has_rank or word.casefold() in f"{member['host']}\n{member['name']}".casefold()
