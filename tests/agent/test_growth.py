"""The growth rule that all agents share."""

import math

import pytest

from rdzv.protocol.messages import JobSpec
from rendezvous.agent.session import GrowthRule


def rule(last_call=5):
    return GrowthRule(JobSpec(1, 4, 1, last_call, 60, None, None), size=1)


def test_the_last_call_runs_from_the_first_newcomer():
    growth = rule()
    steps = [(0, 0), (1, 10), (2, 12), (2, 15), (2, 99)]
    assert [growth.seconds_left(waiting, now) for waiting, now in steps] == [math.inf, 5, 3, 0, 0]


def test_the_last_call_starts_again_after_all_newcomers_have_gone():
    growth = rule()
    assert [growth.seconds_left(waiting, now) for waiting, now in [(1, 0), (0, 4), (1, 6)]] == [5, math.inf, 5]


@pytest.mark.parametrize("last_call", [5, math.inf])
def test_newcomers_that_fill_the_job_do_not_wait(last_call):
    growth = rule(last_call)
    assert [growth.seconds_left(waiting, now) for waiting, now in [(1, 0), (3, 1)]] == [last_call, 0]
