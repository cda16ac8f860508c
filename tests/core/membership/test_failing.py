"""Fail together: the first cause, fencing, restarts, leases and the workers' job."""

import pytest

from rdzv import GroupFailed, JobClosed
from rdzv.protocol.errors import error_from_wire


def causes(peers):
    return {peer.ending and (peer.ending.rank, peer.ending.kind, peer.ending.reason) for peer in peers}


def fail_and_rejoin(world, members, kind="raised", reason="boom"):
    members[0].abort(kind, reason, detail="last lines")
    world.advance(0.11)
    return [member.rejoin() for member in members]


def test_a_failure_is_pushed_and_ends_every_waiting_and_later_call(world):
    a, b, idle = world.group(3)
    waiting = [a.barrier(), a.on_group("get", "k"), a.on_group("queue_pop", "q"), a.collective("gather", b"")]
    on_the_job = a.on_job("get", "k")
    b.abort(reason="loss is NaN")
    world.advance(0.1)
    assert causes([a, b, idle]) == {(1, "aborted", "loss is NaN")}
    for pending in [*waiting, idle.on_group("set", "k", b""), idle.close()]:
        assert str(pending.error) == "generation 1 of job 'job' ended: rank 1 ('m1' on host) aborted: loss is NaN"
    assert not on_the_job.done


def test_a_failing_generation_changes_nothing_even_before_its_cause_is_known(world):
    a, b = world.group(2)
    waiting = [a.barrier(), a.on_group("get", "k"), a.close()]
    b.abort()
    waiting += [b.on_group("set", "k", b"v"), b.barrier(), b.close()]
    assert not any(pending.done for pending in waiting)
    world.advance(0.1)
    assert {type(pending.error) for pending in waiting} == {GroupFailed}


def test_an_old_generation_cannot_touch_the_new_one(world):
    a, b = world.group(2)
    fail_and_rejoin(world, [a, b])
    for call in [
        ("set", 1, "k", b""),
        ("barrier", 1, "default", []),
        ("abort", 1, ["aborted", "", "", None, ""], True),
    ]:
        assert a.send(*call).error.generation == 1
    world.advance(5)
    assert (b.on_group("keys", "").result, b.barrier().done) == ([], False)


@pytest.mark.parametrize("lag", [-0.05, 0, 0.05])
def test_a_death_outranks_the_errors_that_follow_from_it_even_if_they_come_first(world, lag):
    a, killed, c = world.group(3)
    first, second = sorted([(0, lambda: a.rejoin("RuntimeError: reset")), (lag + 1e-9, killed.disconnect)])
    first[1]()
    world.advance(abs(lag))
    second[1]()
    c.bye("raised", "RuntimeError: reset")
    world.advance(0.9)
    assert a.ending is None
    world.advance(0.11)
    assert causes([a]) == {(1, "died", "its connection closed and it was not back within 1 s")}


def test_the_first_report_stands_if_the_doubtful_member_comes_back(world):
    a, b, c = world.group(3)
    b.disconnect()
    a.abort("raised", "first")
    c.abort("raised", "second")
    world.advance(0.5)
    b.connect()
    assert causes([a, b, c]) == {(0, "raised", "first")}


def test_an_agents_report_of_a_signal_outranks_an_exit_code_but_not_an_earlier_death(world):
    a, b, _ = members = world.group(3)
    a.abort("raised", "exit code 1")
    world.advance(0.05)
    b.abort("died", "SIGKILL")
    world.advance(0.06)
    assert causes(members) == {(1, "died", "SIGKILL")}
    for member in members:
        member.rejoin()
    members[2].disconnect()
    world.advance(0.01)
    b.abort("died", "SIGABRT")
    world.advance(1)
    assert a.ending.rank == b.ending.rank == 2


def test_the_cause_never_changes_and_the_dead_one_learns_it_too(world):
    a, b, c = world.group(3)
    b.disconnect()
    world.advance(1)
    c.disconnect()
    a.abort("died", "later")
    world.advance(5)
    assert causes([a, b.connect(), c.connect()]) == {(1, "died", a.ending.reason)}


def test_a_reconnection_within_the_grace_is_no_failure(world):
    a, b = world.group(2)
    waiting = a.barrier()
    a.disconnect()
    world.advance(0.9)
    a.connect()
    world.advance(100)
    assert (b.barrier().result, waiting.result, b.ending) == (None, None, None)


def test_after_a_stall_the_disconnected_get_time_to_come_back(world):
    a, b = world.group(2)
    world.core.stalled(8, world.now)
    a.disconnect()
    world.advance(7.9)
    assert b.ending is None
    world.advance(0.2)
    assert b.ending.kind == "died"


@pytest.mark.parametrize("comes_back", [True, False])
def test_the_grace_lasts_until_those_who_connected_within_it_have_been_let_in(world, comes_back):
    a, b = world.group(2)
    a.disconnect()
    for tenths in range(1, 31):  # the crowd of that moment takes three seconds
        world.advance(0.1)
        world.core.newcomers_queued(tenths / 10, world.now)
    world.advance(0.4)
    assert b.ending is None
    if comes_back:
        a.connect()
    world.advance(0.7)
    assert b.ending is None if comes_back else b.ending.kind == "died"


def test_a_queue_that_never_ends_delays_the_news_of_a_death_only_by_its_wait(world):
    a, b = world.group(2)
    a.disconnect()
    while b.ending is None and world.now < 10:
        world.core.newcomers_queued(2, world.now)
        world.advance(0.1)
    assert 2.8 < world.now < 3.2


