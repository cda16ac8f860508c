import re

import pytest

from tests.proof import planted_bugs
from tests.proof.simulator.run import simulate


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 40))])
@pytest.mark.cases(long=2)
def test_no_guarantee_is_broken(seed):
    counts = simulate(seed)
    assert min(counts["rounds"], counts["store calls"], counts["compactions"]) > 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))])
@pytest.mark.cases(long=3)
def test_no_guarantee_is_broken_among_agents(seed):
    counts = simulate(seed, with_agents=True)
    assert counts["planned_restart"] + counts["cordon"] > 0


@pytest.mark.long
def test_a_seed_plays_the_same_way_each_time():
    assert simulate(2) == simulate(2) != simulate(0)


def first_failure(first_seed=0, **options):
    """A search may start at a seed that is known to find the bug. It goes on from there if that no longer does."""
    with pytest.raises(AssertionError, match=r"^seed \d+ fails") as failure:  # noqa: PT012
        for seed in range(first_seed, first_seed + 100):
            simulate(seed, **options)
    return str(failure.value)


@pytest.mark.long
@pytest.mark.parametrize(
    ("bug", "first_seed", "finding"),
    [
        (planted_bugs.reply_before_commit, 2, "NotLinearizable|no progress|not a member|released early"),
        (planted_bugs.no_retry_record, 0, "NotLinearizable|released early|no progress|mixed up"),
        (planted_bugs.barrier_opens_one_early, 0, "released early"),
        (planted_bugs.no_fresh_lease, 0, "a healthy member was evicted"),
        (planted_bugs.ever_longer_connects, 8, "a healthy member was evicted"),
    ],
)
def test_a_planted_bug_is_caught(bug, first_seed, finding):
    with bug():
        assert re.search(finding, first_failure(first_seed))


@pytest.mark.long
@pytest.mark.parametrize(
    ("bug", "first_seed", "finding"),
    [
        (planted_bugs.lowest_step_is_agreed, 0, "different steps|went past"),
        (planted_bugs.planned_stop_is_never_taken, 0, "a planned stop finished the job"),
        (planted_bugs.nobody_is_benched, 0, "no progress"),
        (planted_bugs.cordon_is_not_stored, 31, "a cordoned host got a seat"),
    ],
)
@pytest.mark.cases(long=["no progress", "went past", "finished the job"])
def test_a_planted_bug_is_caught_among_agents(bug, first_seed, finding):
    with bug():
        assert re.search(finding, first_failure(first_seed, with_agents=True))


@pytest.mark.long
def test_a_storage_with_no_fence_is_caught():
    assert re.search("two servers have written|NotLinearizable", first_failure(8, fenced=False))
