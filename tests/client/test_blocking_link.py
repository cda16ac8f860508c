"""The blocking link keeps its guarantees wherever a signal stops the caller's thread."""

import itertools
import math
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import rdzv
from rdzv.session.liveness import Liveness
from tests.support.waiting import PATIENCE, in_background, join_all, parked, wait_until

STEPS_IN_A_CALL_MIN = 20  # with fewer, `at_step` is not seeing the call


@pytest.fixture
def no_heartbeats(monkeypatch):
    """For tests that count frames."""
    monkeypatch.setattr(Liveness, "heartbeat_at", math.inf)


@contextmanager
def at_step(number, action):
    """Runs `action` as a signal's handler would, and yields a list that says whether it did.

    A step is a point at which CPython runs handlers: the entry to a function, or the return from one written in C.
    """
    steps, reached = itertools.count(), []

    def profile(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("rdzv.")
        if is_ours and event in ("call", "c_return") and next(steps) == number:
            reached.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def test_each_call_is_one_message_each_way(proxy, no_heartbeats):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        store.check([])
        before = dict(proxy.frames)
        results = store.set("k", "v"), store.get("k"), store.add("n", 5), store.compare_set("k", "v", "w"), store.keys()
        assert results == (None, b"v", 5, (True, b"w"), ["k", "n"])
        assert proxy.frames == {way: count + 5 for way, count in before.items()}


def test_traffic_counts_what_is_on_the_wire(proxy, no_heartbeats):
    with rdzv.join("job", size=1, endpoint=proxy.endpoint) as group:
        group.store.set("k", "v")
        assert group.traffic == (proxy.frames["up"], proxy.frames["down"], proxy.bytes["up"], proxy.bytes["down"])


def test_a_large_reply_takes_one_request_and_an_error_or_a_timeout_leaves_no_waiter(server, proxy, no_heartbeats):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store, rdzv.Store("job") as other:
        other.set("large", bytes(100_000))
        store.check([])
        sent = proxy.frames["up"]
        assert (store.get("large"), proxy.frames["up"]) == (bytes(100_000), sent + 1)
        with pytest.raises(rdzv.InvalidRequest, match="not a decimal integer"):
            store.add("large")
        with pytest.raises(rdzv.Timeout, match="for key 'late'"):
            store.get("late", timeout=0.1)
        assert not parked(server)
        waiting = in_background(store.get, "late")
        wait_until(lambda: parked(server))
        other.set("late", "now")
        assert waiting.result(PATIENCE) == b"now"


def test_an_interrupt_at_any_step_adds_at_most_once_and_keeps_the_connection(proxy, no_heartbeats):
    def interrupt():
        raise KeyboardInterrupt

    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        store.check([])
        for step in itertools.count():
            with suppress(KeyboardInterrupt), at_step(step, interrupt) as reached:
                store.add(f"n{step}")
            assert store.add(f"n{step}", 0) in ((0, 1) if reached else (1,))
            if not reached:
                break
    assert (step > STEPS_IN_A_CALL_MIN, proxy.connections) == (True, 1)


def test_a_signal_handler_may_call_the_client_at_any_step(proxy, no_heartbeats):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        store.check([])
        for step in itertools.count():
            with at_step(step, lambda: store.add("by the handler")) as reached:
                assert store.add("n") == step + 1
            if not reached:
                break
        assert (step > STEPS_IN_A_CALL_MIN, store.add("by the handler", 0), proxy.connections) == (True, step, 1)


def test_no_request_goes_out_twice_wherever_its_caller_is_held_up(proxy, no_heartbeats):
    """A `compare_set` that has failed would get a second chance, of which its caller would never hear."""
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        store.check([])
        for step in itertools.count():
            sent = proxy.frames["up"]
            with at_step(step, lambda: store.check([])) as reached:
                assert store.compare_set("lock", "free", "mine") == (False, None)
            store.check([])
            assert proxy.frames["up"] - sent == 2 + len(reached)
            if not reached:
                break


def test_heartbeats_go_on_while_a_handler_holds_a_caller_inside_the_links_lock(proxy):
    with rdzv.join("job", size=1, endpoint=proxy.endpoint, ttl=3) as group, group._link._lifecycle:
        sent = proxy.frames["up"]
        wait_until(lambda: proxy.frames["up"] >= sent + 2)


@pytest.mark.parametrize("goes_on", [True, False], ids=["busy", "idle"])
def test_a_member_hears_of_a_failure_without_a_heartbeat(server, goes_on, no_heartbeats):
    member, other = join_all(2, ttl=math.inf)
    told = threading.Event()
    member.on_failure(lambda _: told.set())
    other.leave()
    with suppress(rdzv.GroupFailed):
        while goes_on:
            member.store.check([])
    assert told.wait(PATIENCE)
    member.leave()


def test_a_forked_child_cannot_use_a_store_that_is_connected(server, processes):
    child = processes.python("""
        import os, rdzv
        store = rdzv.Store("job")
        store.check([])
        if os.fork() == 0:
            try:
                store.add("n")
            except rdzv.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(store.add("n"))
    """)
    assert child.succeeds().endswith("a forked child must make its own\n1\n")
