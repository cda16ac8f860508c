"""A run of brief calls uses the socket from the caller's own thread. Nothing but its speed may show that."""

import itertools
import math
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import rdzv
from rdzv.blocking import link, loan
from rdzv.session import liveness
from tests.support.waiting import PATIENCE, in_background, join_all, parked, wait_until


@pytest.fixture(autouse=True)
def every_call_is_brief(monkeypatch):
    monkeypatch.setattr(link, "BRIEF_SECONDS", PATIENCE)
    monkeypatch.setattr(loan, "BRIEF_SECONDS", 0.5)


@pytest.fixture
def loans_last(monkeypatch):
    monkeypatch.setattr(liveness.Liveness, "heartbeat_at", math.inf)  # frames are counted
    monkeypatch.setattr(loan, "_LOOK_AWAY_SECONDS", PATIENCE)


def borrow(store):
    def is_lent():
        store.check([])
        return store._link._loan is not None

    wait_until(is_lent)


@contextmanager
def at_step(number, action):
    """As a signal's handler would, runs `action` before that instruction of the loan. Yields whether it did."""
    steps, reached = itertools.count(), []

    def trace(frame, event, argument):
        if frame.f_code.co_name not in ("carry", "_exchange", "begin", "note_answer"):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == number:
            reached.append(True)
            action()
        return trace

    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(None)


def test_each_call_is_still_one_message_each_way_and_none_goes_through_the_thread(proxy, loans_last, monkeypatch):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        borrow(store)
        before, submitted, start = dict(proxy.frames), [], store._link.start
        monkeypatch.setattr(store._link, "start", lambda call: (submitted.append(call), start(call)))
        monkeypatch.setattr(loan, "BRIEF_SECONDS", PATIENCE)
        results = store.set("k", "v"), store.get("k"), store.add("n", 5), store.compare_set("k", "v", "w"), store.keys()
        assert results == (None, b"v", 5, (True, b"w"), ["k", "n"])
        assert (submitted, proxy.frames) == ([], {way: count + 5 for way, count in before.items()})


def test_traffic_is_counted_while_the_socket_is_lent(proxy, loans_last):
    with rdzv.join("job", size=1, endpoint=proxy.endpoint) as group:
        borrow(group.store)
        group.store.set("k", "v")
        assert group.traffic == (proxy.frames["up"], proxy.frames["down"], proxy.bytes["up"], proxy.bytes["down"])


def test_an_idle_borrower_sends_heartbeats_and_keeps_the_loan(proxy):
    with rdzv.join("job", size=1, endpoint=proxy.endpoint, ttl=3) as group:
        borrow(group.store)
        first_loan, sent = group._link._loan, proxy.frames["up"]
        wait_until(lambda: proxy.frames["up"] >= sent + 2)
        wait_until(lambda: group._link._loan not in (None, first_loan))


def test_a_wait_an_error_and_a_large_reply_are_left_to_the_thread_and_sent_once(server, proxy, loans_last):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store, rdzv.Store("job") as other:
        other.set("large", bytes(100_000))
        borrow(store)
        sent = proxy.frames["up"]
        assert (store.get("large"), proxy.frames["up"]) == (bytes(100_000), sent + 1)
        borrow(store)
        with pytest.raises(rdzv.InvalidRequest, match="not a decimal integer"):
            store.add("large")
        borrow(store)
        with pytest.raises(rdzv.Timeout, match="for key 'late'"):
            store.get("late", timeout=0.1)
        assert not parked(server)
        borrow(store)
        waiting = in_background(store.get, "late")
        wait_until(lambda: parked(server) and store._link._loan is None)
        other.set("late", "now")
        assert waiting.result(PATIENCE) == b"now"


@pytest.mark.parametrize("lost", ["up", "down"])
def test_a_write_whose_request_or_reply_was_lost_takes_effect_once(proxy, loans_last, lost):
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        borrow(store)
        proxy.swallow = {lost}
        adding = in_background(store.add, "n")
        wait_until(lambda: proxy.swallowed)
        proxy.cut()
        assert (adding.result(PATIENCE), store.get("n")) == (1, b"1")


def test_an_interrupt_at_any_instruction_adds_at_most_once_and_keeps_the_connection(proxy, loans_last):
    def interrupt():
        raise KeyboardInterrupt

    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        for step in itertools.count():
            borrow(store)
            with suppress(KeyboardInterrupt), at_step(step, interrupt) as reached:
                store.add(f"n{step}")
            assert store.add(f"n{step}", 0) in ((0, 1) if reached else (1,))
            if not reached:
                break
    assert (step > 50, proxy.connections) == (True, 1)


def test_a_signal_handler_may_call_the_client_at_any_instruction(proxy, loans_last, monkeypatch):
    monkeypatch.setattr(loan, "_RECALL_SECONDS", 0.001)
    monkeypatch.setattr(loan, "BRIEF_SECONDS", 0.01)
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        for step in itertools.count():
            borrow(store)
            with at_step(step, lambda: store.add("by the handler")) as reached:
                assert store.add("n") == step + 1
            if not reached:
                break
        assert (step > 50, store.add("by the handler", 0), proxy.connections) == (True, step, 1)


def test_no_request_goes_out_twice_wherever_its_caller_is_held_up(proxy, loans_last, monkeypatch):
    """A `compare_set` that has failed would get a second chance, of which its caller would never hear."""
    monkeypatch.setattr(loan, "_RECALL_SECONDS", 0.001)
    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        for step in itertools.count():
            borrow(store)
            sent = proxy.frames["up"]
            with at_step(step, lambda: store.check([])) as reached:
                assert store.compare_set("lock", "free", "mine") == (False, None)
            store.check([])
            assert proxy.frames["up"] - sent == 2 + len(reached)
            if not reached:
                break


def test_heartbeats_go_on_while_a_handler_keeps_the_borrower(proxy):
    def keep(*arguments):
        sent = proxy.frames["up"]
        wait_until(lambda: proxy.frames["up"] >= sent + 2)
        kept.set()

    kept = threading.Event()
    with rdzv.join("job", size=1, endpoint=proxy.endpoint, ttl=3) as group:
        while not kept.is_set():
            with at_step(40, keep):
                group.store.add("n")


@pytest.mark.parametrize("goes_on", [True, False], ids=["busy", "idle"])
def test_a_borrower_hears_of_a_failure(server, goes_on, monkeypatch):
    monkeypatch.setattr(liveness.Liveness, "heartbeat_at", math.inf)  # which would bring the news too
    borrower, other = join_all(2, ttl=math.inf)
    borrower.on_failure(lambda _: told.set())
    told = threading.Event()
    borrow(borrower.store)
    other.leave()
    with suppress(rdzv.GroupFailed):
        while goes_on:
            borrower.store.check([])
    assert told.wait(PATIENCE)
    borrower.leave()


def test_a_forked_child_cannot_use_a_loan(server, processes):
    child = processes.python("""
        import os, rdzv
        rdzv.blocking.loan._LOOK_AWAY_SECONDS = rdzv.blocking.link.BRIEF_SECONDS = 60
        store = rdzv.Store("job")
        while store._link._loan is None:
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
