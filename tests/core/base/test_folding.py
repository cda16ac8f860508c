from hypothesis import given
from hypothesis import strategies as st

from rdzv.protocol.ranges import in_ranges
from rendezvous.core.base.folding import Folding, Line


def folded(outputs):
    folding = Folding()
    for rank, texts in enumerate(outputs):
        folding.add(Line(1, text, (rank, rank + 1), rank + place / 100) for place, text in enumerate(texts))
    return folding.last(1000)


def test_a_late_ranks_own_line_stays_between_its_neighbours():
    lines = folded(["ac", "abc"])
    assert [(each.text, each.ranks) for each in lines] == [("a", [0, 2]), ("b", [1, 2]), ("c", [0, 2])]


def test_a_line_that_is_repeated_is_shown_as_often():
    assert [each.ranks for each in folded(["aaa", "aa"])] == [[0, 2], [0, 2], [0, 1]]


@given(st.lists(st.text("abcd", max_size=8), max_size=5))
def test_each_rank_has_all_of_its_lines_and_no_other(outputs):
    lines = folded(outputs)
    for rank, texts in enumerate(outputs):
        assert sorted(each.text for each in lines if in_ranges(rank, each.ranks)) == sorted(texts)
