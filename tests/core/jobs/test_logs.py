import pytest

import rdzv
from tests.support.world import World

EVERYTHING = 1, 1, None, None, 40, None


def agents_of(world, count):
    return world.group(count, is_agent=True, slots=8)


def answer(agent, *texts):
    serial, first = agent.told("logs")[-1][0], agent.seat.first_worker
    agent.send("lines", serial, [[1, text, [first, first + 8], 0] for text in texts], "")


def test_the_output_of_1000_hosts_fits_a_screen():
    world = World(keep_rows=False)
    agents = agents_of(world, 1000)
    asked = world.peer().send("logs", *EVERYTHING)
    for rank, agent in enumerate(agents):
        answer(agent, "step 1", *["out of memory"] * (rank == 600), "step 2")
    lines = [(each["text"], each["ranks"]) for each in asked.result["lines"]]
    assert lines == [("step 1", [[0, 7999]]), ("out of memory", [[4800, 4807]]), ("step 2", [[0, 7999]])]


def test_only_the_host_of_a_rank_is_asked(world):
    agents = agents_of(world, 3)
    world.peer().send("logs", 1, 1, [9, 10], None, 40, None)
    assert [len(each.told("logs")) for each in agents] == [0, 1, 0]


def test_readers_are_bounded_and_leave_nothing_behind(world):
    agents, reader = agents_of(world, 2), world.peer()
    held = world.core.jobs.for_view("job").account.used
    *asked, refused = (reader.send("logs", *EVERYTHING) for _ in range(9))
    with pytest.raises(rdzv.LimitError):
        _ = refused.result
    answer(agents[0], "x" * 2000)
    for each in asked:
        each.cancel()
    reader.bye()
    assert world.core.jobs.for_view("job").account.used <= held + 1000
    assert not world.peer().send("logs", *EVERYTHING).done
