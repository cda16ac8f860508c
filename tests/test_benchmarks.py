"""The replay of process groups and the largest job, at small sizes."""

import re

import pytest

from loadtest import network, recovery
from loadtest.figures import report
from loadtest.groups import replay, scripts, traffic
from loadtest.healing import snapshots
from loadtest.million import runs
from loadtest.side_by_side import start
from loadtest.side_by_side.contenders import Cost
from loadtest.side_by_side.driver import Driver
from rdzv.protocol.tcpstore import CommandReader
from rendezvous.core.base.limits import Limits
from tests.support.proxy import Proxy
from tests.support.relays import RelayThread
from tests.support.tcpstore import stock_server
from tests.support.versions import BATCHED_GLOO
from tests.support.waiting import join_all, on_each

JOBS = (traffic.groups_of_whole_hosts, traffic.groups_across_hosts)


@pytest.mark.long
@pytest.mark.needs_torch(BATCHED_GLOO)
def test_the_replayed_traffic_is_what_real_gloo_workers_send(processes):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for ranks in ([0, 1], [1, 2]):
            dist.new_group(ranks)
        dist.barrier()
        dist.destroy_process_group()
    """
    store = stock_server()
    variables = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    variables["GLOO_ENABLE_STORE_V2_API"] = 1
    with Proxy(store.port, framed=False) as proxy:
        ports = store.port, proxy.endpoint.split(":")[1], store.port
        workers = [
            processes.python(source, env=variables | {"RANK": rank, "MASTER_PORT": port})
            for rank, port in enumerate(ports)
        ]
        for worker in workers:
            worker.succeeds()
    (reader := CommandReader(Limits().tcpstore_bounds)).feed(bytes(proxy.sent))
    recorded = [(name, keys, list(map(len, values))) for name, keys, values, _ in iter(reader.next_command, None)]

    replayed = [("validate", [], []), ("ping", [], [4]), ("add", [b"init/"], [])]
    for own_key, keys, size in traffic.gloo(b"", 1, 3), traffic.gloo(b"1//", 1, 2), traffic.gloo(b"2//", 0, 2):
        replayed += [("set", [own_key], [size]), ("wait", list(keys), []), ("multi_get", list(keys), [])]
    assert recorded == replayed


@pytest.mark.parametrize("size", [8, 128, 129, 4000, 32_000])
def test_each_of_nccls_ids_has_one_root(size):
    exchanges = [traffic.nccl(b"", rank, size) for rank in range(size)]
    assert tuple(each.own_key for each in exchanges if each.own_key) == exchanges[0].keys


@pytest.mark.parametrize("job", JOBS)
def test_real_relays_give_the_stock_replies_in_no_more_requests_than_the_replay_has(proxy, job):
    proxy.delay = 0.02  # as from a busy server
    groups, workers = join_all(8, endpoint=proxy.endpoint, ttl=600), scripts.of_workers(job, 8)
    relays, before = [RelayThread(group, pytest.fail) for group in groups], proxy.frames["up"]

    def run_host(index):
        with Driver(relays[index].address[1], 8) as driver:
            driver.run(workers[8 * index : 8 * index + 8])

    on_each(range(8), run_host)
    requests = proxy.frames["up"] - before
    for relay in relays:
        relay.stop()
    on_each(groups, lambda group: group.close())
    assert requests <= sum(len(write) for host in range(8) for write in scripts.relayed(job, 8, host))


@pytest.mark.parametrize(("ours", "met"), [(0.2, 6), (0.4, 4), (0.9, 2), (1.1, 0)])
def test_a_verdict_follows_from_what_was_measured(monkeypatch, capsys, ours, met):
    monkeypatch.setattr(replay, "prepare_for", lambda hosts: None)
    monkeypatch.setattr(replay, "_cost", lambda server, *_: Cost(1 if server is replay.stock_server else ours, 0, 0, 0))
    assert report(replay.benchmark(1, hosts=8)) is (met == 6)
    assert capsys.readouterr().out.count("\nmet: ") == met


@pytest.mark.long
def test_the_replays_verdicts_are_of_the_figures_that_it_shows(monkeypatch):
    monkeypatch.setattr(replay, "prepare_for", lambda hosts: None)
    monkeypatch.setattr(replay, "_JOBS", {"All groups": traffic.groups_across_hosts})
    text, verdicts = replay.benchmark(1, hosts=24)
    ratio = re.search(r"groups: relays \| [^|]+ \| ([\d.]+) \|", text)[1]
    assert f"All groups: the time of relays over TCPStore's is at most 0.3 ({ratio})" in verdicts


@pytest.mark.long
def test_each_phase_of_a_large_job_is_measured():
    results = runs.run(runs.in_memory, 6000)
    assert list(results) == ["Start", "Barrier", "A heartbeat", "Mass failure", "Start with `--state-dir`", "Restore"]
    assert all(each.cpu_microseconds > 0 for each in results.values())


def test_the_benchmark_of_the_network_check_comes_to_its_verdicts(capsys):
    assert (len(network.benchmark(1)[1]), capsys.readouterr().out) == (2, "")


@pytest.mark.long
@pytest.mark.wide
def test_a_host_holds_four_times_its_state():
    text, verdicts = snapshots.benchmark(1, 10**8)
    assert "| An agent's slots, GB | 0.400 |" in text
    assert list(verdicts.values())[-1]


@pytest.mark.long
def test_each_contender_starts_a_small_job(monkeypatch):
    monkeypatch.setattr(start, "_STARTS_PER_RUN", 1)
    text, verdicts = start.benchmark(1, hosts=20)
    assert (len(re.findall(r"\| \d+ \(", text)), len(verdicts)) == (14, 3)


@pytest.mark.long
def test_the_benchmark_of_recovery_comes_to_its_verdicts(monkeypatch):
    monkeypatch.setattr(recovery, "_HOSTS", 20)
    monkeypatch.setattr(recovery, "prepare_for", lambda hosts: None)
    assert len(recovery.benchmark(1)[1]) == 3
