"""When a hang is looked for, reported, cleared and acted on."""

import math

import pytest

from rdzv.protocol.errors import InvalidRequest
from tests.support.watched import SLEEP, STEP, Gang, look

TIMEOUT = "worker 0 (pid 1), which timed out waiting for others, exited with code 1"
LOST = "worker 0 (pid 1), which seems to have lost a peer, exited with code 1"


def suspects(hang):
    return [(each["rank"], each["host"], each["where"]) for each in hang["suspects"]]


def wait_with_heartbeats(world, seconds):
    for _ in range(seconds):
        world.advance(1)
        for peer in world.peers:
            peer.ping()


def test_a_job_that_moves_or_in_which_nobody_waits_is_never_asked(world):
    gang = Gang(world, warning=5, timeout=10)
    gang.run(30, moving=True)
    gang.run(30)
    assert (gang.status()["hang"], gang.agents[0].told("inspect"), gang.agents[0].ending) == (None, [], None)


def test_a_hang_is_said_once_and_clears_when_the_job_moves(world):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(4)
    assert gang.status()["hang"] is None
    gang.run(1)
    hang = gang.status()["hang"]
    assert (suspects(hang), hang["since"], gang.status()["state"]) == ([(2, "node1", SLEEP)], 0, "running")
    assert [(each["count"], each["frames"]) for each in hang["stacks"]] == [(1, [SLEEP]), (3, [STEP])]
    gang.run(60)
    gang.run(1, moving=True)
    assert gang.status()["hang"] is None
    said = [text.partition(",")[0] for _, text in gang.agents[0].told("notice")]
    assert (said, world.core.counters.hangs) == (["the job seems hung", "the job moves again"], 1)


def test_a_summary_that_was_held_up_on_its_way_is_no_move(world):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(6)
    gang.moved_at += 4
    gang.run(1)
    assert gang.status()["hang"]["since"] == 0


def test_a_move_on_one_host_is_a_move_of_the_job(world):
    gang = Gang(world, warning=5, timeout=6)
    gang.move(sleeper=2)
    for moves in range(2, 30):
        gang.agents[1].on_group("progress", 5, 6, moves, 0, False, 2, 0, bytes(2), moves, 0, None)
        gang.mute = {1}
        gang.run(1)
    assert (gang.status()["hang"], gang.agents[0].ending) == (None, None)


@pytest.mark.parametrize("warning", [5, 60])
def test_the_hang_timeout_ends_the_generation_with_the_suspect_as_its_cause(world, warning):
    gang = Gang(world, warning=warning, timeout=20)
    gang.move(sleeper=3)
    gang.run(16)
    assert gang.agents[0].ending is None
    gang.run(2)
    ending = gang.agents[0].ending
    assert (ending.kind, ending.rank, ending.host) == ("hung", 1, "node1")
    assert f"it hung: rank 3 on node1 is at {SLEEP}, while ranks 0-2 wait in all_reduce" in str(ending)
    gang.rejoin()
    assert gang.agents[0].seat.restarts == 1


def test_a_hang_with_no_suspect_blames_no_host(world):
    gang = Gang(world, warning=5, timeout=5)
    gang.move(sleeper=99)
    gang.run(6)
    ending = gang.agents[0].ending
    assert (ending.kind, ending.rank, ending.host, "too little evidence" in ending.reason) == ("hung", -1, "", True)


def test_a_host_that_does_not_answer_is_the_suspect(world):
    gang = Gang(world, warning=5)
    gang.move(sleeper=99)
    gang.mute = {1}
    gang.run(10)
    assert [(each["rank"], each["note"]) for each in gang.status()["hang"]["suspects"]] == [
        (rank, "is on a host that does not answer") for rank in (2, 3)
    ]


def test_beside_an_agent_that_cannot_tell_of_moves_there_is_no_restart(world):
    gang = Gang(world, warning=5, timeout=5)
    gang.agents[0].abort()
    world.advance(1)
    for agent in gang.agents:
        agent.rejoin()
    gang.mute = {1}
    gang.move(sleeper=99)
    gang.run(20)
    assert (gang.status()["state"], gang.status()["hang"]["verdict"]) == ("running", "unclear")


