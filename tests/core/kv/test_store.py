import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdzv import InvalidRequest, LimitError, Timeout
from rendezvous.core.jobs.registry import JOB_BYTES
from tests.support.world import World

keys = st.sampled_from(["a", "b", "c"])
values = st.sampled_from([b"", b"1", b"-7", b"x"])
operations = st.one_of(
    st.tuples(st.sampled_from(["set", "append", "queue_push"]), keys, values),
    st.tuples(st.sampled_from(["get", "delete", "queue_pop", "queue_len"]), keys),
    st.tuples(st.just("add"), keys, st.integers(-5, 5)),
    st.tuples(st.just("compare_set"), keys, st.none() | values, values),
    st.tuples(st.sampled_from(["check", "multi_get"]), st.lists(keys, max_size=3)),
    st.tuples(st.just("keys"), st.just("")),
)


def model(held, queues, operation, key, *rest):
    """What a dict would answer. A KeyError or IndexError is a call that waits."""
    match operation:
        case "set":
            held[key] = rest[0]
        case "append":
            held[key] = held.get(key, b"") + rest[0]
        case "queue_push":
            queues.setdefault(key, []).append(rest[0])
        case "add":
            held[key] = b"%d" % (int(held.get(key, b"0")) + rest[0])
            return int(held[key])
        case "compare_set" if held.get(key) == rest[0]:
            held[key] = rest[1]
            return [True, None]
        case "compare_set":
            return [False, held.get(key)]
        case "get":
            return held[key]
        case "delete":
            return held.pop(key, None) is not None
        case "queue_pop":
            return queues[key].pop(0)
        case "queue_len":
            return len(queues.get(key, ()))
        case "check":
            return all(each in held for each in key)
        case "multi_get":
            return [held[each] for each in key]
        case "keys":
            return sorted(held)
    return None


@given(st.lists(operations, max_size=40))
def test_the_store_agrees_with_a_dict(script):
    peer, held, queues = World().peer(), {}, {}
    for step in script:
        pending = peer.on_job(*step)
        try:
            expected = model(held, queues, *step)
        except LookupError:
            assert not pending.done
            assert isinstance(pending.cancel().error, Timeout)
        except ValueError:
            assert isinstance(pending.error, InvalidRequest)
        else:
            assert pending.result == expected


@pytest.mark.parametrize(
    "write",
    [
        ("set", "k", b"5"),
        ("add", "k", 5),
        ("append", "k", b"5"),
        ("compare_set", "k", None, b"5"),
        ("multi_set", ["k"], [b"5"]),
    ],
)
def test_every_write_wakes_a_get(world, write):
    waiting = world.peer().on_job("get", "k")
    world.peer().on_job(*write)
    assert waiting.result == b"5"


def test_a_failed_compare_set_wakes_nobody(world):
    waiting = world.peer().on_job("get", "k")
    assert world.peer().on_job("compare_set", "k", b"", b"new").result == [False, None]
    assert not waiting.done


def test_multi_get_sees_all_keys_at_one_instant(world):
    writer = world.peer()
    waiting = world.peer().on_job("multi_get", ["a", "b"])
    writer.on_job("set", "a", b"old")
    writer.on_job("delete", "a")
    writer.on_job("set", "b", b"2")
    assert not waiting.done
    writer.on_job("multi_set", ["a", "b"], [b"new", b"3"])
    assert waiting.result == [b"new", b"3"]


def test_a_push_serves_the_longest_waiting_pop_that_still_listens(world):
    gone, first, second = (world.peer().on_job("queue_pop", "q") for _ in range(3))
    gone.peer.disconnect()
    world.peer().on_job("queue_push", "q", b"item")
    assert (first.result, second.done) == (b"item", False)


def test_a_timeout_names_the_missing_keys_and_leaves_nothing_behind(world):
    peer = world.peer()
    peer.on_job("set", "here", b"")
    before = world.core.used_bytes
    error = peer.on_job("wait", ["here", "not\nhere", "nor here"]).cancel().error
    assert str(error) == r"timed out waiting for keys 'not\nhere', 'nor here'"
    assert world.core.used_bytes == before


def test_a_counter_does_not_wrap(world):
    peer = world.peer()
    peer.on_job("add", "n", 2**63 - 1)
    assert isinstance(peer.on_job("add", "n", 1).error, LimitError)
    assert peer.on_job("get", "n").result == b"%d" % (2**63 - 1)


def test_jobs_and_generations_share_no_keys(world):
    (member,) = world.group(1)
    member.on_job("set", "k", b"job")
    member.on_group("set", "k", b"generation")
    assert world.peer("other").on_job("check", ["k"]).result is False
    assert world.peer().on_job("get", "k").result == b"job"
    assert isinstance(world.peer().send("get", member.seat.generation, "k").error, InvalidRequest)


@pytest.mark.parametrize(
    ("limit", "call"),
    [
        ({"max_key_bytes": 8}, ("set", "ééééé", b"")),
        ({"max_key_bytes": 8}, ("wait", ["k", "123456789"])),
        ({"max_value_bytes": 3000}, ("set", "k", bytes(3001))),
        ({"max_value_bytes": 3000}, ("append", "k", b"x")),
        ({"max_value_bytes": 3000}, ("queue_push", "k", bytes(3001))),
        ({"max_request_keys": 2}, ("check", ["a", "b", "c"])),
        ({"max_frame_bytes": 4096}, ("multi_get", ["k", "k"])),
        ({"max_job_bytes": 4000}, ("multi_set", ["k", "more"], [b"changed", bytes(4000)])),
        ({"max_job_bytes": 4000}, ("get", "x" * 4000)),
        ({"max_total_bytes": JOB_BYTES + 4000}, ("queue_push", "q", bytes(4000))),
    ],
)
def test_past_a_limit_the_error_names_it_and_nothing_changes(limit, call):
    world = World(**limit)
    peer = world.peer()
    peer.on_job("set", "k", bytes(3000))
    before = world.core.used_bytes
    error = peer.on_job(*call).error
    assert isinstance(error, LimitError)
    assert "--" + next(iter(limit)).replace("_", "-") in str(error)
    assert (peer.on_job("get", "k").result, world.core.used_bytes) == (bytes(3000), before)


def test_a_full_job_affects_no_other_and_can_be_emptied():
    world = World(max_job_bytes=4000)
    world.peer().on_job("set", "k", bytes(3700))
    assert isinstance(world.peer().on_job("set", "more", bytes(500)).error, LimitError)
    assert world.peer("other").on_job("set", "more", bytes(500)).error is None
    assert world.peer().on_job("delete", "k").result
    assert world.peer().on_job("set", "more", bytes(500)).error is None


def test_many_writes_in_one_batch_hold_one_copy_of_the_value(world):
    peer = world.peer()
    for number in range(100):
        world.core.receive(peer.connection, [10 + number, 0, "set", [0, "k", b"%d" % number]], world.now)
    versions = [row for path, row in world.core.take_batch().changes if path[-1] == "k"]
    assert [row for row in versions if row] == [versions[-1]] == [(b"99",)]
