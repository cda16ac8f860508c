"""What agents are told ahead of an outage."""

import pytest

from rendezvous.core.base.context import ServingAgent
from rendezvous.core.jobs.briefings import neighbours_of
from tests.support.fleet import Fleet


@pytest.mark.parametrize("size", [1, 2, 5, 6, 22, 4000])
def test_the_members_form_one_tree_with_at_most_five_neighbours_each(size):
    edges = {(rank, other) for rank in range(size) for other in neighbours_of(rank, size)}
    assert edges == {(other, rank) for rank, other in edges}
    assert len(edges) == 2 * (size - 1)
    assert all(min(neighbours_of(rank, size)) < rank for rank in range(1, size))
    assert max(len(neighbours_of(rank, size)) for rank in range(size)) <= 5


def test_members_get_their_neighbours_and_spares_rank_0_also_after_a_restore(world):
    fleet = Fleet(world, "abc", 2, is_agent=True)
    told = {host: agent.told("peers")[-1] for host, agent in fleet.agents.items()}
    assert [[peer[1] for peer in each[4]] for each in told.values()] == [["b"], ["a"], []]
    assert {(each[1], *each[3]) for each in told.values()} == {(told["a"][1], 0, "a", "10.0.0.1", 6000)}
    for agent in fleet.agents.values():
        agent.events.clear()
    world.restart()
    assert {host: agent.told("peers")[-1] for host, agent in fleet.agents.items()} == told


def test_rank_0_alone_knows_who_could_take_the_job_over(world):
    fleet = Fleet(world, "abc", 2, is_agent=True)
    fleet.agents["c"].disconnect()
    fleet.agents["c"].connect().bye()
    assert fleet.agents["a"].told("rivals") == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]
    fleet.add("d", ttl=5)
    world.advance(6)
    assert fleet.agents["a"].told("rivals")[-1] == [0, 1, 1]
    assert not fleet.agents["b"].told("rivals")


def test_few_of_many_members_keep_the_memory(world):
    fleet = Fleet(world, [f"h{index}" for index in range(100)], 100, is_agent=True)
    assert 8 <= sum(agent.memory is not None for agent in fleet.agents.values()) <= 16


def test_a_host_that_returns_hears_of_its_lost_seat_before_the_cause(world):
    fleet = Fleet(world, "abc", 2, is_agent=True)
    (lost := fleet.agents["b"]).disconnect()
    world.advance(2)
    lost.events.clear()
    lost.connect()
    assert [kind for kind, _ in lost.events] == ["welcome", "unseated", "ended"]


def test_no_generation_starts_once_the_servers_agent_is_leaving(world):
    fleet = Fleet(world, "abc", (1, 2), is_agent=True)
    world.core.jobs.context.agent = ServingAgent("job", "a", is_leaving=True)
    fleet.agents.pop("a").bye("left")
    assert fleet.rejoin() == ""
    world.advance(100)
    assert "the agent that runs the job's server is leaving" in str(fleet.agents["b"].joining.cancel().error)


def test_only_the_first_warning_of_a_generation_is_passed_on(world):
    fleet = Fleet(world, "abc", 3, is_agent=True)
    for host, agent in fleet.agents.items():
        agent.on_group("warn", f"from {host}")
    assert [agent.told("warning") for agent in fleet.agents.values()] == [[], ["from a"], ["from a"]]
