"""The backoff, the window and final exit codes."""

import pytest

import rdzv
from rdzv.protocol.messages import Policy
from tests.support.fleet import Fleet
from tests.support.watched import look
from tests.support.world import World


def pause_after_failure(fleet, kind="raised"):
    fleet.fail("a", kind)
    began = fleet.world.now
    while not fleet.agents["a"].joining.done:
        fleet.world.advance(1)
    return round(fleet.world.now - began)


def test_the_first_restart_is_immediate_and_the_pause_doubles_until_a_generation_lasts(world):
    fleet = Fleet(world, "ab", 2, Policy(restart_backoff=10))
    assert [pause_after_failure(fleet) for _ in range(6)] == [0, 10, 20, 40, 80, 80]
    assert pause_after_failure(fleet, "resize") == 0
    world.advance(601)
    assert [pause_after_failure(fleet) for _ in range(2)] == [0, 10]


def test_those_who_wait_out_a_backoff_are_told_so_and_have_no_deadline_meanwhile(world):
    fleet = Fleet(world, "abs", 2, Policy(restart_backoff=100), rejoin_timeout=5)
    assert [fleet.fail("a"), fleet.fail("a")] == ["ab", ""]
    world.advance(49.9)
    assert world.peer().send("host_check", "u", None).result is True
    assert look(world)["joining"]["text"].endswith("it keeps failing, so it restarts in 50.0 s (--restart-backoff)")
    assert [agent.told("spare")[-1] for agent in fleet.agents.values()] == [True] * 3
    for host in "bs":
        fleet.agents.pop(host).bye()
    world.advance(51)
    assert fleet.agents["a"].told("spare")[-1] is False


def test_only_restarts_within_the_window_count_even_across_a_restart_of_the_server(world):
    fleet = Fleet(world, "a", 1, Policy(restart_window=100), max_restarts=2)
    for _ in range(10):
        assert fleet.fail("a") == "a"
        world.advance(60)
    assert fleet.agents["a"].seat.restarts == 10
    fleet.fail("a")
    world.restart()
    fleet.fail("a")
    assert "failed with no restarts left (2 allowed in 100 s)" in str(fleet.agents["a"].joining.error)


@pytest.mark.parametrize("max_restarts", [None, 1001])
def test_a_window_needs_a_bounded_count(world, max_restarts):
    applicant = world.applicant("a", 1, policy=Policy(restart_window=5), max_restarts=max_restarts)
    assert str(applicant.joining.error) == "restart_window needs max_restarts, of at most 1000"


def test_the_policy_is_claimed_again_from_a_server_that_has_lost_its_state(world):
    old = Fleet(world, "a", 1, Policy(restart_backoff=10)).agents["a"]
    fleet = Fleet(World(), "", 1)
    (agent := fleet.world.peer()).reclaim(old)
    agent.joining.done, agent.joining.payload, fleet.agents["a"] = True, old.seat, agent
    assert [pause_after_failure(fleet) for _ in range(2)] == [0, 10]


@pytest.mark.parametrize("seconds_after_a_death", [None, 0, 1])
def test_a_final_exit_code_reaches_members_spares_and_late_hosts(world, seconds_after_a_death):
    fleet = Fleet(world, "abs", 2, launch=("agent", "id", "sum", False, 0))
    if seconds_after_a_death is not None:
        fleet.agents["a"].abort("died")
        world.advance(seconds_after_a_death)
    with pytest.raises(rdzv.GroupFailed):
        _ = fleet.agents["b"].on_group("give_up", ["raised", "bad config", "a traceback", None, ""], 78).result
    world.restart()
    fleet.rejoin()
    fleet.add("late", launch=("other", "id", "sum", False, 0))
    outcomes = [agent.joining.error for agent in fleet.agents.values()]
    assert [(each.exit_code, each.reason, each.detail) for each in outcomes] == [
        (78, "host b ('b-1', node rank 1) failed: bad config", "a traceback")
    ] * 4
    assert look(world)["outcome"]["exit_code"] == 78


def test_a_newcomer_is_told_once_that_its_policy_does_not_count(world):
    fleet = Fleet(world, "a", 2, policy=None)
    newcomer = fleet.add("b", policy=Policy(restart_backoff=20, stop_timeout=90))
    assert fleet.fail("b") == "ab"
    (text,) = [text for _, text in newcomer.told("holdup")]
    assert text.endswith(
        "came first, so it has restart_backoff=0, stop_timeout=600, not restart_backoff=20, stop_timeout=90"
    )