def test_the_shortest_times_of_the_hosts_count(world):
    agents = world.group(2)
    for agent, times in zip(agents, [(100, 200), (200, 150)], strict=True):
        agent.on_group("progress", *times, 1, 0, True, agent.seat.rank, 0, bytes(1), 0, 0, None)
    world.advance(99)
    assert not agents[0].told("inspect")
    world.advance(2)
    assert agents[0].told("inspect")


@pytest.mark.parametrize("seconds", [3, 10])  # before and after the warning
def test_when_the_backends_timeout_comes_first_the_cause_is_still_the_suspect(world, seconds):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(seconds)
    gang.agents[0].abort("raised", TIMEOUT, "its traceback", symptom="timed_out")
    gang.run(1)
    ending = gang.agents[1].ending
    assert (ending.kind, ending.host, ending.detail) == ("hung", "node1", "its traceback")
    assert ending.reason.startswith("rank 2 on node1")
    assert ending.reason.endswith(f"then {TIMEOUT}")


def test_so_it_is_if_the_first_report_is_of_a_worker_that_lost_the_one_that_timed_out(world):
    gang = Gang(world)
    gang.move(sleeper=2)
    gang.has_timed_out = True
    gang.agents[0].abort("raised", LOST, symptom="lost_peer")
    gang.run(1)
    assert (gang.agents[1].ending.kind, gang.agents[1].ending.host) == ("hung", "node1")


@pytest.mark.parametrize(("kind", "reason"), [("raised", "ValueError"), ("died", "was killed by SIGKILL")])
def test_another_failure_during_a_hang_keeps_its_cause_and_the_record_has_both(world, kind, reason):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(10)
    gang.agents[0].abort(kind, reason)
    world.advance(0.2)
    (generation,) = gang.status()["generations"]
    assert (generation["cause"]["kind"], generation["cause"]["host"]) == (kind, "node0")
    assert suspects(generation["hang"]) == [(2, "node1", SLEEP)]


@pytest.mark.parametrize(("left", "host"), [([2], "node1"), ([1, 2, 3], "node0"), ([], "node0")])
def test_a_rank_that_left_early_is_the_cause_of_its_peers_failure(world, left, host):
    gang = Gang(world)
    gang.states = {0: "failed"} | dict.fromkeys(left, "left")
    gang.agents[0].abort("raised", LOST, symptom="lost_peer")
    gang.run(1)
    ending = gang.agents[1].ending
    assert (ending.kind, ending.host, "rank 2 left early" in ending.reason) == ("raised", host, host == "node1")


def test_a_review_waits_only_a_few_seconds_and_not_for_a_death(world):
    gang = Gang(world)
    gang.agents[0].abort("raised", TIMEOUT, symptom="timed_out")
    world.advance(5)
    assert gang.agents[1].ending.reason == TIMEOUT
    gang.rejoin()
    gang.agents[0].abort("raised", TIMEOUT, symptom="timed_out")
    world.advance(0.5)
    gang.agents[1].disconnect()
    world.advance(1.1)
    assert (gang.agents[0].ending.generation, gang.agents[0].ending.kind) == (2, "died")


def test_a_hang_is_found_again_after_a_restart_of_the_server(world):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(6)
    world.restart()
    gang.run(6)
    assert suspects(gang.status()["hang"]) == [(2, "node1", SLEEP)]


def test_members_with_no_agents_hang_in_a_barrier(world):
    members = world.group(3)
    world.advance(1000)
    assert look(world)["hang"] is None
    for member in members[:2]:
        member.barrier("ready")
    wait_with_heartbeats(world, 61)
    hang = look(world)["hang"]
    assert (suspects(hang), hang["waiting"][0]["title"]) == ([(2, "host", None)], "in barrier 'ready'")
    members[2].on_group("set", "progress", b"1")
    assert look(world)["hang"] is None


def test_the_exit_barrier_a_spare_and_an_operator_neither_make_nor_clear_a_hang(world):
    members = world.group(2)
    members[0].close()
    world.advance(1000)
    assert look(world)["hang"] is None
    members[1].on_group("get", "result")
    wait_with_heartbeats(world, 61)
    world.applicant("spare", 2)
    world.peer().send("stacks")
    world.advance(10)
    assert [(each["rank"], each["note"]) for each in look(world)["hang"]["suspects"]] == [(0, "is in the exit barrier")]


