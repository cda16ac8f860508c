"""The rows of the jobs' records: a `Run` or a `GenerationRecord`, with its error as on the wire.

A hang is stored as nested arrays, so the order of the fields of its parts is part of the format too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rdzv.protocol.errors import Error, GroupFailed, JobClosed, WireError, error_from_wire
from rdzv.protocol.messages import About, Steps
from rendezvous.core.jobs.hangs.diagnosis import Diagnosis, Suspect, WaitingSet
from rendezvous.core.jobs.hangs.stacks import MergedStack, MergedStacks, Ranks
from rendezvous.core.jobs.hangs.watch import Hang
from rendezvous.core.jobs.ledger import LOSSES, Ledger, Peak
from rendezvous.core.jobs.records import GenerationRecord, RecordRecorder, Records, Resumed, Run, SafeSteps
from rendezvous.core.persistence.changes import RowTree, Writer


class RecordWriter(Writer, RecordRecorder):
    def run_changed(self, name: str, run: Run) -> None:
        self._log.put((*self._path, name), tuple((run._asdict() | {"outcome": _wire(run.outcome)}).values()))

    def generation_changed(self, name: str, number: int, record: GenerationRecord) -> None:
        row = tuple((record._asdict() | {"ending": _wire(record.ending)}).values())
        self._log.put((*self._path, name, number), row)

    def generation_removed(self, name: str, number: int) -> None:
        self._log.drop((*self._path, name, number))

    def removed(self, name: str) -> None:
        self._log.drop((*self._path, name))

    def restore(self, node: RowTree, records: Records) -> list[str]:
        """Returns the jobs whose records cannot be read. Their rows stay as they are."""
        found, unreadable = [], []
        for name, child in node.children.items():
            try:
                generations = {number: _generation(each.row) for number, each in child.in_order()}
                run = _run(child.row)
                found.append((float(run.changed_at), name, run, generations))
            except (TypeError, ValueError, LookupError, AssertionError):
                unreadable.append(name)
        with self._log.muted():
            for _, name, run, generations in sorted(found, key=lambda each: each[0]):
                records.put_run(name, run)
                for number, generation in generations.items():
                    records.put_generation(name, number, generation)
        return unreadable


def _wire(error: Error | None) -> WireError | None:
    return None if error is None else error.to_wire()


def _run(fields: Sequence[Any]) -> Run:
    row: Any = Run(*fields)
    outcome = row.outcome and error_from_wire(row.outcome)
    assert isinstance(outcome, JobClosed | None)
    if isinstance(row.ledger, int | float):  # Format 2 has one sum, for failures and hangs.
        ledger = Ledger(unknown=sorted(LOSSES[1:])).plus("failures", row.ledger)
        row = row._replace(stopped_for=row.stopped_at and "failures", resumed_at=row.changed_at)
    else:
        ledger = Ledger(*row.ledger)
        ledger = ledger._replace(peak=ledger.peak and Peak(*ledger.peak))
    row = row._replace(safe_steps=row.safe_steps and SafeSteps(*row.safe_steps), about=row.about and About(*row.about))
    run: Run = row._replace(ledger=ledger, outcome=outcome, steps=row.steps and Steps(*row.steps))
    return run


def _generation(fields: Sequence[Any]) -> GenerationRecord:
    row: Any = GenerationRecord(*fields)
    ending, hang = row.ending and error_from_wire(row.ending), row.hang and _hang(row.hang)
    assert isinstance(ending, GroupFailed | JobClosed | None)
    row = row._replace(resumed=row.resumed and Resumed(*row.resumed))
    record: GenerationRecord = row._replace(ending=ending, hang=hang, steps=row.steps and Steps(*row.steps))
    return record


def _hang(fields: Sequence[Any]) -> Hang:
    (verdict, suspects, suspect_count, waiting, unseen), (stacks, left_out), *rest = fields
    diagnosis = Diagnosis(
        verdict,
        [Suspect(*each) for each in suspects],
        suspect_count,
        [WaitingSet(Ranks(*ranks), *others) for ranks, *others in waiting],
        [Suspect(*each) for each in unseen],
    )
    merged = MergedStacks([MergedStack(Ranks(*ranks), *others) for ranks, *others in stacks], left_out)
    return Hang(diagnosis, merged, *rest)