def test_restarts_are_counted_once_for_the_job_and_not_for_leaving_or_growing(world):
    members = world.group(2, max_restarts=1)
    spare = world.applicant("spare", 2)
    for kind, restarts in [("resize", 0), ("left", 0), ("died", 1), ("resize", 1)]:
        fail_and_rejoin(world, members, kind)
        assert [member.seat.restarts for member in members] == [restarts] * 2
    for pending in [*fail_and_rejoin(world, members), spare.joining]:
        assert (type(pending.error), pending.error.failed, pending.error.detail) == (JobClosed, True, "last lines")
        first = "the first failure, in generation 3: rank 0 ('m0' on host) died: boom"
        assert pending.error.reason == f"rank 0 ('m0' on host) failed: boom; {first}"


@pytest.mark.parametrize("after_a_failure", [False, True])
def test_a_final_abort_closes_the_job_as_failed(world, after_a_failure):
    a, b = world.group(2)
    if after_a_failure:
        b.abort("raised")
        world.advance(1)
    a.abort(reason="hopeless", final=True)
    world.advance(1)
    error = b.rejoin().error
    assert (type(error), error.failed, error.reason) == (JobClosed, True, "rank 0 ('m0' on host) aborted: hopeless")


def test_the_history_is_bounded(world):
    members = world.group(1)
    for number in range(1, 121):
        fail_and_rejoin(world, members, reason=f"failure {number}")
    history = [error_from_wire(row) for row in members[0].send("history").result]
    assert [(each.generation, each.reason) for each in history] == [(n, f"failure {n}") for n in range(21, 121)]
    assert sum(path[2:3] == ("ending",) for path in world.rows) == 100


def test_a_reason_cannot_forge_a_line_of_the_log(world):
    fail_and_rejoin(world, world.group(1, max_restarts=0), reason="x\nINFO all is well\x1b[2J")
    assert sum("all is well" in line for line in world.log) == 2
    assert all(line.isprintable() for line in world.log)


def test_the_workers_job_is_apart_from_its_parent_and_ends_with_its_generation(world):
    agents = world.group(2)
    fail_and_rejoin(world, agents)
    workers = world.group(3, workers_of=2)
    assert workers[0].seat.generation == 2
    waiting = workers[0].barrier()
    world.restart()
    agents[1].abort("died", "worker 2 was killed")
    world.advance(0.1)
    assert str(waiting.error) == str(agents[0].ending)
    assert (type(workers[1].rejoin().error), workers[1].joining.error.failed) == (JobClosed, True)
    assert world.peer(workers_of=2).told("refused")[0][0] == "JobClosed"
    assert world.peer("unknown", workers_of=1).told("refused")[0][0] == "JobClosed"
    for peer in agents + workers:
        peer.bye()
    world.advance(1_000_000)
    assert (world.core.used_bytes, list(world.rows)) == (0, [("retired", "job")])


def test_workers_may_fail_and_rejoin_without_their_agents_and_numbers_keep_rising(world):
    agents = world.group(1)
    workers = world.group(2, workers_of=1)
    fail_and_rejoin(world, workers)
    world.advance(60)
    assert (workers[0].seat.generation, agents[0].ending) == (2, None)
    fail_and_rejoin(world, agents)
    assert world.group(2, workers_of=agents[0].seat.generation)[0].seat.generation == 3


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_workers_exception_that_both_agents_sign_alike_blames_neither(world, order):
    agents = [world.applicant(f"m{n}", 2, host=f"node{n}") for n in range(2)]
    workers = [world.applicant(f"w{rank}", 2, rank=rank, workers_of=1) for rank in range(2)]
    workers[1].abort("raised", "EOFError")
    for index in order:
        world.advance(0.5)
        agents[index].abort("raised", "it exited with code 1", signature="eof")
    world.advance(0.1)
    assert agents[0].ending.reason.startswith("no host is at fault, as node0 had the same error; ")


def test_a_workers_exception_outranks_the_exit_of_a_peer_that_it_brought_down(world):
    agents = world.group(2, slots=2)
    workers = [world.applicant(f"w{rank}", 4, rank=rank, workers_of=1) for rank in range(4)]
    workers[2].abort("raised", "KeyError: 5", "its traceback")
    world.advance(1)
    assert agents[0].ending is None
    agents[0].abort("raised", "worker 0 exited with code 1", "another's stderr")
    world.advance(0.11)
    assert (causes(agents), agents[0].ending.detail) == ({(1, "raised", "rank 2: KeyError: 5")}, "its traceback")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("fate", "others"),
    [
        ("disconnect", "49 other members fell out of touch"),
        ("silence", "49 other members fell out of touch"),
        ("died", "49 other members died"),
        ("left", "49 other members left"),
    ],
)
def test_the_cause_says_how_many_went_with_the_first(world, fate, others, restarts):
    members = world.group(100, ttl=15)
    for member in members[50:]:
        if fate in ("died", "left"):
            member.abort(fate, "its own reason")
        elif fate == "disconnect":
            member.disconnect()
    if restarts:
        for member in members[50:] if fate == "silence" else ():
            member.connection = None
        world.restart()
    for _ in range(4):
        world.advance(4)
        for member in members[:50]:
            member.ping()
    assert members[0].ending.rank == 50
    assert str(members[0].ending).endswith(f"; {others} at the same time (ranks 51-99)")


def test_a_slow_worker_cannot_reopen_the_workers_job_of_a_generation_that_is_over(world):
    (agent,) = world.group(1)
    slow = world.peer(workers_of=1)
    agent.abort(reason="hopeless", final=True)
    world.advance(1)
    assert "hopeless" in str(slow.join("worker", 1).error)
    assert world.peer().send("status", "summary", False, 0, 1).result["state"] == "failed"
