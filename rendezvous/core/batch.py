"""What the core asks of whoever drives it."""

from __future__ import annotations

from typing import Any, NamedTuple

from rdzv.protocol.framing import Reply

# The durable state is a tree of rows. A change puts a row at a path or, with None, drops the path and all
# that lies beneath it. restore.py lists the paths.
Path = tuple[str | int | bytes, ...]
Row = tuple[Any, ...]
Change = tuple[Path, Row | None]
Replies = list[tuple[int, Reply]]  # each with the id of its request, or 0


class Notice(NamedTuple):
    """A line for the log."""

    text: str
    level: int
    event: str
    job: str


class HangUp(NamedTuple):
    connection: int
    complaint: str | None  # for the log, if the peer did something wrong


class Batch:
    """Persist `changes` first, then write `sends`, then close `hang_ups`."""

    __slots__ = ("changes", "hang_ups", "notices", "reply_bytes", "sends", "value_positions")

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.sends: dict[int, Replies] = {}  # by connection
        self.hang_ups: list[HangUp] = []
        self.notices: list[Notice] = []
        self.reply_bytes = 0
        self.value_positions: dict[Path, int] = {}  # where in `changes` each value was last put
