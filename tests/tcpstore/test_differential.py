"""The stock client gives the same operations to the stock server and to ours."""

from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tcpstore import (
    ADD,
    BARRIER,
    COMPARE_SET,
    GREETING,
    QUEUE_POP,
    QUEUE_PUSH,
    SET,
    WAIT,
    RawClient,
    stock_client,
    stock_server,
)
from tests.support.versions import LIBUV_ON_A_SOCKET, torch_lacks
from tests.support.waiting import PATIENCE

BRIEF, LONG = timedelta(milliseconds=1), timedelta(seconds=PATIENCE)

keys = st.sampled_from(["a", "b", "", "é/"])
key_lists = st.lists(keys, max_size=3)
values = st.sampled_from(
    [
        b"",
        b"0",
        b"7",
        b"-3",
        b"12abc",
        b" +7",
        b"1.9",
        b"abc",
        b"\xff\0",
        b"0" * 30 + b"5",
        b"9" * 19,
        b"%d" % (2**63 - 1),
    ]
)
operations = st.one_of(
    st.tuples(st.sampled_from(["set", "append", "queue_push"]), keys, values),
    st.tuples(st.sampled_from(["get", "delete_key", "queue_pop", "queue_len"]), keys),
    st.tuples(st.just("add"), keys, st.sampled_from([0, 1, -2, 2**63 - 1])),
    st.tuples(st.just("compare_set"), keys, values, values),
    st.tuples(st.sampled_from(["check", "wait", "multi_get"]), key_lists),
    st.lists(st.tuples(keys, values), max_size=3).map(
        lambda pairs: ("multi_set", [k for k, _ in pairs], [v for _, v in pairs])
    ),
    st.tuples(st.sampled_from(["num_keys", "list_keys"])),
    st.tuples(st.just("barrier"), keys, st.integers(1, 3)),
).filter(lambda operation: not torch_lacks(f"Store.{operation[0]}"))


def perform(store, name, *arguments):
    """Calls that would wait get a brief timeout, and those that would not a long one, so no result is a race."""
    if name in ("get", "wait", "multi_get"):
        wanted = [arguments[0]] if name == "get" else arguments[0]
        if not store.check(wanted):
            return store.wait(wanted, BRIEF)
    if name == "barrier":
        key, size = arguments
        count = store.add(key, 0) if key in store.list_keys() else 0
        return store.barrier(key, size, LONG if size <= count + 1 < 2**63 else BRIEF)
    if name == "queue_pop":
        return store.queue_pop(*arguments, block=store.queue_len(*arguments) > 0)
    result = getattr(store, name)(*arguments)
    return sorted(result) if name == "list_keys" else result


def results(port, script):
    store, told = stock_client(port), []
    listing = "num_keys" if torch_lacks("Store.list_keys") else "list_keys"
    for operation in [*script, (listing,), *(("get", key) for key in "ab")]:
        try:
            told.append(perform(store, *operation))
        except RuntimeError as error:
            told.append(type(error))
            if isinstance(error, dist.DistNetworkError):
                store = stock_client(port)
    return told


@settings(max_examples=100)
@given(st.lists(operations, min_size=5, max_size=30))
def test_the_results_agree(our_port, script):
    stock = stock_server()
    with our_port() as port:
        assert results(port, script) == results(stock.port, script)


def a_wait_on_a_key_that_came_and_went(one, other):
    one.send(WAIT, [b"a", b"b", b"a"])
    one.heard()
    other.send(SET, b"b", b"")
    other.socket.sendall(b"\x08" + (1).to_bytes(8, "little") + b"b")
    other.send(SET, b"a", b"")
    other.heard()
    return one.heard()


def one_push_for_two_waiters(one, other):
    for client in (one, other):
        client.send(WAIT, [b"q"])
        client.heard()
    other.send(QUEUE_PUSH, b"q", b"item")
    return other.heard() + one.heard()


def a_barrier_counts_one_who_has_gone(one, other):
    one.send(BARRIER, b"b", 2)
    one.heard()
    one.socket.close()
    other.send(BARRIER, b"b", 2)
    return other.heard()


def two_waits_on_one_connection(one, other):
    one.send(WAIT, [b"a"])
    one.send(WAIT, [b"b"])
    one.heard()
    other.send(SET, b"a", b"")
    other.send(SET, b"b", b"")
    other.heard()
    return one.heard()


def a_push_after_a_served_queue_waiter_waits_for_something_else(one, other):
    one.send(WAIT, [b"q"])
    one.heard()
    other.send(QUEUE_PUSH, b"q", b"1")
    other.heard()
    one.send(QUEUE_POP, b"q")
    one.send(WAIT, [b"unrelated"])
    one.heard()
    other.send(QUEUE_PUSH, b"q", b"2")
    other.heard()
    return one.heard()


def story_of(parked, arriving):
    """One client sends `parked`, and then another sends `arriving`."""

    def story(one, other):
        one.send(*parked)
        one.heard()
        other.send(*arriving)
        other.heard()
        return one.heard()

    return story


# What the waiting client has been told, by the stock server and by ours. core/compat/tcpstore.py says why.
@pytest.mark.parametrize(
    ("story", "theirs", "ours"),
    [
        (a_wait_on_a_key_that_came_and_went, b"\0", b"\0"),
        (one_push_for_two_waiters, b"\0", b"\0"),
        (a_barrier_counts_one_who_has_gone, b"\0", b"\0"),
        (story_of((WAIT, [b"k"]), (COMPARE_SET, b"k", b"x", b"y")), b"\0", b""),
        (story_of((BARRIER, b"b", 2), (ADD, b"b", 0)), b"\0", b""),
        (story_of((BARRIER, b"b", 2), (SET, b"b", b"1")), b"\0", b""),
        (story_of((WAIT, [b"b"]), (BARRIER, b"b", 2)), b"", b"\0"),
        (story_of((BARRIER, b"b", 3), (BARRIER, b"b", 2)), b"\0", b""),
        (story_of((BARRIER, b"b", 2), (BARRIER, b"b", 3)), b"", b"\0"),
        (two_waits_on_one_connection, b"\0", b"\0\0"),
        (a_push_after_a_served_queue_waiter_waits_for_something_else, b"\0", b""),
    ],
)
@pytest.mark.needs_torch("Store.barrier")
def test_waiters(port, story, theirs, ours):
    def told(port):
        with RawClient(port) as one, RawClient(port) as other:
            return story(one, other)

    stock = stock_server()
    assert (told(stock.port), told(port)) == (theirs, ours)


def test_a_greeting_may_be_split_but_not_skipped(port):
    with RawClient(port, GREETING[:2]) as split, RawClient(port, b"") as rude:
        rude.send(SET, b"k", b"v")
        assert rude.read(1) == b""
        split.socket.sendall(GREETING[2:])
        assert split.heard() == b""


@pytest.mark.needs_torch(LIBUV_ON_A_SOCKET)
def test_a_value_may_be_twice_as_large(port):
    stock, value = stock_server(), bytes(2**23 + 1)
    with pytest.raises(dist.DistNetworkError):  # noqa: PT012
        stock.set("k", value)
        stock.get("k")
    ours = stock_client(port)
    ours.set("k", value)
    assert ours.get("k") == value
