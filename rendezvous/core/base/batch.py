"""The core's output: what to persist, what to send and which connections to close."""

from __future__ import annotations

from typing import Any, NamedTuple

from rendezvous.core.base.requests import Reply

# The stored state is a tree of rows. A change puts a row at a path or, with None, drops the path and all below it.
Path = tuple[str | int | bytes, ...]
Row = tuple[Any, ...]
Change = tuple[Path, Row | None]
Replies = list[tuple[int, Reply]]  # each with the id of its request, or 0 for an event


class LogLine(NamedTuple):
    text: str
    level: int
    event: str
    job: str


class HangUp(NamedTuple):
    connection: int
    fault: str | None  # for the log, if the peer did something wrong


class Batch:
    """Persist `changes` first, then write `sends`, then close `hang_ups`."""

    __slots__ = ("changes", "first_joins", "hang_ups", "log_lines", "reply_bytes", "sends")

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.sends: dict[int, Replies] = {}  # by connection
        self.hang_ups: list[HangUp] = []
        self.log_lines: list[LogLine] = []
        self.reply_bytes = 0
        self.first_joins: dict[int, float] = {}  # the ttl of each session that asked to join on its first connection
