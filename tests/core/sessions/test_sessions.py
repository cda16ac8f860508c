import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdzv import InvalidRequest, LimitError
from rdzv.protocol.operations import OPERATIONS, fault_in, signature
from rendezvous.core.sessions.access import session_id
from tests.support.world import World


def refusal(peer):
    assert peer.connection is None
    return tuple(peer.told("refused")[0][:2])


@pytest.mark.parametrize(
    ("write", "result", "read", "state"),
    [
        (("add", "k", 1), 2, ("get", "k"), b"2"),
        (("append", "k", b"x"), None, ("get", "k"), b"1x"),
        (("compare_set", "k", b"1", b"2"), [True, None], ("get", "k"), b"2"),
        (("delete", "k"), True, ("check", ["k"]), False),
        (("queue_push", "q", b"c"), None, ("queue_len", "q"), 3),
        (("queue_pop", "q"), b"a", ("queue_len", "q"), 1),
    ],
)
def test_a_retry_over_a_new_connection_takes_effect_once(world, write, result, read, state):
    peer = world.peer()
    for step in [("set", "k", b"1"), ("queue_push", "q", b"a"), ("queue_push", "q", b"b")]:
        peer.on_job(*step)
    pending = peer.on_job(*write)
    peer.connect()
    assert pending.retry().result == result
    assert peer.on_job(*read).result == state


def test_a_retried_set_does_not_undo_a_later_one(world):
    pending = world.peer().on_job("set", "k", b"old")
    world.peer().on_job("set", "k", b"new")
    pending.retry()
    assert world.peer().on_job("get", "k").result == b"new"


def test_a_request_that_its_lane_has_passed_is_ignored(world):
    peer = world.peer()
    old = peer.on_job("add", "n", 1)
    peer.on_job("get", "n")
    assert not old.retry().done
    assert peer.on_job("get", "n").result == b"1"


def test_the_record_stays_small_beside_a_call_that_waits_for_ever(world):
    peer = world.peer()
    peer.on_job("get", "never")
    for _ in range(500):
        peer.on_job("add", "n", 1)
    assert len(world.core.sessions[session_id(peer.session)].lanes) == 2
    assert len(world.rows) == 4  # the job, the key, the session and one reply


def test_a_new_connection_replaces_the_old_and_a_late_one_does_not(world):
    peer = world.peer()
    first = peer.connection
    second = peer.connect().connection
    peer.attempt -= 1
    third = peer.connect().connection
    assert [world.core.greeted(first), world.core.greeted(second), third] == [False, True, None]


def test_a_session_that_was_forgotten_is_told_so(world):
    peer = world.peer()
    peer.disconnect()
    world.advance(601)
    assert (world.core.sessions, world.core.used_bytes) == ({}, 0)
    assert refusal(peer.connect())[0] == "StateLost"


def test_a_session_cannot_move_to_another_job(world):
    peer = world.peer()
    peer.job = "other"
    assert refusal(peer.connect())[0] == "AuthError"


def test_any_request_renews_the_lease(world):
    busy, idle = world.peer(ttl=15), world.peer(ttl=15)
    for _ in range(5):
        world.advance(10)
        busy.on_job("check", [])
    assert (bool(busy.connection), bool(idle.connection)) == (True, False)


def test_a_job_with_no_session_is_dropped_after_a_day(world):
    peer = world.peer()
    peer.on_job("set", "k", b"v")
    peer.bye()
    world.advance(24 * 3600 - 1)
    assert "job" in world.core.jobs.by_name
    world.advance(2)
    assert (world.core.jobs.by_name, world.rows, world.core.used_bytes) == ({}, {}, 0)


def test_a_connection_that_never_greets_is_dropped(world):
    world.core.connected(77, world.now)
    world.core.tick(9.9)
    assert not world.core.take_batch().hang_ups
    world.core.tick(10)
    assert world.core.take_batch().hang_ups == [(77, "no greeting came")]


@pytest.mark.parametrize(("token", "told"), [(None, "asks for a token"), ("wröng", "has another token")])
def test_a_token_is_checked_before_anything_is_made(token, told):
    world = World(token="secret")
    kind, message = refusal(world.peer(token=token))
    assert (kind, told in message, world.rows) == ("AuthError", True, {})
    assert world.peer(token="secret").on_job("check", []).result


def test_limits_on_sessions_and_members():
    world = World(max_sessions=1, max_job_members=8)
    error = world.peer().join("m", 9).error
    assert (type(error), "--max-job-members" in str(error)) == (LimitError, True)
    assert "--max-sessions" in refusal(world.peer())[1]


@pytest.mark.parametrize(
    "call", [("nope",), ("get", 0), ("get", 0, b"k"), ("get", True, "k"), ("check", 0, [1]), ("set", 0, "k", "v")]
)
def test_a_malformed_request_costs_only_itself(world, call):
    peer = world.peer()
    assert isinstance(peer.send(*call).error, InvalidRequest)
    assert peer.on_job("add", "n", 1).result == 1


scalars = st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text(max_size=2) | st.binary(max_size=2)
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
by_type = {
    int: st.integers(-1, 3),
    float: st.floats(),
    bool: st.booleans(),
    bytes: st.binary(max_size=2),
    str: st.sampled_from(["a", "b", "", "died", "broadcast", "scatter", "gather"]),
    list: st.lists(st.integers(-1, 3), max_size=4) | st.lists(st.binary(max_size=2), max_size=3) | anything,
    type(None): st.none(),
}
nearly_right = st.one_of(
    st.tuples(
        st.integers(0, 9),
        st.integers(0, 2),
        st.just(name),
        st.tuples(*(st.one_of(by_type[each] for each in rule.types) for rule in rules.values())),
    )
    for name, rules in OPERATIONS.items()
)


def keeps(rule, value):
    if value is None or type(value) not in rule.types:
        return type(value) in rule.types
    size = value if isinstance(value, int | float) else len(value)
    return rule.bounds[0] <= size <= rule.bounds[1] and (rule.condition is None or rule.condition(value))


@given(nearly_right)
def test_arguments_have_a_fault_unless_they_keep_all_rules(message):
    *_, name, arguments = message
    keeps_all = all(keeps(rule, value) for rule, value in zip(OPERATIONS[name].values(), arguments, strict=True))
    assert signature(name)(arguments) == keeps_all
    assert keeps_all or re.search(r" must be |^\w+ takes ", str(fault_in(name, arguments)))
    assert not signature(name)([*arguments, None])
    assert " takes " in str(fault_in(name, [*arguments, None]))


def test_an_unknown_operation_is_refused(world):
    assert "there is no operation" in str(world.peer().send("import os").error)


@given(st.lists(nearly_right | anything, max_size=25))
def test_no_message_breaks_the_core_or_another_job(messages):
    world = World()
    hostile, _ = world.group(2)
    a, b = world.group(2, job="other")
    waiting = a.barrier()
    for message in messages:
        (hostile if hostile.connection else hostile.connect()).transmit(message)
    world.advance(100)
    assert (b.barrier().result, waiting.result) == (None, None)


def test_lanes_count_towards_the_jobs_memory():
    world = World(max_job_bytes=10_000)
    peer = world.peer()
    errors = [peer.on_job("queue_len", "q", lane=lane).error for lane in range(100)]
    assert (errors[20], type(errors[-1])) == (None, LimitError)
    assert peer.on_job("queue_len", "q", lane=0).result == 0
    peer.bye()
    assert world.core.used_bytes == 0
