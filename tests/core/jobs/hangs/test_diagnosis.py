"""Who is blamed, from evidence alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdzv.protocol.reports import WorkerReport, WorkerWait
from rendezvous.core.jobs.hangs.diagnosis import OwnWait, diagnose, with_gpu_waits_settled

WORLD = (0, 4, 1)


def collective(number=5, group="0", runs=WORLD, operation="all_reduce", **counts):
    wait = WorkerWait("collective", operation, group, number, runs)
    return {"wait": wait, "counts": {"0": 4, group: number} | counts}


def call(kind, operation, *runs, counts=None):
    return {"wait": WorkerWait(kind, operation, "", 0, runs), "counts": counts}


def busy(count=4):
    return {"counts": {"0": count}}


def state(name):
    return {"state": name}


def verdict(*workers, own=()):
    reports = {rank: WorkerReport(rank, **{"state": "running"} | fields) for rank, fields in enumerate(workers)}
    found = diagnose(with_gpu_waits_settled(reports), dict.fromkeys(reports, "host"), own)
    return found and (found.verdict, [each.rank for each in found.suspects])


INIT = call("init", "init_process_group")
PAIR = collective(1, "pair", (2, 4, 1))


def recv(peer):
    return call("peer", "recv", peer, peer + 1, 1, counts={"0": 4})


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ((busy(), busy(), busy(), busy()), None),
        ((collective(), collective(), busy(), collective()), ("suspects", [2])),
        ((collective(), busy(), busy(), busy()), ("suspects", [1, 2, 3])),
        ((collective(), collective(), busy(), PAIR), ("suspects", [2])),
        ((busy(), busy(), busy(), PAIR), ("suspects", [2])),  # ranks 0 and 1 are in nobody's way
        ((collective(), busy(5), busy(), collective()), ("suspects", [2])),  # rank 1 has done its part
        ((collective(), busy(), state("held"), collective()), ("suspects", [2, 1])),
        ((collective(), collective(), state("left"), collective()), ("suspects", [2])),
        ((collective(), state("left"), busy(), collective()), ("suspects", [2])),
        ((collective(), collective(), state("unknown"), collective()), ("suspects", [2])),
        ((collective(), state("unknown"), state("unknown"), collective()), ("unclear", [])),
        ((collective(), state("unknown"), busy(), collective()), ("suspects", [2])),
        ((collective(), recv(2), busy(), collective()), ("suspects", [2])),
        ((collective(), recv(2), collective(), collective()), ("deadlock", [])),
        ((recv(1), recv(0), busy(), busy()), ("deadlock", [])),
        ((collective(), collective(), collective(operation="barrier"), collective()), ("deadlock", [])),
        ((collective(), collective(), collective(), collective()), ("unclear", [])),  # the network, or a GPU
        ((INIT, INIT, {}, INIT), ("suspects", [2])),
        ((INIT, busy(0), {}, INIT), ("suspects", [2])),  # with NCCL, a rank may get through without the others
        ((call("other", "new_group"),) * 3 + (busy(),), ("suspects", [3])),
        ((call("other", "wait()"), busy(), busy(), busy()), ("unclear", [])),
        ((call("other", "wait()"), busy(), busy(), state("held")), ("suspects", [3])),
        ((collective(1, "odd", ()), busy(), {"counts": {"odd": 0}}, busy()), ("suspects", [2])),
    ],
)
def test_the_suspect_is_awaited_and_waits_for_nobody(workers, expected):
    assert verdict(*workers) == expected


def on_gpu(count, wait=None, state="running"):
    return {"state": state, "wait": wait, "counts": {"0/gpu": count}}


def posted(operation, peer):
    return WorkerWait("peer", operation, "0/gpu", 0, (peer, peer + 1, 1))


FOR_GPU = WorkerWait("gpu", "a call that needs the GPU", "", 0, ())
FIFTH = WorkerWait("collective", "all_reduce", "0/gpu", 5, (0, 3, 1))


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ((on_gpu(4, FOR_GPU),) * 3, None),  # a long kernel
        ((on_gpu(4, FOR_GPU), on_gpu(4), on_gpu(4)), None),
        ((on_gpu(5, FOR_GPU), on_gpu(5, FOR_GPU), on_gpu(4)), ("suspects", [2])),  # a replay, which has no entry
        ((on_gpu(5, FIFTH), on_gpu(5, FIFTH), on_gpu(4, FOR_GPU)), ("suspects", [2])),  # its own GPU is stuck
        ((on_gpu(5, FIFTH), state("may_wait"), on_gpu(4)), ("suspects", [2])),  # rank 1 holds the GIL
        ((on_gpu(5, FIFTH), on_gpu(5, FIFTH), state("may_wait")), ("unclear", [])),
        ((on_gpu(5, posted("recv", 1)), on_gpu(5), on_gpu(4)), ("suspects", [2])),  # it was posted ahead
        ((on_gpu(4, posted("recv", 1)), on_gpu(4), on_gpu(4)), ("suspects", [1])),
        ((on_gpu(4, posted("recv", 1)), on_gpu(4, posted("send", 0)), on_gpu(4)), ("unclear", [])),
        ((on_gpu(4, posted("recv", 1)), on_gpu(4, posted("recv", 0)), on_gpu(4)), ("deadlock", [])),
    ],
)
def test_on_gpus_a_rank_that_may_only_be_waiting_is_not_blamed(workers, expected):
    assert verdict(*workers) == expected


def test_the_chain_goes_on_through_rdzvs_own_barrier():
    in_rdzv = call("rdzv", "a call of rdzv", counts={"0": 4})
    own = [OwnWait("in barrier 'x'", [1], [2])]
    assert verdict(collective(), in_rdzv, busy(), collective(), own=own) == ("suspects", [2])


def test_a_thread_that_waits_for_a_key_beside_a_busy_worker_is_no_wait():
    own = [OwnWait("for key 'stop'", [0, 1, 2], None)]
    assert verdict(busy(), busy(), busy(), busy(), own=own) is None
    assert verdict(*[state("in_loop")] * 3, busy(), own=own) == ("suspects", [3])


def test_ranks_that_all_wait_for_a_key_wait_for_each_other():
    assert verdict(*[state("unknown")] * 2, own=[OwnWait("for key 'x'", [0, 1], None)]) == ("deadlock", [])


def test_a_deadlock_shows_each_sets_collective_and_the_smallest_first():
    reports = {rank: WorkerReport(rank, "running", "a.py:1 in f", **collective()) for rank in range(4)}
    reports[2] = WorkerReport(2, "running", "a.py:9 in g", **collective(operation="barrier"))
    assert diagnose(reports, dict.fromkeys(reports, "host"), ()).describe() == (
        "the ranks wait for each other: rank 2 waits in barrier (collective 5 of group 0) at a.py:9 in g; "
        "ranks 0-1, 3 wait in all_reduce (collective 5 of group 0) at a.py:1 in f"
    )


@given(st.integers(2, 6), st.integers(2, 6), st.data())
def test_in_a_mesh_the_sleeper_is_found_however_far_the_wait_has_spread(rows, columns, data):
    """Each rank does a collective in its row, then in its column, then in the world."""
    size = rows * columns
    sleeper = data.draw(st.integers(0, size - 1))
    workers = []
    for rank in range(size):
        row, column = divmod(rank, columns)
        if rank == sleeper:
            workers.append(busy(4))
        elif row == sleeper // columns:
            workers.append(collective(1, f"row{row}", (row * columns, (row + 1) * columns, 1)))
        else:
            workers.append(collective(1, f"column{column}", (column, size, columns), **{f"row{row}": 1}))
    assert verdict(*workers) == ("suspects", [sleeper])