def test_pmis_waits_are_in_the_status_and_in_the_diagnosis(world):
    members = world.group(2, slots=2)
    for rank in (0, 1, 3):
        members[rank // 2].on_group("pmi", rank, 0, b"cmd=init pmi_version=1 pmi_subversion=1")
    wait_with_heartbeats(world, 61)
    job = look(world)
    assert [(each["kind"], each["arrived"], each["missing"]) for each in job["barriers"]] == [("pmi", 3, [[2, 2]])]
    assert (job["waited_seconds"], suspects(job["hang"])) == (61, [(2, "host", None)])


def test_stacks_do_not_wait_for_a_member_that_is_no_agent(world):
    world.group(1)
    asking = world.peer().send("stacks")
    world.advance(0)
    assert [each["count"] for each in asking.result["stacks"]] == [1]


def test_operators_share_one_round_of_stacks(world):
    gang = Gang(world)
    gang.move(sleeper=1)
    asking = [world.peer().send("stacks") for _ in range(3)]
    gang.answer()
    assert len(gang.agents[0].told("inspect")) == 1
    assert [[each["ranks"] for each in one.result["stacks"]] for one in asking] == [[[[1, 1]], [[0, 0], [2, 3]]]] * 3


@pytest.mark.parametrize("report", [b"", b"\x93\x91\x01\x90\xc2", b"\x93\x90\x91\x93\xa0\xa0\x90\xc2", b"\x91" * 5000])
def test_a_report_that_makes_no_sense_gets_an_error_and_harms_nothing(world, report):
    gang = Gang(world)
    asking = world.peer().send("stacks")
    assert isinstance(gang.agents[0].on_group("report", 1, report).error, InvalidRequest)
    gang.answer()
    assert asking.result["stacks"][0]["count"] == 4


def test_nothing_that_a_host_sends_or_receives_grows_with_the_job(world):
    def largest(size):
        gang = Gang(world, size, warning=2, timeout=3, job=f"of {size}")
        gang.move(sleeper=2)
        gang.run(4)
        assert gang.agents[0].ending.kind == "hung"
        return len(gang.agents[0].received), max(gang.agents[0].received), len(gang.report(0).encode())

    (few, *small), (many, *large) = largest(4), largest(120)
    assert few == many
    assert all(math.isclose(a, b, abs_tol=16) for a, b in zip(small, large, strict=True))


def test_ranks_that_neither_wait_nor_work_are_stalled_until_one_works(world):
    gang = Gang(world, warning=10)
    gang.run(30)
    assert gang.status()["hang"] is None
    gang.is_working = False
    gang.run(10)
    hang = gang.status()["hang"]
    assert (hang["verdict"], hang["suspects"], 10 <= hang["seconds"] < 14) == ("stalled", [], True)
    assert hang["text"] == f"no rank waits for another, and none is working: ranks 0-3 stand still at {SLEEP}"
    gang.is_working = True
    gang.run(1)
    assert gang.status()["hang"] is None
    assert gang.agents[1].told("notice")[-1][1].startswith("the job moves again")


@pytest.mark.parametrize(("times", "seconds"), [((60, 20), 20), ((7, 20), 20), ((1, 1), 5)])
def test_the_timeout_ends_a_stall_and_blames_no_host(world, times, seconds):
    gang = Gang(world, warning=times[0], timeout=times[1])
    gang.run(33)
    gang.is_working = False
    gang.run(seconds + 2)
    ended = gang.status()["generations"][0]
    assert (ended["cause"]["kind"], ended["cause"]["rank"]) == ("hung", -1)
    assert seconds <= ended["hang"]["seconds"] < seconds + 2


@pytest.mark.parametrize("doubt", ["a silent host", "unknown", "may_wait", "all have left"])
def test_a_rank_that_may_be_working_unseen_is_no_stall(world, doubt):
    gang = Gang(world, warning=5, timeout=5, ttl=1000)
    gang.is_working = False
    gang.mute = {1} if doubt == "a silent host" else set()
    gang.states = dict.fromkeys(range(4), "left") if doubt == "all have left" else {} if gang.mute else {3: doubt}
    gang.run(40)
    assert (gang.status()["hang"], gang.status()["state"]) == (None, "running")


def test_work_does_not_end_a_wait_for_the_rank_that_works(world):
    gang = Gang(world, warning=5)
    gang.move(sleeper=2)
    gang.run(6)
    assert gang.status()["hang"]["verdict"] == "suspects"
