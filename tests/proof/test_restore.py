import pytest

from rdzv.protocol.operations import OPERATIONS
from tests.proof import planted_bugs
from tests.proof.restore.actions import ACTIONS
from tests.proof.restore.walk import walk


@pytest.mark.parametrize(
    "first", [*range(0, 200, 50), *(pytest.param(first, marks=pytest.mark.long) for first in range(200, 1500, 100))]
)
@pytest.mark.cases(quick=2, long=4)
def test_a_core_can_be_restored_after_any_step(first):
    for seed in range(first, first + (50 if first < 200 else 100)):
        walk(seed)


def test_the_walk_has_every_operation():
    assert not OPERATIONS.keys() - ACTIONS.keys()


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        (planted_bugs.reply_kept_for_a_departed_member, "has gone, and keeps a request"),
        (planted_bugs.size_outlives_a_restart, "a size without members"),
        (planted_bugs.arrival_is_not_stored, "a restored core differs|is empty or full|is live without rank"),
    ],
)
def test_a_planted_bug_is_caught(bug, finding):
    with bug(), pytest.raises(AssertionError, match=finding):  # noqa: PT012
        for seed in range(200):
            walk(seed)
