"""The stored form, with pieces small enough that every record has several."""

from unittest.mock import patch

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rendezvous.core.persistence.changes import RowTree
from rendezvous.journal import records

paths = st.lists(st.sampled_from(["a", "b", 1, b"c"]), min_size=1, max_size=3)
changes = st.lists(st.tuples(paths, st.none() | st.lists(st.binary(max_size=20), min_size=1, max_size=2)), max_size=5)


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with patch.object(records, "PIECE_BYTES", 16):
        yield


def replayed(pieces):
    replay = records.Replay()
    for piece in sorted(pieces):
        replay.feed(piece)
    return dict(replay.finish().items())


def expected(batches):
    rows = {}
    for path, row in (change for batch in batches for change in batch):
        if row is None:
            rows = {other: kept for other, kept in rows.items() if list(other[: len(path)]) != path}
        else:
            rows[tuple(path)] = row
    return rows


def logged(batches, number=0):
    pieces = []
    for batch in batches:
        pieces += records.log_pieces(number + len(pieces), [msgpack.packb(batch)])
    return pieces


@given(st.lists(changes), changes, st.lists(changes), st.data())
def test_a_record_that_was_cut_short_counts_for_nothing(before, torn, after, data):
    pieces, tail = logged(before), logged([torn], len(logged(before)))
    pieces += tail[: data.draw(st.integers(0, len(tail) - 1))]
    assert replayed(pieces + logged(after, len(pieces))) == expected(before + after)


@given(st.lists(changes), st.lists(changes), st.data())
def test_a_compaction_may_stop_at_any_point(before, after, data):
    old, rows = logged(before), RowTree()
    rows.apply(change for batch in before for change in batch)
    snapshot, new = list(records.snapshot_pieces(len(old), rows)), logged(after, len(old))
    stragglers = data.draw(st.sets(st.sampled_from(old))) if old else set()
    for pieces in (old + snapshot[: data.draw(st.integers(0, len(snapshot)))], snapshot, [*stragglers, *snapshot]):
        assert replayed(pieces + new) == expected(before + after)


@given(st.lists(changes, min_size=1), st.data())
def test_an_altered_byte_or_a_missing_piece_is_damage(batches, data):
    rows = RowTree()
    rows.apply([(["a"], [bytes(40)])])
    pieces = [*records.snapshot_pieces(7, rows), *logged(batches, 7)]
    index = data.draw(st.integers(0, len(pieces) - 2))
    (key, value), others = pieces[index], pieces[:index] + pieces[index + 1 :]
    altered = bytearray(value)
    altered[data.draw(st.integers(0, len(value) - 1))] ^= data.draw(st.integers(1, 255))
    for wrong in ([], [(key, bytes(altered))], [(key, value[:-1])], [(key + "x", value)]):
        with pytest.raises(records.Damage):
            replayed(others + wrong)
