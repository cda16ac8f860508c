"""Hangs and stragglers, from each backend's own recorder."""

import pytest

from tests.support import hangs
from tests.support.hangs import hang, place, release, start_gang, suspects, waiting, watch_status

pytestmark = pytest.mark.needs_torch("_dump_fr_trace_json")

HELD = [(2, "node1", place("held", "hold"))]


def test_the_chain_of_waits_is_followed_to_its_end(server, processes, backend):
    agents = start_gang(processes, "--hang-warning=2", faults=["chain", "recv", "backward"], backend=backend)
    for sets in ([[[3, 3]], [[0, 1]]], [[[1, 1]], [[0, 0], [3, 3]]], [[[0, 1], [3, 3]]]):
        hang(lambda found, sets=sets: suspects(found) == HELD and [ranks for ranks, _ in waiting(found)] == sets)
        release(processes)
    assert [agent.wait() for agent in agents] == [0, 0]


@pytest.mark.parametrize(("fault", "title"), [("never_sent", "in recv from rank 1"), ("mismatch", "in broadcast")])
def test_ranks_that_wait_for_each_other_are_shown_and_nobody_is_blamed(server, processes, backend, fault, title):
    start_gang(processes, "--hang-warning=2", faults=[fault], backend=backend)
    found = hang(lambda found: found["verdict"] == "deadlock")
    (odd_ranks, odd_title), (ranks, common_title) = waiting(found)
    assert (found["suspects"], odd_ranks, ranks) == ([], [[2, 2]], [[0, 1], [3, 3]])
    assert (odd_title.startswith(title), common_title) == (True, "in all_reduce of size 1")


@pytest.mark.parametrize(
    ("option", "env"), [("--hang-timeout=15", {}), ("--hang-warning=60", {"BACKEND_TIMEOUT": 6})], ids=["ours", "its"]
)
@pytest.mark.cases(long=["ours"])
def test_either_timeout_restarts_the_gang_with_the_suspect_as_the_cause(server, processes, backend, option, env):
    agents = start_gang(processes, option, faults=["asleep"], backend=backend, env=env | {"HANGS_ONCE": 1})
    assert [agent.wait(hangs.PATIENCE) for agent in agents] == [0, 0]
    finished, hung = hangs.status()["generations"]
    assert (finished["state"], hung["cause"]["kind"], hung["cause"]["host"]) == ("finished", "hung", "node1")
    assert (suspects(hung["hang"]), hung["stacks"][0]["frames"][-1]) == (HELD, HELD[0][2])
    assert f"ended: it hung: rank 2 on node1 is at {HELD[0][2]}" in agents[0].stderr


def test_a_rank_that_lags_but_moves_is_slow_and_never_hung(server, processes, backend):
    agents = start_gang(processes, "--hang-warning=3", faults=["slow"], backend=backend)
    (slow,) = watch_status(lambda job: job["slow"])
    assert (slow["rank"], slow["host"]) == (2, "node1")
    # The first estimate is from some twenty random samples.
    watch_status(lambda job: [(each["rank"], each["share"] > 0.5) for each in job["slow"]] == [(2, True)])
    hangs.stays_healthy(server, seconds=5)
    (processes.folder / "finish").touch()
    assert [agent.wait() for agent in agents] == [0, 0]
