"""What was decided about a job outlasts a server that loses its state, and a time with no members."""

import math

import pytest

import rdzv
from rdzv.protocol.messages import SESSION_LINGER_SECONDS, Policy
from rendezvous.core.jobs.reclaims import RETURN_SECONDS
from tests.support.fleet import BENCHING, Fleet
from tests.support.watched import look
from tests.support.world import World


def agents(hosts, size, policy=BENCHING, world=None, **options):
    return Fleet(world or World(), hosts, size, policy, is_agent=True, **options)


def lose_state(fleet, but_for=""):
    """Each agent does what the client does with a server that does not know it."""
    olds, fleet.world, fleet.agents = fleet.agents, World(), {}
    waiting = []
    for host, old in olds.items():
        if host not in but_for:
            agent = fleet.agents[host] = fleet.world.peer()
            is_spare = old.told("spare")[-1:] == [True] and not old.joining.done
            if old.seat is None or is_spare:
                agent._application, agent._policy, agent._last_seat = old._application, old._policy, None
                waiting.append((agent, agent.send("remind", is_spare, old.memory)))
            else:
                ending = old.ending if old.ending and old.ending.generation == old.seat.generation else None
                claim = agent.reclaim(old, (ending.kind, ending.rank, ending.reason) if ending else (None, -1, ""))
                waiting += [(agent, claim)] * bool(ending)
                agent.joining.done, agent.joining.error = True, "its seat is the one that it has claimed"
    fleet.world.advance(RETURN_SECONDS if but_for else 0)
    for agent, request in waiting:
        assert request.done
        agent.rejoin()
    fleet.world.advance(1)


def test_a_cordon_holds_while_the_job_runs():
    fleet = agents("ab", (1, 2))
    fleet.operator("cordon", "b", "repair")
    assert fleet.rejoin() == "a"
    lose_state(fleet)
    assert (fleet.seated, fleet.standing, fleet.agents["a"].told("waiting")) == ("a", {"b": "cordoned"}, [])


def test_a_cordon_holds_while_the_job_forms():
    fleet = agents("a", 2)
    fleet.operator("cordon", "b", "")
    fleet.add("b")
    lose_state(fleet)
    assert (look(fleet.world)["state"], fleet.standing) == ("forming", {"b": "cordoned"})


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_a_cordon_that_was_lifted_does_not_come_back_with_a_host_that_missed_that(order):
    fleet = agents("abc", 2)
    fleet.operator("cordon", "d", "")
    fleet.agents["c"].disconnect()
    fleet.operator("uncordon", "d")
    fleet.agents = {host: fleet.agents[host] for host in order}
    lose_state(fleet)
    assert (fleet.seated, fleet.standing) == ("ab", {})


def test_a_bench_and_the_first_half_of_one_are_kept():
    fleet = agents("abc", 2)
    fleet.fail("b")
    lose_state(fleet)
    assert fleet.fail("b") == "ac"
    lose_state(fleet)
    assert (fleet.seated, fleet.standing) == ("ac", {"b": "benched"})


@pytest.mark.parametrize("window", [math.inf, 3600])
@pytest.mark.parametrize("is_recovering", [False, True])
def test_restarts_are_counted_once_and_the_first_failure_is_still_named(window, is_recovering):
    fleet = agents("ab", 2, Policy(restart_window=window), max_restarts=2)
    fleet.fail("a", reason="the first")
    fleet.agents["a"].abort("raised", "the second")
    fleet.world.advance(0.2)
    if not is_recovering:
        fleet.rejoin()
    lose_state(fleet)
    assert (fleet.seated, look(fleet.world)["restarts"]) == ("ab", 2)
    fleet.fail("a", reason="the third")
    error = str(fleet.agents["a"].joining.error)
    assert "no restarts left" in error
    assert error.endswith("the first")


def test_the_record_goes_on():
    fleet = agents("ab", 2)
    fleet.fail("a", reason="bad batch")
    before = look(fleet.world)
    lose_state(fleet)
    after = look(fleet.world)
    assert [after[key] for key in ("started_at", "failures")] == [before["started_at"], 1]
    assert after["generations"] == before["generations"]


