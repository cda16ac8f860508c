"""What all parts of one core share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rendezvous.core.alarms import Alarms
from rendezvous.core.batch import Batch, Path, Row
from rendezvous.core.limits import Account, Limits
from rendezvous.core.welcomes import Welcomes


@dataclass
class Tally:
    """What has happened since this core was made."""

    generations_sealed: int = 0
    generations_failed: Counter[str] = field(default_factory=Counter)
    jobs_closed: Counter[str] = field(default_factory=Counter)
    stalled_seconds: float = 0.0


class Context:
    def __init__(self, limits: Limits, keeps_rows: bool) -> None:
        self.keeps_rows = keeps_rows  # those who save for every member look first, to spare making the row
        self.tally = Tally()
        self.limits = limits
        self.now = 0.0
        self.batch = Batch()
        self.alarms = Alarms()
        self.account = Account(None, "the server", "max_total_bytes", limits.max_total_bytes)
        self.welcomes = Welcomes(self)
        self.last_serial = 0
        self.fault: Exception | None = None  # what a step has raised, which may have left the state half changed

    def next_serial(self) -> int:
        """A rising number, to name rows that have no name of their own and to keep their order."""
        self.last_serial += 1
        return self.last_serial

    def save(self, path: Path, row: Row) -> None:
        if self.keeps_rows:
            self.batch.changes.append((path, row))

    def save_value(self, path: Path, value: bytes) -> None:
        """Keeps only a batch's last version, or each small append would hold a copy of a large value."""
        changes, positions = self.batch.changes, self.batch.value_positions
        if path in positions:
            changes[positions[path]] = (path, None)
        positions[path] = len(changes)
        changes.append((path, (value,)))

    def drop(self, path: Path) -> None:
        if self.keeps_rows:
            self.batch.changes.append((path, None))

    @contextmanager
    def without_rows(self) -> Iterator[None]:
        """For building the state from rows that are already stored."""
        keeps_rows, self.keeps_rows = self.keeps_rows, False
        try:
            yield
        finally:
            self.keeps_rows = keeps_rows

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Around the making of a job. If that fails, the job leaves no alarm, charge or change behind."""
        ticket, used, changes = self.alarms.last_ticket, self.account.used, len(self.batch.changes)
        try:
            yield
        except Exception:
            self.alarms.cancel_all_after(ticket)
            self.account.used = used
            del self.batch.changes[changes:]
            raise
