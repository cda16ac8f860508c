import re
import signal
import socket
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import xgboost
from xgboost import collective
from xgboost.core import XGBoostError
from xgboost.tracker import RabitTracker

import rdzv
from rdzv.handoff.xgboost import Batches, communicator
from tests.backends.dask_cluster import listeners
from tests.backends.isolation import loopback_only  # noqa: F401
from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE, in_background, join_all, on_each, parked, wait_until

pytestmark = pytest.mark.usefixtures("loopback_only", "server")

FEATURES = np.random.default_rng(0).integers(0, 10, size=(400, 3)).astype(float)
LABELS = FEATURES[:, 0] + FEATURES[:, 1]
FRAME = pd.DataFrame(FEATURES, columns=["a", "b", "c"])
CATEGORIES = FRAME.astype({"a": int}).astype({"a": "category"})

SUMMING_MEMBER = """
    import numpy as np, rdzv, sys
    from xgboost import collective
    from rdzv.handoff.xgboost import communicator

    with rdzv.join("job", size=(2, 3), name=sys.argv[1], last_call=60) as group:
        try:
            with communicator(group):
                print("summing as rank", collective.get_rank())
                while True:
                    collective.allreduce(np.ones(1), collective.Op.SUM)
        except ValueError:  # XGBoostError
            group = group.rejoin()
        with communicator(group):
            (cause,) = group.history()
            print(cause.kind, cause.rank, collective.allreduce(np.ones(1), collective.Op.SUM))
"""

# XGBoost's thread for sockets gives way to its caller whenever it wakes that. So the caller always wins the race that
# follows an orderly close of a connection, which it otherwise does a few times in a hundred.
LISTENING_MEMBER = """
    import ctypes, os, psutil, rdzv, sys
    from xgboost.core import _LIB, _check_call
    from rdzv.handoff.xgboost import communicator

    rank, root = map(int, sys.argv[1:])
    group = rdzv.join("job", size=3, rank=rank, ttl=5)
    try:
        with communicator(group, timeout=float("inf")):
            (loop,) = [
                thread.id for thread in psutil.Process().threads()
                if open(f"/proc/self/task/{thread.id}/comm").read().endswith(">lw\\n")
            ]
            core = [min(os.sched_getaffinity(0))]
            os.sched_setaffinity(0, core)
            os.sched_setaffinity(loop, core)
            os.sched_setscheduler(loop, os.SCHED_IDLE, os.sched_param(0))
            print("entered")
            if rank == root:
                input()
            # It has a single step, as at the end of any collective, so no later one can notice the error.
            _check_call(_LIB.XGCommunicatorBroadcast(ctypes.create_string_buffer(8), ctypes.c_size_t(8), root))
            print("returned with no data")
    except ValueError:  # XGBoostError
        (cause,) = group.history()
        print("released after rank", cause.rank, cause.kind)
"""


def total(value):
    return collective.allreduce(np.array([value]), collective.Op.SUM)[0]


def in_communicators(groups, work, **options):
    """XGBoost's communicator belongs to a thread, so members can share this process."""

    def member(group):
        with group, communicator(group, **options):
            return work(group)

    return on_each(groups, member)


def tracker_ports():
    """A member's own port is on all interfaces. A detached thread of XGBoost closes it a moment after the end."""
    return {each for each in listeners() if each.ip != "0.0.0.0"}


def train(rows):
    return xgboost.train({"nthread": 1}, rows, num_boost_round=5)


def test_two_processes_train_one_model(processes):
    members = [processes.start(sys.executable, ROOT / "examples" / "xgboost_training.py") for _ in range(2)]
    lines = sorted(re.search(r"rank (\d): model (\w+).*error:(\S+)", member.succeeds()).groups() for member in members)
    assert [line[0] for line in lines] == ["0", "1"]
    assert lines[0][1:] == lines[1][1:]
    assert float(lines[0][2]) < 0.02


@pytest.mark.parametrize("size", [1, 12])
def test_xgboost_has_the_groups_ranks_and_leaves_nothing_open(size):
    before = listeners()
    places = in_communicators(join_all(size), lambda _: (collective.get_rank(), collective.get_world_size(), total(1)))
    assert places == [(rank, size, size) for rank in range(size)]
    assert tracker_ports() <= before
    wait_until(lambda: listeners() <= before)


def test_one_group_serves_for_several_communicators():
    def member(group):
        sums = []
        with group:
            for value in (1, 10):
                with communicator(group, timeout=float("inf")):
                    sums.append(total(value))
                assert not collective.is_distributed()
        return sums

    assert on_each(join_all(2), member) == [[2, 20]] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_rejoin_and_go_on_after_a_kill(processes, victim):
    members = [processes.python(SUMMING_MEMBER, f"m{rank}") for rank in range(3)]
    for rank, member in enumerate(members):
        member.expect(f"summing as rank {rank}")
    members.pop(victim).signal(signal.SIGKILL)
    for member in members:
        assert member.succeeds().endswith(f"died {victim} [2.]\n")


