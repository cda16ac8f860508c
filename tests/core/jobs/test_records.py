"""A job's story outlives it."""

import pytest

from tests.support.watched import SLEEP, Gang, look
from tests.support.world import World

DAY = 24 * 3600


def finish(world, job="job", detail=""):
    (member,) = world.group(1, job=job)
    member.abort("raised", "bad batch", detail, final=True)
    world.advance(1)
    member.bye()


def night(world):
    """A hang, a crash, and the end."""
    world.advance(1000)
    gang = Gang(world, warning=5, timeout=10)
    world.advance(100)
    gang.move(sleeper=2)
    gang.run(9)
    world.advance(1115 - world.now)
    gang.rejoin()
    world.advance(100)
    gang.agents[0].abort("raised", "ValueError", "its traceback")
    world.advance(2)
    gang.rejoin()
    world.advance(100)
    for agent in gang.agents:
        agent.close()
    for agent in gang.agents:
        agent.bye()


@pytest.mark.parametrize("restarts", [False, True])
def test_the_night_can_be_read_days_later(world, restarts):
    night(world)
    world.advance(6 * DAY)
    if restarts:
        world.restart()
    assert (world.core.jobs.by_name, world.core.used_bytes) == ({}, 0)
    job = look(world)
    assert (job["state"], job["generation"], job["started_at"], job["ended_at"]) == ("finished", 3, 1000, 1317)
    assert (job["failures"], job["lost_seconds"]) == (2, 15 + 2)
    last, crashed, hung = job["generations"]
    assert (last["state"], crashed["started_at"], crashed["ended_at"]) == ("finished", 1115, 1215.1)
    assert (crashed["cause"]["detail"], hung["cause"]["kind"]) == ("its traceback", "hung")
    assert (hung["hang"]["suspects"][0]["where"], hung["stacks"][0]["frames"]) == (SLEEP, [SLEEP])
    assert [(each["host"], each["worker_ranks"]) for each in hung["hosts"]] == [("node0", [0, 1]), ("node1", [2, 3])]
    assert [(each["job"], each["state"]) for each in look(world, "jobs", "(no job)")["items"]] == [("job", "finished")]
    world.advance(DAY + 1)
    assert (look(world)["state"], world.core.jobs.records.used_bytes, list(world.rows)) == (
        "unknown",
        0,
        [("retired", "job")],
    )


def test_the_record_does_not_keep_the_outcome_for_joins_and_sidecars(world):
    finish(world)
    world.advance(601)
    assert (look(world, "summary")["outcome"], look(world)["outcome"]["failed"]) == (None, True)
    (member,) = world.group(1)
    job = look(world)
    assert (member.seat.generation, job["outcome"], job["failures"], job["generation_count"]) == (2, None, 0, 2)


def test_a_job_that_runs_for_weeks_keeps_its_early_generations(world):
    (member,) = world.group(1)
    member.rejoin("an error")
    world.advance(8 * DAY)
    assert [each["state"] for each in look(world)["generations"]] == ["running", "ended"]


def test_past_the_bound_the_oldest_ended_jobs_go_first():
    world = World(max_record_bytes=100_000)
    (running,) = world.group(1, job="running")
    running.rejoin("an error")
    for index in range(10):
        finish(world, f"job{index}", "x" * 10_000)
    records = world.core.jobs.records
    assert list(records.by_name) == ["running", "job6", "job7", "job8", "job9"]
    assert (len(records.by_name["running"].generations), records.used_bytes <= 100_000) == (2, True)


def test_a_job_that_keeps_failing_stays_within_the_bound_and_keeps_its_sums():
    world = World(max_record_bytes=50_000)
    (member,) = world.group(1)
    for _ in range(30):
        member.abort("raised", "bad batch", "x" * 10_000)
        world.advance(1)
        member.rejoin()
    assert world.core.jobs.records.used_bytes <= 50_000
    assert (look(world)["failures"], look(world)["lost_seconds"]) == (30, 30)


def test_a_resize_is_no_failure(world):
    (member,) = world.group(1)
    member.rejoin()
    world.advance(5)
    assert [look(world)["failures"], *map(look(world)["lost"].get, ("failures", "planned_stops"))] == [0, 0, 0.1]


def test_all_hosts_of_a_generation_can_be_paged(world):
    members = [world.applicant(f"m{n}", 40, host=f"node{n}", slots=1 + n % 2) for n in range(40)]
    assert len(look(world)["generations"][0]["hosts"]) == 16
    page = members[0].send("hosts", 1, 38, 10).result
    assert [tuple(each.values()) for each in page["items"]] == [(38, "node38", [57, 57]), (39, "node39", [58, 59])]


def test_a_drop_removes_the_record(world):
    finish(world)
    world.advance(DAY)
    (operator := world.peer()).send("drop_job", "")
    operator.bye()
    assert look(world)["state"] == "unknown"


def test_a_record_that_cannot_be_read_stops_no_job(world):
    world.group(1)
    world.rows["record", "job", 1] = ["nonsense"]
    world.restart()
    assert (look(world)["state"], any("cannot be read" in line for line in world.log)) == ("running", True)
