import json
import os
import signal
import sys

import pytest

import rendezvous
from loadtest import torchrun
from loadtest.hangs import healthy
from loadtest.healing import cluster
from loadtest.hosts import CheckFailed, Hosts, Plan
from loadtest.side_by_side import contenders, latency, native_scripts, running, stock_scripts
from loadtest.side_by_side.driver import Driver
from loadtest.soak import Sample, figures_of
from rendezvous.core.base.requests import OK
from rendezvous.core.membership import membership
from rendezvous.core.sync.round import Round
from tests.support.manual import shown
from tests.support.processes import ROOT
from tests.support.world import World


def loadtest(processes, *options):
    return processes.start(sys.executable, "-m", "loadtest", *options, cwd=ROOT)


def test_messages_and_bytes_per_host_do_not_grow_from_100_hosts_to_4000(processes):
    command = shown("testing.md", "loadtest --hosts 4000").adding("--json")
    small, large = (json.loads(command.replacing({"4000": hosts}).run(processes, cwd=ROOT)) for hosts in (100, 4000))
    assert [phase["name"] for phase in large["phases"]] == ["join", "barrier", "exit barrier"]
    assert large["server_cpu_seconds"] > 0
    # Hello, open, join, barrier, close and bye, and all but the last are answered. A slow machine adds heartbeats.
    heartbeats = large["seconds"] // 4.75
    assert 6 <= large["per_host"]["messages_sent"] <= small["per_host"]["messages_sent"] + heartbeats
    assert 5 <= large["per_host"]["messages_received"] <= small["per_host"]["messages_received"] + heartbeats
    for direction in ("bytes_sent", "bytes_received"):  # larger numbers take a byte or two more to write
        assert large["per_host"][direction] <= small["per_host"][direction] + 16 + 25 * heartbeats


@pytest.mark.long
def test_the_cores_work_per_host_does_not_grow_from_100_hosts_to_4000():
    def python_calls_per_host(size):
        world, calls = World(keep_rows=False), 0

        def count(frame, event, argument):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            members = world.group(size)
            pendings = [member.barrier() for member in members] + [member.close() for member in members]
        finally:
            sys.setprofile(None)
        assert {(pending.done, pending.error) for pending in pendings} == {(True, None)}
        assert {len(member.received) for member in members} == {5}
        return calls / size

    assert python_calls_per_host(4000) <= python_calls_per_host(100)


def test_the_table_for_a_server_started_elsewhere(server, processes):
    command = shown("testing.md", "loadtest --endpoint").replacing({"HOST:PORT": server.endpoint})
    run = command.adding("--hosts", 20, "--barriers", 2).start(processes, cwd=ROOT)
    for expected in ("20 hosts, 160 workers", "p99", "barrier 2", "exit barrier", "started elsewhere"):
        assert expected in run.succeeds()
    assert "20/20" in run.stderr


def test_a_failure_is_one_line(processes):
    run = loadtest(processes, "--hosts", 5, "--endpoint", "http://nowhere")
    assert (run.wait(), run.stderr.count("\n"), "tcp://" in run.stderr) == (1, 1, True)


async def test_it_notices_wrong_ranks(server, monkeypatch):
    monkeypatch.setattr(membership, "order_members", lambda profiles, *rest: profiles)
    with pytest.raises(CheckFailed, match=r"node\d+ got rank"):
        await Hosts(Plan(20, quiet=True), server.endpoint).run()


@pytest.mark.parametrize(("barriers", "name"), [(1, "the barrier"), (0, "the exit barrier")])
async def test_it_notices_a_barrier_that_opens_one_arrival_early(server, monkeypatch, barriers, name):
    arrive = Round.arrive

    def arrive_and_open_early(self, *arguments):
        arrive(self, *arguments)
        if len(self.absent) == 1:
            self.commit_all(OK)

    monkeypatch.setattr(Round, "arrive", arrive_and_open_early)
    with pytest.raises(CheckFailed, match=f"left {name} when 19 of 20 had arrived"):
        await Hosts(Plan(20, barriers=barriers, quiet=True), server.endpoint).run()


