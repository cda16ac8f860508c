"""A limit stops neither the work that would free it nor another job's, and its refusal reaches all who wait."""

import msgpack
import pytest

from rdzv.protocol.errors import JobClosed, LimitError
from rdzv.protocol.messages import OPERATOR
from tests.support.world import World


def fill(peer, operation=lambda peer, index: peer.on_job("set", f"filler{index}", b"")):
    for index in range(10_000):
        if isinstance(operation(peer, index).error, LimitError):
            return index
    raise AssertionError("the limit was never reached")


def refusal(peer):
    return peer.told("refused")[0][1]


@pytest.mark.parametrize("protocol", ["native", "TCPStore"])
@pytest.mark.parametrize("skips_own", [False, True])
def test_every_member_can_wait_for_the_key_of_every_other(protocol, skips_own):
    """Waits take room by the square of the size, so a tenth of 4000 gets a hundredth of the default limit."""
    size = 400
    members = World(max_job_bytes=2**30 // 100, keep_rows=False).group(size)
    waiting = []
    for rank, member in enumerate(members):
        keys = [f"address/{other}" for other in range(size) if not (skips_own and other == rank)]
        if protocol == "native":
            waiting.append(member.on_group("wait", keys))
        else:
            waiting.append(member.on_group("tcpstore", "wait", [key.encode() for key in keys], [], 0))
    assert not any(pending.done for pending in waiting)
    for rank, member in enumerate(members):
        member.on_group("set", f"address/{rank}", b"1")
    assert [pending.error for pending in waiting if pending.done] == [None] * size


@pytest.mark.parametrize("limit", ["max_job_bytes", "max_total_bytes"])
def test_waits_that_fill_a_limit_do_not_stop_the_write_that_ends_them(limit):
    peer = World(**{limit: 50_000}).peer()
    assert fill(peer, lambda peer, index: peer.on_job("get", "key")) > 20
    assert peer.on_job("set", "key", b"1", lane=1000).result is None
    assert not peer.waiting


@pytest.mark.parametrize("filler", ["job", "other"])
def test_a_running_job_coordinates_on_a_full_server(filler):
    world = World(max_total_bytes=100_000)
    a, b = world.group(2)
    fill(world.peer(filler))
    for _ in range(2):
        assert [a.barrier(), b.barrier()][0].result is None
        assert [a.collective("all_gather", b"a"), b.collective("all_gather", b"b")][0].result == [b"a", b"b"]
        assert [b.on_group("get", "address"), a.on_group("set", "address", bytes(200))][0].result == bytes(200)
        assert a.on_group("pmi", 0, 0, b"cmd=put key=k value=v", lane=17).result
        assert [a.on_group("check", [], lane=lane).result for lane in range(40)] == [True] * 40
        assert world.applicant("worker", 1, workers_of=a.seat.generation).seat.rank == 0
        assert "--max-total-bytes" in str(a.on_group("set", "bulk", bytes(100_000)).error)
        a.rejoin(), b.rejoin()
        world.advance(1)
    assert [a.close(), b.close()][0].result is None


def test_an_abort_frees_the_keys_of_an_idle_job():
    world = World(max_total_bytes=100_000)
    fill(hog := world.peer("hog"))
    hog.bye()
    assert "--max-total-bytes" in refusal(world.peer())
    assert world.peer("typo", address=OPERATOR).send("status", "job", False, 0, 1).result["state"] == "unknown"
    assert world.peer("hog", address=OPERATOR).send("abort_job", "").result is None
    assert world.peer().on_job("set", "key", bytes(50_000)).result is None


@pytest.mark.parametrize("limit", [{"max_sessions": 3}, {"max_job_sessions": 3}, {"descriptors": 64 + 3}])
def test_an_operator_gets_into_a_full_server_and_can_drop_a_job(limit):
    world = World(**limit)
    (member,) = world.group(1)
    bystander, away = world.peer(), world.peer()
    assert world.peer().told("refused")
    away.disconnect()
    operator = world.peer(address=OPERATOR)
    assert operator.send("status", "summary", False, 0, 1).result["sessions"] == 4
    assert operator.send("drop_job", "too greedy").result is None
    assert member.ending.reason == "an operator aborted it: too greedy"
    assert refusal(bystander) == "job 'job' failed: an operator dropped it: too greedy"
    assert away.connect().told("refused")[0][0] == "StateLost"
    assert len(world.group(3)) == 3  # the operator, who is still there, takes nobody's place


def test_only_a_few_operators_get_past_the_limit():
    world = World(max_sessions=1)
    assert [bool(world.peer(address=OPERATOR).told("welcome")) for _ in range(18)] == [True] * 17 + [False]


def test_a_running_job_replaces_a_member_when_others_have_taken_all_sessions():
    world = World(max_sessions=16)
    a, b = world.group(2)
    while world.peer("hog").told("welcome"):
        pass
    b.disconnect()
    world.advance(2)
    a.rejoin()
    assert world.applicant("replacement", 2).seat.generation == 2


@pytest.mark.parametrize("limit", ["max_job_sessions", "max_sessions", "max_job_members", "max_job_workers"])
def test_a_job_that_could_never_form_is_refused_at_once_and_one_of_exactly_the_limit_is_not(limit):
    world = World(**{limit: 4})
    peer = world.applicant("m", 5)
    assert f"--{limit.replace('_', '-')}" in str(peer.joining.error)
    if limit != "max_job_workers":
        assert f"--{limit.replace('_', '-')}" in str(peer.send("meet", "staged", 5, None, "host").error)
    peer.bye()
    assert len(world.group(4)) == 4


def test_those_who_wait_for_a_newcomer_hear_that_it_was_refused():
    world = World(max_job_sessions=4)
    meeting = world.peer().send("meet", "staged", 2, None, "host")
    applicants = [world.applicant(f"m{index}", 4) for index in range(4)]
    assert "--max-job-sessions" in refusal(applicants.pop())
    for pending in [meeting, *(applicant.joining for applicant in applicants)]:
        assert (type(pending.error), "--max-job-sessions" in str(pending.error)) == (LimitError, True)


def test_a_refused_newcomer_costs_nothing_to_those_who_can_do_without_it():
    world = World(max_job_sessions=2)
    applicants = [world.applicant(f"m{index}", (2, 4)) for index in range(3)]
    world.advance(5)
    assert world.peer().told("refused")
    assert [applicant.seat and applicant.seat.size for applicant in applicants] == [2, 2, None]


def test_the_workers_of_a_job_are_limited(world):
    assert "2097152 (--max-job-workers)" in str(world.applicant("m", 1, slots=2**31 - 1).joining.error)
    (member,) = world.group(1, slots=2**21)
    timeout = member.on_group("pmi", 5, 0, b"cmd=barrier_in").cancel().error
    assert str(timeout).endswith("missing workers: 0-4, 6-2097151")


def test_too_many_workers_are_refused_to_all_of_a_forming_job_but_only_to_the_newcomer_of_a_running_one():
    world = World(max_job_workers=10)
    applicants = [world.applicant(f"m{index}", 3, slots=4, job="forming") for index in range(3)]
    assert all("--max-job-workers" in str(applicant.joining.error) for applicant in applicants)
    a, b = world.group(2, (2, 3), slots=4)
    assert "--max-job-workers" in str(world.applicant("newcomer", (2, 3), slots=4).joining.error)
    assert [a.barrier(), b.barrier()][0].result is None


def test_a_spare_that_would_bring_too_many_workers_is_caught_at_the_seal():
    world = World(max_job_workers=10)
    a, b = world.group(2, slots=4)
    spare = world.applicant("spare", 2, slots=7)
    a.rejoin(), b.rejoin()
    world.advance(1)
    assert (a.seat.generation, spare.joining.done) == (2, False)
    b.bye()
    a.rejoin()
    world.advance(1)
    assert all("workers is 11, past" in str(peer.joining.error) for peer in (a, spare))


@pytest.mark.parametrize(("limit", "value"), [("max_value_bytes", 3000), ("max_job_bytes", 50_000)])
def test_a_broadcast_that_is_too_large_is_refused_to_all_and_they_can_try_another(limit, value):
    world = World(**{limit: value})
    root, early, late = world.group(3)
    refused = [early.collective("broadcast"), root.collective("broadcast", bytes(value + 1))]
    assert all(pending.done for pending in refused)
    world.restart()
    for pending in [*refused, late.collective("broadcast")]:
        assert type(pending.error) is LimitError
        assert str(pending.error).startswith("broadcast(src=0) was refused on rank 0: ")
        assert limit.replace("_", "-") in str(pending.error)
    again = [early.collective("broadcast"), late.collective("broadcast"), root.collective("broadcast", b"smaller")]
    assert [pending.result for pending in again] == [b"smaller"] * 3


@pytest.mark.parametrize("limit", [20, 200, 3000, 70_000])
@pytest.mark.parametrize("unit", [b"x", "x"])
def test_a_value_of_exactly_the_limit_is_accepted(limit, unit):
    (member,) = World(max_value_bytes=limit).group(1)
    assert member.collective("broadcast", msgpack.packb(unit * limit)).error is None
    assert type(member.collective("broadcast", msgpack.packb(unit * (limit + 1))).error) is LimitError
    assert member.on_job("set", "key", bytes(limit - 1)).error is None
    assert member.on_job("append", "key", b"x").error is None
    assert type(member.on_job("append", "key", b"x").error) is LimitError


@pytest.mark.parametrize("state", ["unknown", "forming", "recovering"])
def test_those_who_wait_for_the_member_list_hear_of_an_abort(world, state):
    if state == "forming":
        world.applicant("m", 2)
    elif state == "recovering":
        world.group(2)[0].abort()
        world.advance(1)
    waiting = world.peer().send("members", 0)
    assert world.peer().send("abort_job", "wrong data").result is None
    world.restart()
    for error in (waiting.error, waiting.retry().error):
        assert (type(error), error.reason) == (JobClosed, "an operator aborted it: wrong data")


def test_a_drop_frees_the_rows_that_are_kept_aside(world):
    world.group(1)
    world.rows["job", "job"] = ["a row of another shape"]
    world.restart()
    operator = world.peer(address=OPERATOR)
    assert operator.send("drop_job", "").result is None
    assert not [path for path in world.rows if path[0] == "aside"]
    assert "nothing to drop" in str(operator.send("drop_job", "").error)
