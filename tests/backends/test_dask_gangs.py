import functools
import inspect
import ipaddress
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager

import pytest
import trustme
from distributed import get_worker
from distributed.core import Status

import rdzv
import rdzv.dask
import rendezvous
from rdzv.dask import run_gang
from tests.backends.dask_cluster import (  # noqa: F401
    cluster,
    dask_client,
    die,
    first_time,
    freeze,
    kill_worker,
    listeners,
    local_cluster,
    rdzv_threads,
    thawed_afterwards,
)
from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE, in_background, wait_until

# ruff: noqa: F811 (the fixtures are imported)


def sum_ranks(group):
    return group.rank, sum(group.all_gather(group.rank + 1))


def run_for_ever(folder, group):
    """Never touches the group, so it cannot notice a failure."""
    try:
        (folder / f"started{group.rank}").touch()
        while True:
            time.sleep(0.01)
    finally:
        (folder / f"stopped{group.rank}").touch()


def names_in(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def test_members_form_one_group_on_distinct_workers(dask_client):
    def member(group, text, from_future):
        return sum_ranks(group), text, from_future, get_worker().address

    results = run_gang(dask_client, member, "text", dask_client.submit(abs, -7))
    assert [result[:3] for result in results] == [((0, 3), "text", 7), ((1, 3), "text", 7)]
    assert {result[3] for result in results} == set(dask_client.nthreads())


@pytest.mark.parametrize(("size", "members"), [(1, 1), (2, 2), ((1, 1), 1), ((1, 5), 2)])
def test_size_bounds_the_gang(dask_client, size, members):
    assert run_gang(dask_client, lambda group: group.size, size=size) == [members] * members


def test_too_few_workers_is_a_timeout_that_counts_them(dask_client):
    with pytest.raises(rdzv.Timeout, match="the gang needs 3, and the cluster has 2"):
        run_gang(dask_client, sum_ranks, size=3, timeout=0.2)


def test_a_gang_runs_again_after_a_member_raises(dask_client, tmp_path):
    def member(group):
        if group.rank == 1 and first_time(tmp_path / "raised"):
            raise ValueError("bad batch")
        return sum_ranks(group), group.job.rpartition(".")[2]

    assert run_gang(dask_client, member) == [((0, 3), "attempt2"), ((1, 3), "attempt2")]


def test_the_first_cause_is_raised_after_the_limit(dask_client):
    def member(group):
        if group.rank == 1:
            raise KeyError(group.job.rpartition(".")[2])
        try:
            group.barrier()
        except rdzv.GroupFailed:
            raise ConnectionResetError("an echo, as from a backend") from None

    with pytest.raises(KeyError) as raised:
        run_gang(dask_client, member, max_restarts=2)
    assert raised.value.args == ("attempt1",)
    assert raised.value.__notes__ == [f"rdzv: attempt {n}: KeyError: 'attempt{n}'" for n in (2, 3)]
    assert traceback.extract_tb(raised.tb)[-1].name == "member"


@pytest.mark.parametrize(
    ("act", "kind", "reason"),
    [
        (lambda group: group.abort("loss is NaN"), "aborted", "loss is NaN"),
        (lambda group: sys.exit(3), "raised", "SystemExit: 3"),
    ],
)
def test_an_abort_or_an_exit_fails_the_attempt_and_spares_the_worker(dask_client, act, kind, reason):
    workers = dask_client.nthreads()
    with pytest.raises(rdzv.GroupFailed) as failed:
        run_gang(dask_client, lambda group: act(group) if group.rank else group.barrier(), max_restarts=0)
    assert (failed.value.rank, failed.value.kind, failed.value.reason) == (1, kind, reason)
    assert dask_client.nthreads() == workers


def test_a_member_that_ignores_the_failure_is_stopped_before_the_next_attempt(dask_client, tmp_path):
    def member(group):
        if first_time(tmp_path / f"ran{group.rank}"):
            if group.rank == 0:
                run_for_ever(tmp_path, group)
            wait_until((tmp_path / "started0").exists)
            raise ValueError("bad batch")
        return (tmp_path / "stopped0").exists()

    assert run_gang(dask_client, member, stop_grace=0.5) == [True, True]


def test_a_member_that_waits_to_rejoin_is_stopped(dask_client, tmp_path):
    def member(group):
        if first_time(tmp_path / f"ran{group.rank}"):
            return group.rejoin() if group.rank else group.barrier()
        return group.size

    assert run_gang(dask_client, member, stop_grace=0.5) == [2, 2]


def test_a_worker_that_is_needed_and_whose_member_stays_stuck_is_restarted(tmp_path, monkeypatch, caplog):
    def member(group):
        if not first_time(tmp_path / f"ran{group.rank}"):
            return group.size
        if group.rank == 0:
            os.read(os.pipe()[0], 1)  # no exception reaches a thread in a system call
        wait_until((tmp_path / "ran0").exists)
        raise ValueError("bad batch")

    monkeypatch.setattr("rdzv.dask.workers._STUCK_SECONDS", 0)
    with local_cluster() as client:
        assert run_gang(client, member, size=2, stop_grace=0.5) == [2, 2]
    assert "was stuck and held up a gang, so it has been restarted" in caplog.text


def test_a_worker_whose_member_cannot_be_stopped_is_left_out(dask_client, tmp_path):
    def member(group):
        if group.size == 1:
            return group.name
        if group.rank == 0:
            os.read(os.open(tmp_path / "pipe", os.O_RDONLY), 1)  # no exception reaches a thread in a system call
        raise ValueError("bad batch")

    os.mkfifo(tmp_path / "pipe")
    try:
        assert run_gang(dask_client, member, stop_grace=0.5, timeout=10) == [max(dask_client.nthreads())]
    finally:
        os.close(os.open(tmp_path / "pipe", os.O_WRONLY | os.O_NONBLOCK))


@pytest.mark.parametrize("size", [None, 2])
def test_a_worker_is_taken_back_once_its_member_has_stopped(dask_client, tmp_path, caplog, size):
    def member(group):
        if not first_time(tmp_path / f"ran{group.rank}"):
            return group.size, group.job.rpartition(".")[2]
        if group.rank == 0:
            os.read(os.open(tmp_path / "pipe", os.O_RDONLY), 1)
        raise ValueError("bad batch")

    os.mkfifo(tmp_path / "pipe")
    gang = in_background(run_gang, dask_client, member, size=size, stop_grace=0.5)
    try:
        wait_until(lambda: "does not stop" in caplog.text)
    finally:
        os.close(os.open(tmp_path / "pipe", os.O_WRONLY | os.O_NONBLOCK))
    assert gang.result(PATIENCE) == [(2, "attempt2")] * 2


@contextmanager
def worker_in_status(client, address, status):
    def enter(dask_worker, status):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if status == Status.paused else 0.8
        dask_worker.status = status

    def change_to(status):
        client.run(enter, status=status, workers=[address])
        wait_until(lambda: client.cluster.scheduler.workers[address].status == status)

    change_to(status)
    try:
        yield
    finally:
        change_to(Status.running)


@pytest.mark.parametrize(("status", "word"), [(Status.paused, "paused"), (Status.closing_gracefully, "retiring")])
def test_a_paused_or_retiring_worker_is_not_chosen(dask_client, status, word):
    unfit, fit = sorted(dask_client.nthreads())
    data = rdzv.dask.local_partitions(dask_client.scatter([word], workers=[unfit]))  # which would have it preferred
    gang = functools.partial(run_gang, dask_client, lambda group, parts: [group.name, *parts], data, max_restarts=0)
    with worker_in_status(dask_client, unfit, status):
        assert gang(size=1) == gang() == [[fit, word]]
        with pytest.raises(rdzv.Timeout, match=rf"needs 2, and the cluster has 1, not counting {unfit} \({word}\)"):
            gang(size=2, timeout=0.2)


def test_a_gang_waits_for_a_paused_worker_that_it_needs(dask_client):
    with worker_in_status(dask_client, min(dask_client.nthreads()), Status.paused):
        gang = in_background(run_gang, dask_client, sum_ranks, size=2, max_restarts=0)
        wait_until(lambda: "rdzv-server" in rdzv_threads())
    assert gang.result(PATIENCE) == [(0, 3), (1, 3)]


@pytest.mark.parametrize("blamed", [0, 7])
def test_the_failure_of_another_job_is_a_members_own_exception(dask_client, blamed):
    def member(group):
        if group.rank == 1:
            raise rdzv.GroupFailed("the inner job failed", blamed, "inner", kind="raised")
        group.barrier()

    with pytest.raises(rdzv.GroupFailed) as failed:
        run_gang(dask_client, member, max_restarts=1)
    assert (failed.value.args, failed.value.rank) == (("the inner job failed",), blamed)


def test_a_dead_worker_is_the_cause_and_leaves_no_pin(dask_client, tmp_path):
    def member(group):
        if group.rank == 0:
            die()
        try:
            group.barrier()
        except rdzv.GroupFailed as failure:
            (tmp_path / f"heard-{failure.kind}-{failure.rank}").touch()
            raise

    with pytest.raises(rdzv.GroupFailed) as failed:
        run_gang(dask_client, member, max_restarts=0)
    assert (failed.value.kind, failed.value.rank) == ("died", 0)
    assert names_in(tmp_path, "heard*") == ["heard-died-0"]
    assert not dask_client.cluster.scheduler.unrunnable


def test_a_worker_that_dies_before_its_member_joins_frees_the_others(dask_client, tmp_path):
    def occupy():
        (tmp_path / "occupied").touch()
        threading.Event().wait()

    busy, free = dask_client.nthreads()
    blocker = dask_client.submit(occupy, workers=[busy])
    wait_until((tmp_path / "occupied").exists)
    gang = in_background(run_gang, dask_client, lambda group: group.name, size=2, timeout=10 * PATIENCE)
    wait_until(lambda: "rdzv" in dask_client.run(rdzv_threads)[free])
    kill_worker(dask_client, busy)
    assert set(gang.result(PATIENCE)) == set(dask_client.nthreads())
    blocker.cancel()


def test_a_frozen_worker_is_left_out(dask_client, tmp_path):
    def member(group):
        if group.rank == 1:
            freeze(tmp_path)
        return sum_ranks(group)

    workers = dask_client.nthreads()
    with thawed_afterwards(tmp_path):
        assert run_gang(dask_client, member, ttl=3, stop_grace=0) == [(0, 1)]
        assert dask_client.nthreads() == workers  # it is in nobody's way, so it is not restarted


def test_a_frozen_worker_with_scattered_data_is_waited_for_and_not_restarted(dask_client, tmp_path, caplog):
    def member(group, partitions):
        if group.rank == 1 and first_time(tmp_path / "froze"):
            freeze(tmp_path)
        group.barrier()
        return [group.job.rpartition(".")[2], *partitions]

    workers = sorted(dask_client.nthreads())
    data = rdzv.dask.local_partitions([dask_client.scatter(worker, workers=[worker]) for worker in workers])
    with thawed_afterwards(tmp_path):
        gang = in_background(run_gang, dask_client, member, data, ttl=3, stop_grace=0)
        wait_until(lambda: "is not safe to restart" in caplog.text)
    assert gang.result(PATIENCE) == [["attempt2", worker] for worker in workers]


def test_two_gangs_run_at_once_on_workers_with_one_thread(dask_client, tmp_path):
    def member(group, gang):
        (tmp_path / f"{gang}{group.rank}").touch()
        wait_until(lambda: len(names_in(tmp_path, "*")) == 4)
        return sum_ranks(group)

    gangs = [in_background(run_gang, dask_client, member, name, max_restarts=0) for name in "ab"]
    assert [gang.result(PATIENCE) for gang in gangs] == [[(0, 3), (1, 3)]] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_gang_ends_with_its_driver(dask_client, processes, tmp_path, number):
    source = """
        import functools, pathlib, signal, sys
        from distributed import Client
        from rdzv.dask import run_gang
        from tests.backends.test_dask_gangs import run_for_ever

        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_gang(Client(sys.argv[1]), functools.partial(run_for_ever, pathlib.Path(sys.argv[2])), stop_grace=0)
    """
    driver = processes.python(source, dask_client.scheduler.address, tmp_path, cwd=ROOT)
    wait_until(lambda: len(names_in(tmp_path, "started*")) == 2)
    assert "rdzv-server" in rdzv_threads()  # here, in the scheduler's process, and not in the driver's
    driver.signal(number)
    driver.wait()
    wait_until(lambda: len(names_in(tmp_path, "stopped*")) == 2 and "rdzv-server" not in rdzv_threads())


def test_the_private_server_needs_its_token_and_everything_stays_on_loopback(dask_client, tmp_path):
    def member(group):
        (tmp_path / f"started{group.rank}").touch()
        wait_until((tmp_path / "go").exists)

    before = listeners()
    gang = in_background(run_gang, dask_client, member)
    wait_until(lambda: len(names_in(tmp_path, "started*")) == 2)
    (server,) = listeners() - before
    everyone = (listeners() - before).union(*map(listeners, dask_client.run(os.getpid).values()))
    with pytest.raises(rdzv.AuthError), rdzv.Store("job", endpoint=f"{server.ip}:{server.port}") as store:
        store.keys()
    (tmp_path / "go").touch()
    gang.result(PATIENCE)
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in everyone)
    assert listeners() <= before


