"""No operation costs more for each member in a larger job. Each case is counted at two sizes, ten times apart."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager
from typing import NamedTuple

import msgpack
import pytest

import rendezvous.core
from rdzv.protocol.messages import NO_JOB
from tests.support.invariants import check_invariants
from tests.support.world import World

CORE = rendezvous.core.__path__[0]
SMALL, LARGE = 40, 400  # both above the 32 absent members that a timeout describes


class Cost(NamedTuple):
    steps: float  # lines of the core that ran
    memory: float  # the most that the core held at once
    stored: float


class CountingWorld(World):
    """It keeps no rows, and only adds up their size. The invariants' own steps must not count, so they run between."""

    stored = 0

    def take_batch(self):
        batch = self.core.take_batch()
        self.stored += len(msgpack.packb(batch.changes))
        batch.changes.clear()
        return batch


@contextmanager
def counting_steps(counter):
    def count(frame, event, argument):
        counter[0] += 1
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(CORE) else None)
    try:
        yield
    finally:
        sys.settrace(before)


def held_by_core():
    gc.collect()
    traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{CORE}/*")]).traces
    return sum(trace.size for trace in traces)


def cost_of(case, size):
    """For each of `size`. A case is a generator: it sets up, yields, does the work, and may yield at its fullest."""
    world, steps, memory = CountingWorld(), [0], 0
    work = case(world, size)
    next(work)
    world.stored = 0
    tracemalloc.start()
    try:
        while True:
            with counting_steps(steps):
                is_over = next(work, "over") == "over"
            check_invariants(world.core)
            memory = max(memory, held_by_core())
            if is_over:
                return Cost(steps[0] / size, memory / size, world.stored / size)
    finally:
        tracemalloc.stop()


def ask_why(pending):
    pending.peer.transmit([pending.id, pending.lane, "explain", []])
    assert pending.done or pending.peer.told("holdup")


def tcpstore(peer, command, keys, values=(), number=0):
    return peer.on_job("tcpstore", command, keys, list(values), number)


def appends(world, size):
    peer = world.peer()
    yield
    for _ in range(size):
        peer.on_job("append", "log", bytes(100))
        tcpstore(peer, "append", [b"other"], [bytes(100)])
    assert len(peer.on_job("get", "log").result) == 100 * size


def barriers_named_by_rank(world, size):
    members = world.group(size)
    yield
    waiting = [member.barrier(f"save-{member.seat.rank}") for member in members]
    yield
    assert all(pending.cancel().error.missing for pending in waiting)
    assert [member.close() for member in members][-1].result is None


def a_barrier_that_is_explained_after_each_arrival(world, size):
    members = world.group(2 * size)
    yield
    for member in members[:size]:
        ask_why(member.barrier())


def barriers_while_half_are_closing(world, size):
    members = world.group(size)
    yield
    for member in members[size // 2 :]:
        member.close()
    assert all("close()" in str(member.barrier().error) for member in members[: size // 2])


def joins_that_are_explained(world, size):
    yield
    for rank in range(size):
        ask_why(world.applicant(f"m{rank}", 100 * size, rank=rank).joining)


def joins_that_are_explained_beside_unfit_hosts(world, size):
    for index in range(size):
        world.peer().send("host_check", f"bad{index}", "no disk")
    yield from joins_that_are_explained(world, size)


def agents_that_join_with_as_many_spares(world, size):
    yield
    world.group(size, is_agent=True)
    for index in range(size):
        world.applicant(f"spare{index}", size, is_agent=True)


def joins_that_are_given_up_in_the_last_call(world, size):
    applicants = [world.applicant(f"m{index}", (size // 2, 2 * size)) for index in range(size)]
    yield
    for applicant in applicants:
        applicant.disconnect()


def meetings_that_are_explained(world, size):
    peers = [world.peer() for _ in range(size)]
    yield
    for rank, peer in enumerate(peers):
        ask_why(peer.send("meet", "staged", 100 * size, rank, "host"))


def an_mpi_start_that_is_explained(world, size):
    (member,) = world.group(1, slots=1000 * size)
    yield
    for rank in range(size):
        ask_why(member.on_group("pmi", rank, 0, b"cmd=barrier_in"))


def listings_of_a_prefix(world, size):
    peer = world.peer()
    yield
    for index in range(size):
        peer.on_job("set", f"rank{index}/key", b"")
        assert peer.on_job("keys", f"rank{index}/").result == [f"rank{index}/key"]


def pops_that_wait(world, size):
    peers = [world.peer() for _ in range(size)]
    yield
    waiting = [*(peer.on_job("queue_pop", "a") for peer in peers), *(tcpstore(peer, "wait", [b"b"]) for peer in peers)]
    for peer in peers:
        peer.on_job("queue_push", "a", b"")
        peer.on_job("queue_push", "b", b"")
    assert all(pending.done for pending in waiting)


def counts_that_all_differ(world, size):
    peers = [world.peer() for _ in range(size)]
    yield
    waiting = [tcpstore(peer, "await_count", [b"n"], number=index + 1) for index, peer in enumerate(peers)]
    for peer in peers:
        tcpstore(peer, "count", [b"n"])
    assert all(pending.done for pending in waiting)


def waits_for_everyones_key(world, size):
    members = world.group(size)
    keys = [f"key{rank}" for rank in range(size)]
    yield
    waiting = [member.on_group("multi_get", keys) for member in members]
    yield
    for key, member in zip(keys, members, strict=True):
        member.on_group("set", key, b"")
    assert all(pending.done for pending in waiting)


def the_write_that_ends_waits_that_all_differ(world, size):
    members = world.group(size)
    keys = [f"key{rank}" for rank in range(size)]
    waiting = [
        member.on_group("wait", [*keys[:rank], *keys[rank + 1 :], "last"]) for rank, member in enumerate(members)
    ]
    members[0].on_group("multi_set", keys, [b""] * size)
    yield
    members[0].on_group("set", "last", b"")
    assert all(pending.done for pending in waiting)


def a_failure_that_all_report_at_length(world, size):
    members = world.group(size, max_restarts=0)
    yield
    for member in members:
        member.abort("raised", "bad batch", "x" * 32_000)
    world.advance(1)
    assert members[0].rejoin().error.failed


def half_die_together(world, size):
    members = world.group(size)
    yield
    for member in members[size // 2 :]:
        member.disconnect()
    world.advance(2)
    assert members[0].ending.kind == "died"


def pages_of_members(world, size):
    members, operator = world.group(size), world.peer()
    members[0].barrier()
    world.applicant("spare", size)
    yield
    for offset in range(0, size, 10):
        assert len(operator.send("status", "members", False, offset, 10).result["items"]) == 10


def the_status_of_many_barriers(world, size):
    members, operator = world.group(size), world.peer()
    of_server = world.peer(NO_JOB)
    for member in members:
        member.barrier(f"save-{member.seat.rank}")
    yield
    for view in ("summary", "job", "jobs", "members", "barriers", "history"):
        assert (of_server if view == "jobs" else operator).send("status", view, False, 0, 1000).result


CASES = [
    appends,
    barriers_named_by_rank,
    a_barrier_that_is_explained_after_each_arrival,
    barriers_while_half_are_closing,
    joins_that_are_explained,
    joins_that_are_explained_beside_unfit_hosts,
    agents_that_join_with_as_many_spares,
    joins_that_are_given_up_in_the_last_call,
    meetings_that_are_explained,
    an_mpi_start_that_is_explained,
    listings_of_a_prefix,
    pops_that_wait,
    counts_that_all_differ,
    waits_for_everyones_key,
    the_write_that_ends_waits_that_all_differ,
    a_failure_that_all_report_at_length,
    half_die_together,
    pages_of_members,
    the_status_of_many_barriers,
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.cases(quick=6)
def test_the_cost_for_each_member_does_not_grow(case):
    small, large = cost_of(case, SMALL), cost_of(case, LARGE)
    assert small.steps > 0
    assert large.steps < 1.5 * small.steps, (small, large)
    assert large.memory < 1.5 * small.memory + 100, (small, large)  # small integers are free
    assert large.stored <= 1.5 * small.stored, (small, large)


def test_a_long_cause_is_stored_a_few_times_and_not_for_each_member():
    assert cost_of(a_failure_that_all_report_at_length, LARGE).stored < 1000


def test_what_is_appended_takes_few_rows_and_is_restored_whole(world):
    peer = world.peer()
    for index in range(3000):
        peer.on_job("append", "log", b"%d," % index)
    assert 1 < sum("log" in path for path in world.rows) < 100
    world.restart()
    peer.on_job("append", "log", b"end")
    world.restart()
    assert peer.on_job("get", "log").result == b"".join(b"%d," % index for index in range(3000)) + b"end"
    peer.on_job("set", "log", b"short")
    world.restart()
    assert peer.on_job("get", "log").result == b"short"


@pytest.fixture
def traced_megabytes():
    """With no collector, as in a server that makes few objects."""
    gc.disable()
    tracemalloc.start()
    yield lambda: [each / 2**20 for each in tracemalloc.get_traced_memory()]
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("end", ["it expires", "the core is thrown away"])
def test_a_jobs_values_are_freed_without_the_collector(traced_megabytes, end):
    world = World(keep_rows=False, idle_job_seconds=1)
    for job in "abcd":
        (peer := world.peer(job)).on_job("set", "value", bytes(2**22))
        peer.on_job("queue_push", "queue", bytes(2**22))
        peer.bye()
    assert traced_megabytes()[0] > 32
    world.advance(2) if end == "it expires" else world.core.free()
    assert traced_megabytes()[0] < 1


def test_the_stacks_of_a_member_do_not_cost_more_for_its_slots(traced_megabytes):
    world = World(keep_rows=False)
    world.group(1, slots=10**6)
    stacks = world.peer().send("stacks")
    world.advance(5)
    assert [(each["count"], each["ranks"]) for each in stacks.result["stacks"]] == [(10**6, [[0, 10**6 - 1]])]
    assert traced_megabytes()[1] < 1


@pytest.mark.usefixtures("traced_megabytes")
def test_an_idle_job_is_charged_about_what_it_takes():
    world = CountingWorld()
    for index in range(100):
        (peer := world.peer(f"job{index}")).on_job("set", "key", b"")
        peer.bye()
    assert 0.5 < held_by_core() / world.core.used_bytes < 1.5
