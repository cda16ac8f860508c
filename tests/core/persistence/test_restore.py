"""The core's changes are all that a successor needs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rendezvous.core.jobs.registry import JOB_BYTES
from tests.support.world import World

SIZE = 3
LARGE = bytes(500)

ACTIONS = {
    "add": lambda m: m.on_job("add", "n", 1),
    "set": lambda m: m.on_group("set", "k", LARGE),
    "get": lambda m: m.on_group("get", "k"),
    "delete": lambda m: m.on_group("delete", "k"),
    "push": lambda m: m.on_job("queue_push", "q", LARGE + b"%d" % m.last_id),
    "pop": lambda m: m.on_job("queue_pop", "q").cancel(),
    "barrier": lambda m: m.barrier(),
    "pair": lambda m: m.barrier("pair", [0, 2]),
    "all_gather": lambda m: m.collective("all_gather", LARGE),
    "gather": lambda m: m.collective("gather", b"small"),
    "members": lambda m: m.on_group("members"),
    "close": lambda m: m.close(),
    "abort": lambda m: m.abort(reason="because"),
    "rejoin": lambda m: m.rejoin() if m.joining.done else m.joining,
    "final": lambda m: m.abort(final=True),
    "history": lambda m: m.send("history"),
    "leave": lambda m: m.bye("left"),
}
weighted = [*ACTIONS, *["barrier", "all_gather", "rejoin", "push"] * 3]
steps = st.tuples(st.sets(st.integers(0, SIZE - 1), min_size=1), st.sampled_from(weighted), st.booleans())


def play(script, restarts, keep_rows=True):
    world = World(keep_rows=keep_rows)
    members = world.group(SIZE, (2, SIZE))
    pendings = []
    for indexes, action, restart in script:
        latest = [ACTIONS[action](members[index]) for index in sorted(indexes)]
        if restart and restarts:
            world.restart()
            if action in ("add", "push", "barrier", "all_gather"):
                for pending in latest:
                    pending.retry()
        world.advance(0.2)
        pendings += filter(None, latest)
    return [(pending.done, pending.payload) for pending in pendings], world.core.used_bytes


@given(st.lists(steps, max_size=15))
def test_a_core_that_keeps_no_rows_gives_the_same_answers(script):
    assert play(script, restarts=False, keep_rows=False) == play(script, restarts=False)


@settings(max_examples=300)
@given(st.lists(steps, max_size=25))
def test_a_restored_core_gives_the_same_answers(script):
    assert play(script, restarts=True) == play(script, restarts=False)


def test_members_get_a_fresh_lease_from_a_restored_core(world):
    a, b = world.group(2, ttl=15)
    waiting = a.barrier()
    b.disconnect()
    world.restart()
    world.advance(14)
    b.connect()
    assert (b.barrier().result, waiting.result) == (None, None)


def test_reads_and_heartbeats_change_nothing(world):
    (member,) = world.group(1)
    member.on_job("check", [])
    for message in ([0, 0, "ping", []], [50, 0, "get", [0, "k"]], [51, 1, "members", [1]]):
        world.core.receive(member.connection, message, world.now)
    assert world.core.take_batch().changes == []


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_connection_that_was_given_up_changes_nothing_when_it_arrives_after_all(world, says_goodbye):
    peer = world.peer().connect()
    add = peer.on_job("add", "n", 1)
    peer.on_job("get", "n")
    if says_goodbye:
        peer.bye()
    world.peers.clear()  # none of them comes back by itself
    world.restart()
    peer.attempt = 0
    peer.connect().transmit(add.message)
    world.peers.append(peer)
    assert world.peer().on_job("get", "n").result == b"1"
    world.advance(700)
    assert not [path for path in world.rows if path[0] == "farewell"]


@pytest.mark.parametrize(("ttl", "lease"), [(1, 15), (60, 60), (math.inf, 75)])
def test_a_fresh_lease_is_the_ttl_within_bounds(world, ttl, lease):
    gone = world.applicant("gone", 2, ttl=ttl)
    staying = world.applicant("staying", 2)
    gone.disconnect()
    world.restart()
    world.advance(lease - 0.1)
    staying.ping()
    assert staying.ending is None
    world.advance(0.2)
    assert staying.ending.reason == f"the server was restarted and it was not back within {lease} s"


def test_a_workers_exception_reaches_its_agents_through_a_restart(world):
    (agent,) = world.group(1)
    world.applicant("worker", 1, workers_of=1).abort("raised", "bad batch")
    world.advance(0.2)
    world.restart()
    world.advance(3)
    assert agent.ending.reason == "rank 0: bad batch"


def test_a_barrier_that_a_departed_member_had_reached_survives_two_restarts(world):
    a, b = world.group(2)
    a.barrier().cancel()
    a.close().cancel()
    a.bye()
    world.restart()
    assert b.barrier().result is None
    assert not [path for path in world.rows if a.session in path]
    world.restart()
    assert b.close().result is None


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_starts_afresh_if_only_a_spare_was_left_and_is_not_back(world, size):
    members, spare = world.group(2), world.applicant("spare", 2)
    for member in members:
        member.bye("raised")
    spare.connection = None
    world.restart()
    assert [(member.seat.generation, member.seat.restarts) for member in world.group(size)] == [(2, 0)] * size


@pytest.mark.parametrize(
    "damage",
    [
        lambda rows: rows.update({("job", "job"): ["a row of another shape"]}),
        lambda rows: rows.pop(("job", "job", "generation", "member", 0)),
        lambda rows: rows.update({("job", "job", "child", 1, "generation"): [1]}),
    ],
)
def test_a_job_that_cannot_be_restored_is_kept_aside_and_the_others_are_served(world, damage):
    (other,) = world.group(1, job="other")
    world.peer("other")
    held_by_the_other = world.core.used_bytes
    a, b = world.group(2, ttl=15)
    world.applicant("worker", 2, workers_of=1)
    a.on_job("set", "key", LARGE)
    a.abort()
    damage(world.rows)
    rows = {path[2:]: row for path, row in world.rows.items() if path[:2] == ("job", "job")}
    world.restart()
    assert world.log[-1].startswith("job 'job': its stored rows could not be restored, and are kept aside (")
    assert (b.told("refused")[0][0], other.barrier().result) == ("StateLost", None)
    assert "kept aside" in world.peer().send("status", "job", False, 0, 1).result["outcome"]["reason"]
    assert world.core.used_bytes == held_by_the_other + JOB_BYTES

    world.advance(100)
    world.restart()
    assert "job 'job' that could not be restored are kept aside" in world.log[-1]
    assert {path[3:]: row for path, row in world.rows.items() if path[:3] == ("aside", "job", 0)} == rows
    assert world.group(1)[0].seat.generation == 2
