"""Asks a job's agents for their workers' latest output, and folds the answers. The server keeps none of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from rdzv.protocol.errors import LimitError
from rdzv.protocol.messages import LOG_LINES_MAX, LogQuery
from rdzv.protocol.ranges import runs_of
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.folding import Folding, Line
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply, Request, Wait
from rendezvous.core.base.timers import Timer
from rendezvous.core.sessions.session import Session

_ANSWER_SECONDS, _SECONDS_FOR_EACH_HOST = 3.0, 0.0005
_LINES_OF_ALL_HOSTS, _LINES_OF_A_HOST_MIN = 100_000, 10
_TEXT_LENGTH_MAX, _REPLY_BYTES_MAX = 8 * 2**20, 4 * 2**20
_OPEN_MAX, _HOSTS_SHOWN = 8, 8


class Logs:
    def __init__(self, job: JobScope) -> None:
        self._job = job
        self._serials = count(1)
        self._open: dict[int, _Collection] = {}

    def ask(self, request: Request, query: LogQuery, hosts: Mapping[Session, str]) -> None:
        if len(self._open) >= _OPEN_MAX:
            raise LimitError(f"{_OPEN_MAX} others are reading the logs of {self._job.title}: try again")
        serial, share = next(self._serials), max(_LINES_OF_ALL_HOSTS // max(len(hosts), 1), _LINES_OF_A_HOST_MIN)
        asked = query.lines + (query.reader is None)  # One more shows whether there are earlier ones.
        question = Reply("logs", (serial, query._replace(lines=min(asked, share, LOG_LINES_MAX))))
        for session in hosts:
            session.send(question)
        collection = self._open[serial] = _Collection(
            self._job, request, query.lines, hosts, partial(self._open.pop, serial)
        )
        collection.finish_if_whole()

    def add(self, session: Session, serial: int, lines: Iterable[Sequence[Any]], note: str) -> None:
        if (collection := self._open.get(serial)) is not None:
            collection.add(session, lines, note)

    def close(self) -> None:
        for collection in list(self._open.values()):
            collection.finish()


class _Collection(Wait):
    def __init__(
        self, job: JobScope, request: Request, lines: int, hosts: Mapping[Session, str], forget: Callable[[], object]
    ) -> None:
        self._context, self._account = job.context, Account(job.account)
        self._request, self._lines, self._forget = request, lines, forget
        self._asked = len(hosts)
        self._awaited = {session: host for session, host in hosts.items() if session.connection is not None}
        self._notes: dict[str, list[str]] = {}  # each with its hosts
        for host in (host for session, host in hosts.items() if session.connection is None):
            self._notes.setdefault("is not connected", []).append(host)
        self._folding = Folding()
        self._timer = Timer(self.finish)
        self._context.timers.set(self._timer, self._context.now + _ANSWER_SECONDS + _SECONDS_FOR_EACH_HOST * len(hosts))
        request.wait = self

    def add(self, session: Session, lines: Iterable[Sequence[Any]], note: str) -> None:
        if (host := self._awaited.pop(session, None)) is None:
            return
        folding, now = self._folding, self._context.unix_time()
        try:
            self._account.check_room(ENTRY_BYTES)
            has_room = folding.text_length < _TEXT_LENGTH_MAX and len(folding) < _LINES_OF_ALL_HOSTS
        except LimitError:
            has_room = False
        if has_room:
            before = folding.text_length + ENTRY_BYTES * len(folding)
            folding.add(Line(generation, text, ranks, now - age) for generation, text, ranks, age in lines)
            self._account.adjust(folding.text_length + ENTRY_BYTES * len(folding) - before)
        if note := note if has_room else "was left out for lack of room":
            self._notes.setdefault(note, []).append(host)
        self.finish_if_whole()

    def finish_if_whole(self) -> None:
        if not self._awaited:
            self.finish()

    def finish(self) -> None:
        self.withdraw(self._request)
        if self._awaited:
            self._notes["has not answered"] = list(self._awaited.values())
        lines, size = list[Line](), 0
        for line in reversed(self._folding.last(self._lines)):
            size += ENTRY_BYTES + 4 * len(line.text) + 5 * len(line.ranks)
            if size > min(_REPLY_BYTES_MAX, self._context.limits.max_frame_bytes // 2):
                break
            lines.append(line)
        notes = [
            {"text": text, "hosts": hosts[:_HOSTS_SHOWN], "count": len(hosts)}
            for text, hosts in islice(self._notes.items(), _HOSTS_SHOWN)
        ]
        view = {"lines": list(map(describe_line, reversed(lines))), "left_out": len(self._folding) - len(lines)}
        self._request.answer(Reply("ok", view | {"notes": notes, "hosts": self._asked}, size))

    def withdraw(self, request: Request) -> None:
        self._context.timers.cancel(self._timer)
        self._account.clear()
        self._forget()

    def describe(self) -> str:
        return "for the agents to send their workers' output"


def describe_line(line: Line) -> dict[str, Any]:
    facts = {"generation": line.generation, "text": line.text, "at": round(line.at, 3)}
    return facts | {"ranks": runs_of(line.ranks), "count": sum(line.ranks[1::2]) - sum(line.ranks[::2])}
