"""Real gloo workers on two hosts, with an unmodified script. tests/gpu/test_hangs.py has the rest."""

import os
import signal

import pytest

from tests.support import hangs
from tests.support.hangs import hang, place, release, start_gang, suspects, waiting, watch_status
from tests.support.processes import BIN

pytestmark = pytest.mark.needs_torch("_dump_fr_trace_json")

HELD, OTHERS = place("held", "hold"), [[0, 1], [3, 3]]
REDUCING = "in all_reduce of size 1"


@pytest.mark.long
def test_one_gang_hangs_in_many_ways_and_goes_on_each_time(server, processes):
    faults = ["init", "asleep", "loader", "gil", "stopped", "irecv"]
    agents = start_gang(processes, "--hang-warning=1", faults=faults)

    def next_hang(condition):
        found = hang(lambda found: len(found["suspects"]) == 1 and condition(found["suspects"][0], waiting(found)))
        assert (found["suspects"][0]["rank"], found["suspects"][0]["host"]) == (2, "node1")
        return found

    next_hang(lambda suspect, waits: (suspect["where"], waits) == (HELD, [(OTHERS, "in init_process_group")]))
    release(processes)

    found = next_hang(lambda suspect, waits: (suspect["where"], waits) == (HELD, [(OTHERS, REDUCING)]))
    assert found["waiting"][0]["where"] == place("step", "step")
    agents[0].expect(
        rf"the job seems hung, .*: rank 2 on node1 is at {HELD}, while ranks 0-1, 3 wait in all_", "stderr"
    )
    text = processes.start(BIN / "rdzv", "status", "job").succeeds()
    assert text.startswith("job job: hung, ")
    assert f"  suspect: rank 2 on node1\n           at {HELD}\n" in text
    release(processes)

    found = next_hang(lambda suspect, _: suspect["where"] == place("in the loader", "__getitem__"))
    assert "in its data loader" in found["suspects"][0]["note"]
    text = processes.start(BIN / "rdzv", "stacks", "job").succeeds()
    assert text.index("rank 2 on node1: data loader\n") < text.index("3 ranks (0-1, 3), the first on node0\n")
    release(processes)

    found = next_hang(lambda suspect, _: suspect["note"] == "holds the GIL")
    assert suspects(found) == [(2, "node1", place("with the GIL", "gil"))]
    release(processes)

    next_hang(lambda suspect, _: suspect["note"] == "is stopped")
    os.kill(int(agents[1].expect(r"stopping pid (\d+)\n")[1]), signal.SIGCONT)

    next_hang(lambda _, waits: waits == [([[1, 1]], "in wait()"), ([[0, 0], [3, 3]], REDUCING)])
    release(processes)
    assert [agent.wait() for agent in agents] == [0, 0]
    assert (hangs.status()["generation"], "the job moves again" in agents[1].stderr) == (1, True)


@pytest.mark.long
def test_a_rank_that_leaves_its_loop_early_is_the_cause_and_not_those_that_lose_it(server, processes):
    agents = start_gang(processes, "--max-restarts=0", faults=["leaves"])
    assert [agent.wait() for agent in agents] == [1, 1]
    cause = hangs.status()["generations"][0]["cause"]
    assert (cause["host"], cause["reason"].partition(",")[0]) == ("node1", "rank 2 left early")


@pytest.mark.long
def test_all_being_busy_or_sending_is_no_hang(server, processes):
    agents = start_gang(processes, "--hang-warning=2", "--hang-timeout=60", faults=["all_busy", "only_sends"])
    for word, file in (("busy", "compiled"), ("sending", "sent")):
        for agent in agents:
            agent.expect(rf"(?s){word}\n.*{word}\n")
        watch_status(lambda job: job["hang"] is None)  # The ranks may have started far apart.
        hangs.stays_healthy(server, seconds=7)
        (processes.folder / file).touch()
    assert [agent.wait() for agent in agents] == [0, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("faults", "line", "file"),
    [
        (["again", "only_sends"], "sending", "sent"),
        (["only_begun"], "busy", "compiled"),
        (["waits_for_a_child"], "busy", "compiled"),
    ],
    ids=["sends in a group that was made again", "an asynchronous call that nobody waits for", "os.wait"],
)
@pytest.mark.cases(long=["nobody waits for"])
def test_more_that_is_no_hang(server, processes, faults, line, file):
    agents = hangs.start_gang(processes, "--hang-warning=2", faults=faults)
    for agent in agents:
        agent.expect(rf"(?s)({line}\n.*){{2}}", patience=hangs.PATIENCE)
    hangs.watch_status(lambda job: not job["hang"])
    hangs.stays_healthy(server, 6)
    (processes.folder / file).touch()
    assert [agent.wait() for agent in agents] == [0, 0]


@pytest.mark.long
@pytest.mark.needs_torch("2.13")
def test_a_rank_that_sleeps_after_the_groups_were_made_again_is_named(server, processes):
    hangs.start_gang(processes, "--hang-warning=2", faults=["again", "asleep"])
    hangs.hang(lambda found: hangs.suspects(found) == [(2, "node1", hangs.place("held", "hold"))])
