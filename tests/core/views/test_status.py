import pytest

import rdzv
from rendezvous.core.jobs.registry import JOB_BYTES
from tests.support.world import World


def look(world, view="job", job="job", workers=False, offset=0, limit=1000):
    viewer = world.peer(job)
    found = viewer.send("status", view, workers, offset, limit)
    viewer.bye()
    return found.result


def test_a_job_is_shown_in_each_state(world):
    def state():
        found = look(world)
        return found["state"], found["ranks"]

    assert state() == ("unknown", "")
    first = world.applicant("m0", 2, rank=0)
    world.advance(3)
    assert state() == ("forming", "")
    assert look(world)["joining"].items() >= {"arrived": 1, "size": 2, "seconds": 3, "missing": [[1, 1]]}.items()
    second = world.applicant("m1", 2)
    assert state() == ("running", "..")
    second.abort(reason="why\nnot", detail="more")
    assert state() == ("failing", "..")
    world.advance(1)
    first.rejoin()
    assert state() == ("recovering", "+?")
    assert [each["name"] for each in look(world)["joining"]["absent"]] == ["m1"]
    second.rejoin()
    first.close()
    assert state() == ("running", "+?")
    second.close()
    assert state() == ("finished", "")
    assert [(each["state"], each["cause"] and each["cause"]["text"]) for each in look(world, "history")["items"]] == [
        ("finished", None),
        ("ended", "rank 1 ('m1' on host) aborted: why\nnot"),
    ]


def test_each_rank_has_its_state(world):
    peers = world.group(5, ttl=10, grace=3)
    world.applicant("spare", 5)
    peers[0].barrier("pair", [0, 2])
    world.advance(6)
    for peer in peers[:3]:
        peer.ping()
    peers[4].disconnect()
    found = look(world)
    assert (found["ranks"], found["spares"], found["waited_seconds"]) == ("+?.ss", 1, 6)
    (barrier,) = found["barriers"]
    assert (barrier["title"], barrier["missing"], barrier["seconds"]) == ("barrier 'pair' of ranks 0-1", [[1, 1]], 6)
    page = look(world, "members", offset=3, limit=2)
    assert ([each["state"] for each in page["items"]], page["total"], page["next"]) == (["silent"] * 2, 6, 5)
    assert look(world, "members", offset=5)["items"][0].items() >= {"rank": None, "state": "spare"}.items()
    world.advance(3.5)
    assert look(world)["ranks"] == "???sx"


def test_those_who_trail_half_the_group_are_late(world):
    peers = world.group(4)
    for delays in ([0, 0, 0.1, 2], [0, 0, 1, 1], [0, 9, 0, 0]):
        for peer, delay in zip(peers, delays, strict=True):
            world.advance(delay)
            peer.barrier()
    assert [(each["rank"], each["times"], each["seconds"]) for each in look(world)["late"]] == [(3, 2, 4.1), (2, 1, 1)]


def test_the_workers_barrier_shows_under_their_agents_job(world):
    world.group(1, slots=2)
    workers = [world.applicant(f"w{rank}", 2, workers_of=1) for rank in range(2)]
    workers[0].barrier("loaded")
    found = look(world)
    assert (found["open_barriers"], found["workers"]["ranks"]) == (1, "+?")
    assert look(world, "barriers", workers=True)["items"][0]["absent"][0]["name"] == "w1"


def test_looking_changes_nothing_and_lists_no_job_of_its_own(world):
    for job in "ba":
        world.group(1, job=job)
    rows = dict(world.rows)
    page = look(world, "jobs", job="(no job)", limit=1)
    assert ([each["job"] for each in page["items"]], page["total"], page["next"]) == (["a"], 2, 1)
    look(world, job="a")
    look(world, job="absent")
    assert world.rows == rows


@pytest.mark.parametrize("stage", ["running", "failing", "recovering"])
def test_an_operator_closes_a_job_as_failed(world, stage):
    first, second = world.group(2)
    spare, waiting = world.applicant("spare", 2), first.barrier()
    if stage != "running":
        second.abort(reason="first cause")
        world.advance(1 if stage == "recovering" else 0)
    aborting = world.peer().send("abort_job", "wrong data")
    assert aborting.result is aborting.retry().result is None
    assert waiting.error.reason == ("an operator aborted it: wrong data" if stage == "running" else "first cause")
    world.restart()
    for closed in (spare.joining.error, first.rejoin().error):
        assert (closed.failed, closed.reason) == (True, "an operator aborted it: wrong data")
    with pytest.raises(rdzv.InvalidRequest, match="nothing to abort: job 'job' is failed"):
        _ = world.peer().send("abort_job", "").result


def meet(world, rank, size=3, name="step"):
    return world.peer().send("meet", name, size, rank, f"node{rank}")


def test_a_meeting_opens_when_all_are_there_and_can_be_used_again(world):
    for _ in range(2):
        early = [meet(world, rank) for rank in (0, 2)]
        early[0].peer.connect()
        world.restart()
        assert not any(each.done for each in early)
        assert look(world)["barriers"][0]["missing"] == [[1, 1]]
        last = meet(world, 1)
        world.restart()
        assert [each.retry().result for each in (*early, last)] == [None] * 3
    assert not look(world)["barriers"]


def test_each_who_gives_up_on_a_meeting_hears_who_never_came(world):
    waiting = [meet(world, rank) for rank in (0, 2)]
    assert isinstance(meet(world, 0).error, rdzv.Conflict)
    assert isinstance(meet(world, 1, size=2).error, rdzv.Conflict)
    assert isinstance(meet(world, 3).error, rdzv.InvalidRequest)
    assert [each.cancel().error.missing for each in waiting] == [[1], [1]]
    assert str(meet(world, None).cancel().error).endswith("1 of 3 came; they are on nodeNone")


def test_those_with_no_rank_who_give_up_each_count(world):
    waiting = [meet(world, None, size=5) for _ in range(3)]
    assert "3 of 5 came, of whom 2 gave up" in str([each.cancel() for each in waiting][-1].error)


def test_a_job_that_is_aborted_before_it_forms_keeps_its_outcome(world):
    applicant, operator = world.applicant("m0", 2), world.peer()
    operator.send("abort_job", "stuck")
    for peer in (applicant, operator):
        peer.bye()
    world.advance(world.core.limits.record_seconds - 1)
    assert look(world)["outcome"]["reason"] == "an operator aborted it: stuck"
    world.advance(2)
    assert look(world)["state"] == "unknown"


def test_looking_neither_keeps_a_job_nor_makes_one():
    world = World(idle_job_seconds=10)
    user = world.peer()
    user.on_job("set", "key", b"")
    user.bye()
    world.peer("typo").send("status", "job", False, 0, 1)
    for listed in (["job"], ["job"], []):
        world.advance(4)
        assert [each["job"] for each in look(world, "jobs", job="(no job)")["items"]] == listed
        look(world)
    assert look(world, job="typo")["state"] == "unknown"


def test_a_full_server_still_says_who_has_filled_it():
    world = World(max_total_bytes=JOB_BYTES + 6000)
    world.peer().on_job("set", "key", bytes(5000))
    assert look(world, "jobs", job="(no job)")["items"][0]["bytes"] > 5000


def test_the_last_call_is_given_as_the_reason_for_a_wait(world):
    for name in "abc":
        world.applicant(name, (2, 4))
    joining = look(world)["joining"]
    assert (joining["arrived"], joining["size"], "last call for more ends in 5.0 s" in joining["text"]) == (3, 4, True)