def test_an_absent_host_is_named():
    fleet = agents("ab", (1, 2))
    lose_state(fleet, but_for="b")
    assert "host b (node rank 1) failed: it did not return" in str(fleet.agents["a"].ending)


def test_spares_alone_carry_the_numbers_on():
    fleet = agents("ab", 1, Policy())
    fleet.fail("a")
    lose_state(fleet, but_for="a")
    assert (fleet.agents["b"].seat.generation, fleet.agents["b"].seat.restarts) == (3, 1)


@pytest.mark.parametrize("is_agreed", [False, True])
def test_a_planned_stop_goes_on_and_spends_no_restart(is_agreed):
    fleet = agents("ab", 2, Policy(stop_timeout=20), max_restarts=0)
    workers = [fleet.world.applicant(f"w{rank}", 4, rank=rank, workers_of=1) for rank in range(4)]
    fleet.operator("restart_job", "new data")
    for worker in workers[: 4 if is_agreed else 1]:
        worker.on_group("should_stop", 0, 5)
    lose_state(fleet)
    if is_agreed:
        fleet.world.advance(10)
        assert fleet.agents["a"].ending is None  # They are saving.
        fleet.agents["a"].close()
        fleet.agents["b"].abort("raised", "StateLost")
        fleet.world.advance(1)
    assert str(fleet.agents["a"].ending).endswith("ended: an operator asked for a restart: new data")
    assert (fleet.rejoin(), fleet.agents["a"].seat.restarts) == ("ab", 0)


def test_an_agent_that_is_stopping_its_workers_hears_that_the_job_has_failed():
    fleet = agents("ab", 2)
    fleet.operator("abort_job", "enough")
    assert [agent.told("closed")[0][1] for agent in fleet.agents.values()] == [
        "job 'job' failed: an operator aborted it: enough"
    ] * 2


def test_a_check_that_fails_after_each_crash_resets_neither_the_count_nor_the_backoff():
    fleet = agents("a", 1, Policy(restart_backoff=10), max_restarts=5)
    agent = fleet.agents["a"]
    for _ in range(2):
        agent.abort("raised", "bad")
        fleet.world.advance(0.2)
        agent.send("host_check", "a", "GPU still busy")
        agent.rejoin()
    fleet.world.advance(9)
    assert not agent.joining.done
    fleet.world.advance(1)
    assert (agent.seat.restarts, look(fleet.world)["failures"]) == (2, 2)


def test_a_job_goes_on_after_an_outage_that_outlasts_its_sessions():
    fleet = agents("ab", 2, max_restarts=3)
    fleet.fail("a")
    for agent in fleet.agents.values():
        agent.disconnect()
    fleet.world.advance(SESSION_LINGER_SECONDS + 10)
    returned = [fleet.world.peer() for _ in fleet.agents]
    for agent, old in zip(returned, fleet.agents.values(), strict=True):
        assert "its connection closed" in str(agent.reclaim(old).error)
        agent.rejoin()
    assert [(each.seat.generation, each.seat.restarts) for each in returned] == [(3, 2)] * 2


def test_a_job_that_finished_long_ago_is_not_run_again():
    fleet = agents("ab", (1, 2))
    fleet.agents["b"].disconnect()
    fleet.world.advance(2)
    fleet.rejoin()
    fleet.agents["a"].close()
    fleet.agents["a"].bye()
    fleet.world.advance(3 * SESSION_LINGER_SECONDS)
    error = fleet.world.peer().reclaim(fleet.agents["b"]).error
    assert (type(error), error.failed) == (rdzv.JobClosed, False)


def test_a_launch_keeps_its_id_through_a_time_with_no_members():
    fleet = agents("a", 1, launch=("a", "id", "sum", False, 0, True))
    fleet.agents["a"].disconnect()
    fleet.world.advance(2)
    fleet.agents["a"].connect().rejoin()
    spare = fleet.add("b", launch=("b", "id", "sum", False, 0, True))
    fleet.agents["a"].close()
    assert (type(spare.joining.error), spare.joining.error.failed) == (rdzv.JobClosed, False)
