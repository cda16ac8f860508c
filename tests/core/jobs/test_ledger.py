"""A job's steps, and where its time went."""

import pytest

from rdzv.protocol.messages import Steps
from tests.support.watched import Gang, look


def train(gang, first, last, source="optimizer", start_up=10):
    """A step takes 2 s."""
    world = gang.world
    world.advance(start_up + 2)
    first_at = world.now
    for step in (first, last):
        world.advance(first_at + 2 * (step - first) - world.now)
        gang.steps = Steps(source, first, step, first_at, world.now, 2.0)
        gang.move()


def crash(gang, pause=5):
    gang.agents[0].abort("raised", "ValueError")
    gang.world.advance(pause)
    gang.rejoin()


def notices(gang):
    return [[text for _, text in agent.told("notice")] for agent in gang.agents]


@pytest.fixture
def gang(world):
    world.advance(1000)
    return Gang(world, warning=1000, ttl=10_000)


@pytest.mark.parametrize("restarts", [False, True])
def test_each_cause_has_its_part_and_the_rest_is_useful(world, gang, restarts):
    train(gang, 1, 100)
    crash(gang)
    train(gang, 71, 150)
    gang.move(sleeper=1)
    world.advance(999)
    gang.run(2)
    world.advance(3000 - world.now)
    world.peer().send("restart_job", "")
    world.advance(7)
    gang.rejoin()
    train(gang, 151, 160)
    world.peer().send("restart_job", "")
    world.advance(3)
    gang.rejoin()
    train(gang, 161, 200)
    for agent in gang.agents:
        agent.close()
    if restarts:
        world.restart()
    job = look(world)
    assert job["lost"] == {"failures": 5, "hangs": 3007 - 1385, "planned_stops": 3, "start_up": 40, "steps_redone": 60}
    assert (job["step"], job["steps_redone"], job["step_seconds"], job["step_at"]) == (200, 30, 2, job["ended_at"])
    assert job["useful_share"] == pytest.approx(400 / (job["ended_at"] - 1000), abs=1e-4)
    spans = [(each["first_step"], each["last_step"]) for each in job["generations"]]
    assert (spans, job["lost_seconds"]) == ([(161, 200), (151, 160), (71, 150), (1, 100)], 1730)
    assert not [text for text in notices(gang)[0] if "resume" in text]


def test_steps_count_as_redone_only_once_they_are_and_up_to_the_furthest(world, gang):
    train(gang, 1, 100)
    crash(gang)
    assert (look(world)["step"], look(world)["steps_redone"]) == (100, 0)
    train(gang, 61, 70)
    assert (look(world)["step"], look(world)["steps_redone"]) == (70, 10)
    crash(gang)
    world.advance(20)
    crash(gang)
    train(gang, 61, 120)
    assert (look(world)["steps_redone"], look(world)["lost"]["start_up"]) == (50, 50)


def test_a_job_with_no_steps_has_unknown_parts(world, gang):
    world.advance(50)
    assert (look(world)["lost"]["start_up"], look(world)["steps_redone"], look(world)["step"]) == (None, 0, None)
    crash(gang)
    job = look(world)
    assert job["lost"] == {"failures": 5, "hangs": 0, "planned_stops": 0, "start_up": None, "steps_redone": None}
    assert (job["lost_seconds"], job["useful_share"], job["steps_redone"]) == (5, None, None)


@pytest.mark.parametrize("sources", [("counted", "counted"), ("cyclic", "given"), ("given", "optimizer")])
def test_counts_that_cannot_be_compared_leave_the_redone_steps_unknown(world, gang, sources):
    train(gang, 1, 100, sources[0])
    crash(gang)
    train(gang, 1, 10, sources[1])
    job = look(world)
    assert (job["steps_redone"], job["useful_share"], job["lost"]["start_up"]) == (None, None, 20)
    assert notices(gang) == [[], []]


@pytest.mark.parametrize(
    ("before", "first", "is_told"),
    [((1, 100), 1, True), ((0, 3), 0, True), ((1, 100), 40, True), ((900, 1000), 800, True), ((900, 1000), 900, False)],
)
def test_every_agent_is_told_once_of_a_restart_far_behind(world, gang, before, first, is_told):
    train(gang, *before)
    crash(gang)
    train(gang, first, first + 1)
    text = f"generation 2 began at step {first}, though the job had reached step {before[1]}: the script probably does"
    assert [[each[: len(text)] for each in told] for told in notices(gang)] == [[text] * is_told] * 2


def test_the_last_step_may_come_after_the_end_but_not_from_a_stranger_or_an_old_generation(world, gang):
    train(gang, 1, 100)
    gang.agents[0].abort("died", "SIGKILL")
    world.advance(1)

    def tell(peer, last):
        peer.send("progress", 1, 60, 60, 0, 0, False, 0, 0, b"", 0, 0, ["optimizer", 1, last, 200, 1, None])

    tell(gang.agents[1], 103)
    tell(world.peer(), 500)
    gang.rejoin()
    tell(gang.agents[1], 600)
    assert [each["last_step"] for each in look(world)["generations"]] == [None, 103]