@pytest.mark.long
def test_the_light_drivers_scripts_are_understood_by_both_servers():
    assert contenders.on_stock(20, stock_scripts.linear_with_barrier).server_cpu > 0
    for measure in (contenders.on_rdzv, contenders.on_stock):
        assert measure(20).server_cpu > 0
    assert contenders.on_bare_server(20, stock_scripts.linear).server_cpu > 0


def test_the_light_driver_notices_wrong_ranks_and_wrong_replies(monkeypatch):
    monkeypatch.setattr(membership, "order_members", lambda profiles, *rest: profiles)
    with rendezvous.serve(token=native_scripts.TOKEN) as server, Driver(server.port, 20) as driver:
        driver.run(native_scripts.joins(20))
        with pytest.raises(CheckFailed, match=r"node\d+ was answered"):
            native_scripts.check_assignments(driver.kept)
        with pytest.raises(CheckFailed, match="the server answered"):
            driver.run([[native_scripts.call(2, "add", "count", 1, result=2)]])


@pytest.mark.long
def test_the_benchmarks_of_a_running_job_and_of_one_client_come_to_their_verdicts(monkeypatch):
    for module in (running, latency):
        monkeypatch.setattr(module, "prepare_for", lambda hosts: None)
    assert len(running.benchmark(1, hosts=20, heartbeat=0.1)[1]) == 5
    assert len(latency.benchmark(1, hosts=500)[1]) == 5


@pytest.mark.long
def test_a_start_up_of_agents_is_given_up_at_its_timeout():
    assert torchrun.start_up("c10d", 8, timeout=0.01) == 0.01
    assert not torchrun.is_given_up([torchrun.start_up("rdzv", 8)])


@pytest.mark.long
def test_a_short_soak_has_each_kind_of_failure(processes):
    soak = processes.start(sys.executable, "-m", "loadtest.soak", "--hosts=20", "--minutes=0", cwd=ROOT)
    assert "| Failures | 1 | 1 | 1 | 1 | 1 |" in soak.succeeds()


@pytest.mark.parametrize(
    ("leak", "verdicts"), [((0, 0), [True, True]), ((10**5, 0), [False, True]), ((0, 1), [True, False])]
)
def test_the_soak_notices_a_leak(leak, verdicts):
    samples = [Sample(60 * 10**6 + failures * leak[0], 4000 + failures * leak[1]) for failures in range(100)]
    assert list(figures_of(samples)[1].values()) == verdicts


@pytest.mark.long
@pytest.mark.needs_torch("2.13")
@pytest.mark.parametrize("kind", healthy.KINDS)
@pytest.mark.cases(long=["pipeline"])
def test_a_healthy_job_is_not_restarted(server, kind):
    soak = healthy.soak(server.endpoint, kind, seconds=10)
    assert (soak.epochs > 0, soak.restarts) == (True, 0)


@pytest.mark.long
def test_a_real_ddp_job_restarts_warm_and_its_hang_is_still_seen():
    flags, worker = ["--warm", "--hang-warning=2"], (cluster.PLAIN_WORKER, 10**6, 0.02)
    with cluster.running_cluster(flags, worker) as running:
        running.wait_for("ready for a warm start", 2)
        os.kill(running.worker_of(1)[1], signal.SIGKILL)
        running.wait_for(cluster.FIRST_STEP, 4)
        assert (len(running.found("the workers start warm")), running.found("cold")) == (2, [])
        running.wait_for("reached step", since=running.lines[-1].at)  # In its second step DDP also broadcasts.
        os.kill(running.worker_of(1)[1], signal.SIGSTOP)
        running.wait_for(
            r"rank 1 on node1 is stopped, while rank 0 waits in all_reduce .*resilient_ddp.py:\d+ in train"
        )
