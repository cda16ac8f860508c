"""The status says what is so, in the states in which that is easily got wrong."""

from functools import partial

import pytest

from rdzv.protocol.messages import Steps
from rendezvous import saved_jobs
from rendezvous.core.views.shapes import ENDED_STATES
from rendezvous.text.status import describe_job, describe_jobs
from tests.support.fleet import Fleet
from tests.support.watched import Gang, look


def stand_still(world, seconds):
    for _ in range(seconds):
        for peer in world.peers:
            peer.ping()
        world.advance(1)


def states(world):
    return [(each["host"], each["state"]) for each in look(world, "members")["items"]]


def test_a_job_whose_last_host_has_died_has_failed(world):
    (agent,) = world.group(1, is_agent=True, max_restarts=3, host="node7")
    agent.disconnect()
    world.advance(5)
    for _ in range(2):
        job = look(world)
        assert (job["state"], "node7" in job["reason"], job["ended_at"] is None) == ("failed", True, False)
        world.restart()


def test_a_job_that_timed_out_while_forming_keeps_who_never_came(world):
    agents = [world.applicant(f"m{n}", 4, rank=n, host=f"node{n}", is_agent=True) for n in (0, 2)]
    for agent in agents:
        agent.joining.cancel()
    for agent in agents:
        agent.bye()
    world.advance(700)
    world.restart()
    (job,) = look(world, "jobs", "(no job)")["items"]
    assert job["state"] == "failed"
    assert "2 of 4 hosts came" in job["reason"]
    assert job["reason"].endswith("missing node ranks: 1, 3")


@pytest.mark.parametrize("has_agents", [True, False])
def test_a_hang_keeps_its_start_through_a_restart_of_the_server(world, has_agents):
    if has_agents:
        (gang := Gang(world)).move(sleeper=3)
        run = gang.run
    else:
        world.group(2)[0].barrier()
        run = partial(stand_still, world)
    run(100)
    since = look(world)["hang"]["since"]
    world.restart()
    run(10)
    hang = look(world)["hang"]
    assert (hang["since"], hang["seconds"]) == (since, pytest.approx(world.now - since, abs=0.1))
    world.peer().send("abort_job", "it hung")
    assert look(world)["generations"][0]["hang"]["since"] == since


def test_a_hang_after_a_restart_of_the_server_and_a_move_is_a_new_one(world):
    (gang := Gang(world)).move(sleeper=3)
    gang.run(100)
    world.restart()
    gang.run(2, moving=True)
    gang.move(sleeper=1)
    moved_at = world.now
    gang.run(20)
    assert look(world)["hang"] is None
    gang.run(50)
    assert look(world)["hang"]["since"] == pytest.approx(moved_at, abs=0.5)


def test_the_suspects_host_is_not_shown_as_running(world):
    (gang := Gang(world)).move(sleeper=3)
    gang.run(70)
    assert (look(world)["ranks"], states(world)) == (".!", [("node0", "running"), ("node1", "suspect")])


def test_a_barrier_of_members_with_slots_can_hang_and_its_node_ranks_are_found(world):
    peers = [world.applicant(f"m{'abc'[n]}", 3, slots=8, host="abc"[n]) for n in range(3)]
    for peer in peers[:2]:
        peer.barrier()
    stand_still(world, 70)
    job = look(world)
    assert ({each["host"] for each in job["hang"]["unseen"]}, job["barriers"][0]["missing"]) == ({"c"}, [[2, 2]])
    assert [each["host"] for each in world.peer().send("find", "2", 0, 10).result["items"]] == ["a", "c"]


def test_a_benched_host_is_no_spare(world):
    fleet = Fleet(world, "abc", 2)
    fleet.fail("b")
    assert fleet.fail("b") == "ac"
    job = look(world)
    assert (job["spares"], job["unseated"]) == (0, "b")


def test_a_cordoned_host_is_listed_once_and_not_as_dead(world):
    fleet = Fleet(world, "ab", 2)
    fleet.operator("cordon", "b", "fans")
    for agent in fleet.agents.values():
        agent.on_group("should_stop", 0, None)
    world.advance(1)
    fleet.rejoin()
    assert states(world) == [("a", "arrived"), ("b", "cordoned")]


def test_a_job_that_forms_has_one_target_and_a_last_call_that_counts_down(world):
    def seen():
        joining = look(world)["joining"]
        return joining["arrived"], joining["needed"], joining["size"], joining["last_call_seconds"]

    world.applicant("a", (2, 8), last_call=30)
    assert seen() == (1, 2, 8, None)
    assert " 1 of 2+ " in describe_jobs([look(world, "summary")])
    world.applicant("b", (2, 8), last_call=30)
    world.advance(10)
    assert seen() == (2, 2, 8, 20)
    assert "starts in 20" in describe_job(look(world) | {"members": [], "member_count": 0})


def test_the_workers_own_group_is_no_second_generation(world):
    (agent,) = world.group(1, is_agent=True, slots=2, max_restarts=3)
    workers = [world.applicant(f"w{n}", 2, rank=n, workers_of=agent.seat.generation) for n in range(2)]
    workers[0].abort("died", "killed")
    world.advance(5)
    counters = world.core.counters
    assert (counters.generations_sealed, counters.generations_failed.total()) == (1, 1)


def test_a_failure_that_no_generation_follows_is_no_restart_once_the_job_has_ended(world):
    gang = Gang(world, max_restarts=3)
    gang.agents[0].abort("raised", "bad batch")
    world.advance(2)
    gang.rejoin()
    gang.agents[0].abort("raised", "bad batch")
    world.advance(2)
    assert look(world)["restarts"] == 2
    saved = saved_jobs.concluded(look(world) | {"generations": look(world, "history")["items"]}, "stopped", "", 0)
    world.advance(120)
    assert [(each["state"] in ENDED_STATES, each["restarts"]) for each in (look(world), saved)] == [(True, 1)] * 2


def test_the_timeline_is_bounded_and_has_each_restart(world):
    gang = Gang(world, max_restarts=3)
    for first in (0, 300):
        began_at = world.now
        for step in range(first, first + 500):
            gang.steps = Steps("given", first, step, began_at, world.now, 1.0)
            gang.run(1, moving=True)
        gang.agents[0].abort("raised", "bad batch")
        world.advance(2)
        gang.rejoin()
    timeline = look(world)["timeline"]
    ends = {number: [step for _, step, each in timeline["steps"] if each == number] for number in (1, 2)}
    assert [(steps[0], steps[-1]) for steps in ends.values()] == [(0, 499), (300, 799)]
    assert 100 < len(timeline["steps"]) <= 310
    assert [(each["generation"], "bad batch" in each["text"]) for each in timeline["restarts"]] == [
        (1, True),
        (2, True),
    ]