def test_the_users_server_is_used_and_its_token_shows_nowhere(dask_client):
    token = "s3cret-" + os.urandom(4).hex()

    def member(group):
        raise ValueError("bad batch")

    with rendezvous.serve(token=token) as server:
        gang = functools.partial(run_gang, dask_client, endpoint=server.endpoint, max_restarts=0)
        assert gang(sum_ranks, token=token) == [(0, 3), (1, 3)]
        with pytest.raises(rdzv.AuthError) as refused:
            gang(sum_ranks, token=token + "x")
        with pytest.raises(ValueError, match="bad batch") as raised:
            gang(member, token=token)
    scheduler = dask_client.cluster.scheduler
    errors = traceback.format_exception(refused.value) + traceback.format_exception(raised.value)
    shown = repr([dask_client.get_worker_logs(), dask_client.get_scheduler_logs(), scheduler.transition_log, errors])
    assert "Compute Failed" in shown
    assert token not in shown + repr(dask_client.get_events())


def test_the_users_server_may_speak_tls(dask_client, tmp_path):
    authority = trustme.CA()
    ca, cert, key = (tmp_path / name for name in ("ca.pem", "cert.pem", "key.pem"))
    issued = authority.issue_cert("127.0.0.1", "rdzv.test")
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)

    with rendezvous.serve(tls_cert=cert, tls_key=key) as server:
        gang = functools.partial(run_gang, dask_client, sum_ranks, endpoint=server.endpoint, max_restarts=0, timeout=20)
        assert gang(tls=ca) == gang(tls=rdzv.Tls(ca, server_name="rdzv.test")) == [(0, 3), (1, 3)]
        for untrusting in (True, rdzv.Tls(ca, server_name="other.test")):
            with pytest.raises(rdzv.Error, match="certificate"):
                gang(tls=untrusting, timeout=5)
        with pytest.raises(ValueError, match="cannot read the TLS file"):
            gang(tls=tmp_path / "missing.pem")

        dask_client.run(lambda: os.environ.update(RDZV_TLS_CA=str(ca)))
        try:
            assert gang() == [(0, 3), (1, 3)]
            assert run_gang(dask_client, sum_ranks, max_restarts=0) == [(0, 3), (1, 3)]  # a private server has no TLS
        finally:
            dask_client.run(lambda: os.environ.pop("RDZV_TLS_CA"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": (3, 2)}, ValueError, "min <= max"),
        ({"size": (1, 2, 3)}, ValueError, r"a number or \(min, max\)"),
        ({"size": "2"}, TypeError, "size must be an integer"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be 0 or more"),
        ({"timeout": "soon"}, TypeError, "timeout must be seconds"),
        ({"stop_grace": -1}, ValueError, "stop_grace must be 0 or more"),
        ({"token": "secret"}, ValueError, "a token, insecure or TLS needs its endpoint"),
        ({"tls": True}, ValueError, "a token, insecure or TLS needs its endpoint"),
        ({"endpoint": "http://host"}, ValueError, "is not host:port"),
    ],
)
def test_bad_options_are_refused(dask_client, options, error, message):
    with pytest.raises(error, match=message):
        run_gang(dask_client, sum_ranks, **options)


def test_a_bad_client_or_function_is_refused(dask_client):
    with pytest.raises(TypeError, match=r"must be a distributed\.Client, not function"):
        run_gang(sum_ranks, dask_client)
    with pytest.raises(TypeError, match="must be a function of the group, not str"):
        run_gang(dask_client, "train")
    with pytest.raises(TypeError, match="serialize"):
        run_gang(dask_client, print, threading.Lock())


def test_the_page_has_every_public_name():
    functions = [getattr(rdzv.dask, name) for name in rdzv.dask.__all__]
    names = {*rdzv.dask.__all__, *(name for each in functions for name in inspect.signature(each).parameters)}
    page = (ROOT / "docs" / "dask.md").read_text()
    assert not {name for name in names if f"`{name}" not in page}