@pytest.mark.parametrize("victim", [0, 1], ids=["with the tracker", "another"])
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.cases(quick=2, long=0)
def test_every_member_that_waits_for_a_lost_peer_is_released_with_no_timeout(processes, end, victim):
    members = [processes.python(LISTENING_MEMBER, rank, victim) for rank in range(3)]
    for member in members:
        member.expect("entered")
    members.pop(victim).signal(end)
    assert [member.succeeds().partition("entered\n")[2] for member in members] == [
        f"released after rank {victim} died\n"
    ] * 2


def test_a_member_that_leaves_while_others_are_in_a_collective_is_the_cause():
    def member(group):
        expected = rdzv.GroupFailed if group.rank == 1 else XGBoostError
        with pytest.raises(expected), communicator(group, timeout=float("inf")):  # noqa: PT012
            if group.rank != 1:
                total(1)
        (cause,) = group.history()
        group.leave()
        return cause.rank, cause.reason

    assert on_each(join_all(3), member) == [(1, "it left XGBoost's communicator while others were in a collective")] * 3


def test_a_member_that_leaves_first_takes_nothing_from_one_that_has_still_to_read(server):
    sent = threading.Event()

    def work(group):
        if group.rank == 1:
            assert sent.wait(PATIENCE)
            wait_until(lambda: parked(server) == 1)
        received = collective.broadcast("last word" if group.rank == 0 else None, 0)
        sent.set()
        return received

    assert in_communicators(join_all(2), work) == ["last word"] * 2


def test_a_failure_cuts_no_connection_that_is_not_xgboosts(monkeypatch):
    init, strangers = collective.init, []

    def init_while_another_thread_connects(**arguments):
        strangers.append(socket.create_connection(elsewhere.getsockname()))
        init(**arguments)

    def member(group):
        with pytest.raises((KeyError, XGBoostError)), communicator(group):  # noqa: PT012
            if group.rank == 0:
                raise KeyError
            total(1)
        group.leave()

    monkeypatch.setattr(collective, "init", init_while_another_thread_connects)
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        on_each(join_all(2), member)
        for stranger in strangers:
            with stranger:
                assert stranger.send(b"still here") == 10


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_is_the_first_cause_and_not_its_echo(culprit):
    def member(group):
        with pytest.raises(KeyError if group.rank == culprit else XGBoostError), communicator(group):  # noqa: PT012
            if group.rank == culprit:
                raise KeyError("bad batch")
            total(1)
        with pytest.raises(rdzv.GroupFailed) as failed:
            group.barrier()
        group.leave()
        return failed.value.rank, failed.value.reason

    assert on_each(join_all(2), member) == [(culprit, "KeyError: 'bad batch'")] * 2


def test_a_peer_lost_during_the_start_releases_those_in_the_tracker():
    host, absent = join_all(2)
    starting = in_background(in_communicators, [host], lambda _: None, timeout=10 * PATIENCE)
    assert absent.broadcast()["dmlc_tracker_uri"] == "127.0.0.1"
    absent.leave()
    assert isinstance(starting.exception(PATIENCE), XGBoostError)


def test_rank_0_gets_out_though_a_peer_froze_while_it_talked_to_the_tracker(monkeypatch):
    init, given = collective.init, {}
    monkeypatch.setattr(collective, "init", lambda **arguments: (given.update(arguments), init(**arguments)))

    def member(group):
        with pytest.raises((KeyError, XGBoostError)), communicator(group, timeout=float("inf")):  # noqa: PT012
            if group.rank == 0:
                silent.connect((given["dmlc_tracker_uri"], given["dmlc_tracker_port"]))
                raise KeyError
            total(1)
        group.leave()

    with socket.socket() as silent:
        on_each(join_all(2), member)


def test_a_peer_that_never_enters_is_named(server):
    host, absent = join_all(2)
    before = listeners()
    with pytest.raises(rdzv.Timeout) as timeout, host, communicator(host, timeout=0.2):
        pass
    assert timeout.value.missing == [1]
    assert listeners() <= before
    absent.leave()
    wait_until(lambda: not parked(server))


def test_a_stalled_peer_costs_the_timeout():
    given_up = threading.Event()

    def member(group):
        with pytest.raises((XGBoostError, rdzv.GroupFailed)) as error, group, communicator(group, timeout=3):  # noqa: PT012
            if group.rank == 0:
                assert given_up.wait(PATIENCE)
            else:
                total(1)
        given_up.set()
        return error.type

    assert on_each(join_all(2), member) == [rdzv.GroupFailed, XGBoostError]


