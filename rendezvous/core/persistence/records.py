"""The rows of the jobs' records: a `Run` or a `GenerationRecord`, with its error as on the wire.

A hang is stored as nested arrays, so the order of the fields of its parts is part of the format too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rdzv.protocol.errors import GroupFailed, JobClosed, error_from_wire
from rendezvous.core.jobs.hangs.diagnosis import Diagnosis, Suspect, WaitingSet
from rendezvous.core.jobs.hangs.stacks import MergedStack, MergedStacks, Ranks
from rendezvous.core.jobs.hangs.watch import Hang
from rendezvous.core.jobs.records import GenerationRecord, RecordRecorder, Records, Run
from rendezvous.core.persistence.changes import RowTree, Writer


class RecordWriter(Writer, RecordRecorder):
    def run_changed(self, name: str, run: Run) -> None:
        self._log.put((*self._path, name), (*run[:-1], run.outcome and run.outcome.to_wire()))

    def generation_changed(self, name: str, number: int, record: GenerationRecord) -> None:
        row = *record[:-2], record.ending and record.ending.to_wire(), record.hang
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


def _run(fields: Sequence[Any]) -> Run:
    outcome = fields[-1] and error_from_wire(fields[-1])
    assert isinstance(outcome, JobClosed | None)
    return Run._make([*fields[:-1], outcome])


def _generation(fields: Sequence[Any]) -> GenerationRecord:
    ending, hang = fields[-2] and error_from_wire(fields[-2]), fields[-1] and _hang(fields[-1])
    assert isinstance(ending, GroupFailed | JobClosed | None)
    return GenerationRecord._make([*fields[:-2], ending, hang])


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
