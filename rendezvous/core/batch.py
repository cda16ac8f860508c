"""What the core asks of whoever drives it."""

from __future__ import annotations

from dataclasses import dataclass, field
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


@dataclass(slots=True)
class Batch:
    """Persist `changes` first, then write `sends`, then close `hang_ups`."""

    changes: list[Change] = field(default_factory=list)
    sends: dict[int, Replies] = field(default_factory=dict)  # by connection
    hang_ups: list[HangUp] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    reply_bytes: int = 0
    value_positions: dict[Path, int] = field(default_factory=dict)  # where in `changes` each value was last put
