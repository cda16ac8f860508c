"""Readers that stall."""

from contextlib import ExitStack

import pytest

import rdzv
import rendezvous
from tests.support.waiting import on_each, peek, wait_until
from tests.support.wire import Wire

MIB = 2**20
KEYS = ["key"] * 8  # a reply of 8 MiB, made anew for each who asks


def budget_of(server, job="job"):
    def look(core):
        budget = server.server.role.driver.send_budgets._budgets.get(job)
        return (0, 0) if budget is None else (budget.used // MIB, len(budget.waiting))

    return peek(server, look)


def stalling(server, stack):
    wire = stack.enter_context(Wire(server.port, receive_buffer=4096)).greet(ttl=float("inf"))
    wire.send("multi_get", 0, KEYS)
    return wire


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def test_stalled_readers_hold_no_more_than_their_jobs_budget_and_make_way(stack, monkeypatch):
    monkeypatch.setattr("rendezvous.server.egress.budget._STALL_SECONDS_WHEN_CROWDED", 600)
    server = stack.enter_context(rendezvous.serve(max_job_unsent_bytes=20 * MIB, stall_seconds=600))
    own, other = (stack.enter_context(rdzv.Store(job, endpoint=server.endpoint)) for job in ("job", "other"))
    for store in (own, other):
        store.set("key", bytes(MIB))
    for _ in range(5):
        stalling(server, stack)
    wait_until(lambda: budget_of(server) == (16, 3))
    assert other.multi_get(KEYS) == [bytes(MIB)] * 8
    assert own.add("count") == 1
    assert budget_of(server) == (16, 3)

    monkeypatch.setattr("rendezvous.server.egress.budget._STALL_SECONDS_WHEN_CROWDED", 0.2)
    assert own.multi_get(KEYS) == [bytes(MIB)] * 8


def test_readers_that_keep_reading_take_turns_and_lose_nothing(stack, caplog):
    server = stack.enter_context(rendezvous.serve(max_job_unsent_bytes=1))
    stores = [stack.enter_context(rdzv.Store("job", endpoint=server.endpoint)) for _ in range(8)]
    stores[0].set("key", bytes(MIB))
    assert on_each(stores * 2, lambda store: sum(map(len, store.multi_get(KEYS)))) == [8 * MIB] * 16
    assert (budget_of(server), caplog.text) == ((0, 0), "")


def test_a_reader_with_no_lease_is_cut_off_all_the_same(stack, caplog):
    server = stack.enter_context(rendezvous.serve(stall_seconds=0.3))
    stack.enter_context(rdzv.Store("job", endpoint=server.endpoint)).set("key", bytes(MIB))
    stalling(server, stack)
    wait_until(lambda: "it takes no replies" in caplog.text and budget_of(server) == (0, 0))
