"""Which agent gets an event for `--on-event`."""


def subscribed(world, count, **options):
    agents = world.group(count, is_agent=True, max_restarts=5, **options)
    for rank, agent in enumerate(agents):
        agent.send("subscribe", rank == 0, [])
    return agents


def got(agents):
    return [[each[0] for each in agent.told("event")] for agent in agents]


def test_the_deputy_is_not_the_host_that_runs_the_server(world):
    agents = subscribed(world, 3)
    assert [each.told("deputy")[-1:] for each in agents] == [[False], [True], []]
    agents[2].abort("raised", "bad")
    world.advance(2)
    assert got(agents) == [[], ["generation_ended"], []]


def test_the_death_of_the_deputy_is_told_by_another(world):
    agents = subscribed(world, 3)
    agents[1].disconnect()
    world.advance(3)
    assert got(agents) == [[], [], ["generation_ended"]]


def test_an_event_that_was_lost_with_a_connection_comes_again_until_it_is_confirmed(world):
    agents = subscribed(world, 2)
    agents[0].abort("raised", "bad")
    world.advance(2)
    ((_, key, *_),) = agents[1].told("event")
    agents[1].send("subscribe", False, [])
    agents[1].send("subscribe", False, [key])
    agents[1].send("subscribe", False, [key])
    world.advance(2)
    assert got(agents) == [[], ["generation_ended"] * 2]


def test_the_next_launch_is_not_told_of_the_last_ones_end(world):
    for agent in subscribed(world, 2):
        agent.disconnect()
    world.advance(3)
    agents = subscribed(world, 2)
    world.advance(3)
    assert got(agents) == [[], []]