@pytest.mark.parametrize("features", [FEATURES, FRAME, CATEGORIES], ids=["array", "frame", "categories"])
@pytest.mark.parametrize("owners", [(0, 0, 0, 1), (0, 0, 0, 0), (1, 1, 1, 1)], ids=["uneven", "1-empty", "0-empty"])
def test_batches_give_the_model_of_all_rows_however_they_are_shared(features, owners):
    partitions = [(features[start : start + 100], LABELS[start : start + 100]) for start in range(0, 400, 100)]

    def work(group):
        share = [partition for partition, owner in zip(partitions, owners, strict=True) if owner == group.rank]
        return train(xgboost.QuantileDMatrix(Batches(group, share), enable_categorical=True))

    first, second = in_communicators(join_all(2), work)
    alone = train(xgboost.QuantileDMatrix(features, LABELS, enable_categorical=True))
    assert first.save_raw() == second.save_raw()
    np.testing.assert_allclose(first.inplace_predict(features), alone.inplace_predict(features), atol=1e-4)


def test_batches_are_converted_and_feed_external_memory_and_may_have_no_rows(tmp_path):
    table = FRAME.assign(y=LABELS, w=1 + FEATURES[:, 2])

    def to_batch(part):
        return {"data": part[["a", "b", "c"]], "label": part["y"], "weight": part["w"], "base_margin": None}

    def work(group):
        share = [table[:0], table[:150], table[150:]] if group.rank else [table[:0]]
        batches = Batches(group, share, to_batch, cache_prefix=str(tmp_path / f"cache{group.rank}"))
        return train(xgboost.ExtMemQuantileDMatrix(batches)).inplace_predict(FRAME)

    alone = train(xgboost.QuantileDMatrix(**to_batch(table))).inplace_predict(FRAME)
    np.testing.assert_allclose(in_communicators(join_all(2), work), [alone] * 2, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([iter([(FEATURES, LABELS)])], TypeError, "reads the partitions several times"),
        ([[FEATURES]], TypeError, "this ndarray is neither: pass to_batch"),
        ([[{"label": LABELS}]], TypeError, "an array or a dataframe as data"),
        ([[FEATURES], "label"], TypeError, "to_batch must be a function"),
        ([[]], ValueError, "none of the 1 members has a partition"),
    ],
)
def test_bad_partitions_are_refused(arguments, error, message):
    with rdzv.join("job", size=1) as group, pytest.raises(error, match=message):
        Batches(group, *arguments)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="group must come from"), communicator("job"):
        pass
    with rdzv.join("slots", size=1, slots=2) as group, pytest.raises(ValueError, match="slots=1"), communicator(group):
        pass
    with rdzv.join("job", size=1) as group:
        with pytest.raises(ValueError, match="timeout must be 0 or more"), communicator(group, timeout=-1):
            pass
        with communicator(group), pytest.raises(RuntimeError, match="already has"), communicator(group):
            pass


@pytest.mark.parametrize(
    ("module", "absent", "extra"), [("handoff.xgboost", "xgboost", "xgboost"), ("dask", "distributed", "dask")]
)
def test_a_missing_library_is_named(processes, module, absent, extra):
    child = processes.python(f"import sys; sys.modules['{absent}'] = None; import rdzv.{module}")
    assert child.wait() == 1
    assert f"there is no module '{absent}': install rdzv with its [{extra}] extra" in child.stderr


def test_the_trackers_port_is_closed_on_leaving_also_if_the_groups_failure_began_to_close_it(monkeypatch):
    began, left = threading.Event(), threading.Event()
    free = RabitTracker.free

    def free_slowly(tracker):
        began.set()
        left.wait(0.5)  # runs out, unless the block is left with the port open
        free(tracker)

    def fail_first(*args, **kwargs):
        peer.abort("no")
        assert began.wait(PATIENCE)
        raise KeyError

    monkeypatch.setattr(RabitTracker, "free", free_slowly)
    host, peer = join_all(2)
    monkeypatch.setattr(type(host), "broadcast", fail_first)
    before = listeners()
    with pytest.raises(KeyError), host, communicator(host):
        pass
    after = listeners()
    left.set()
    peer.leave()
    assert after <= before


def test_training_on_another_thread_is_refused_only_within_the_block(server):
    def train_on_a_thread():
        return in_background(lambda: train(xgboost.DMatrix(np.eye(4), label=np.arange(4)))).exception(60)

    def work(group):
        refusal = train_on_a_thread()
        group.barrier()
        return refusal

    assert ["would train alone" in str(each) for each in in_communicators(join_all(2), work)] == [True, True]
    assert train_on_a_thread() is None
