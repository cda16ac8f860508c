"""An agent's relay."""

import asyncio
import random
import signal
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch.distributed as dist

import rdzv
from rdzv.handoff.relay.merging import Merger
from rdzv.protocol.framing import FrameReader, decode_request
from rdzv.protocol.tcpstore import READY, decode_blobs, encode_blob
from rendezvous.agent.bridges.relay import Relay
from tests.support.gangs import GLOO_WORKER, cause, finish, reduced
from tests.support.processes import python
from tests.support.proxy import Proxy
from tests.support.relays import RelayThread, tunnel_of
from tests.support.tcpstore import APPEND, GET, SET, WAIT, RawClient, stock_client
from tests.support.versions import BATCHED_GLOO
from tests.support.waiting import in_background, join_all, on_each, parked, peek, until, wait_until


@pytest.fixture
def relayed():
    """Opens a relay for a group, and returns its port."""
    opened = []

    def relay(group):
        opened.append((RelayThread(group, print), group))
        return opened[-1][0].address[1]

    yield relay
    for relay, _ in opened:
        relay.stop()
    on_each([group for _, group in opened], lambda group: group.leave())


def test_nccls_check_reaches_the_server_once_a_host_and_still_sees_a_write(server, relayed):
    here, there = join_all(2, ttl=600)
    port = relayed(here)
    ranks = [stock_client(port) for _ in range(8)]
    assert not ranks[0].check(["exception_dump"])
    wait_until(lambda: parked(server) == 1)
    sent = here.traffic.messages_sent
    assert not any(rank.check(["exception_dump"]) for rank in ranks for _ in range(20))
    assert here.traffic.messages_sent == sent

    stock_client(relayed(there)).set("exception_dump", "5")
    wait_until(lambda: here.traffic.messages_sent > sent or ranks[1].check(["exception_dump"]))
    assert [(rank.check(["exception_dump"]), rank.get("exception_dump")) for rank in ranks] == [(True, b"5")] * 8


def test_a_get_is_one_request_and_eight_that_wait_share_it(server, relayed, monkeypatch):
    here, there = join_all(2, ttl=600)
    port, started, start = relayed(here), [], Merger.start
    monkeypatch.setattr(Merger, "start", lambda *arguments: (start(*arguments), started.append(True)))
    with ExitStack() as stack:
        sent, workers = here.traffic.messages_sent, [stack.enter_context(RawClient(port)) for _ in range(8)]
        for worker in workers:
            worker.send(WAIT, [b"id"])
        wait_until(lambda: len(started) == 8 and parked(server) == 1)
        there.store.set("id", "7")
        for worker in workers:
            assert worker.read(1) == READY
            worker.send(GET, b"id")
            assert worker.read(9) == encode_blob(b"7")
        assert here.traffic.messages_sent <= sent + 2  # Those that began just before the write ask again.

        there.store.set("id", "8")
        workers[0].send(GET, b"id")
        assert workers[0].read(9) == encode_blob(b"8")
    there.leave()


@pytest.mark.needs_torch("Store.queue_pop")
def test_each_item_in_a_queue_goes_to_one_of_the_workers_that_wait(server, relayed, monkeypatch):
    here, there = join_all(2, ttl=600)
    port, pusher, started, start = relayed(here), stock_client(relayed(there)), [], Merger.start
    workers = [stock_client(port) for _ in range(4)]
    monkeypatch.setattr(Merger, "start", lambda *arguments: (start(*arguments), started.append(True)))
    pops = [in_background(worker.queue_pop, "q", True) for worker in workers]
    wait_until(lambda: len(started) == 4 and parked(server) == 1)
    for number in range(4):
        pusher.queue_push("q", str(number))
        wait_until(lambda: sum(each.done() for each in pops) > number)  # noqa: B023
    assert sorted(each.result() for each in pops) == [b"0", b"1", b"2", b"3"]


def test_a_worker_sees_its_own_write_of_that_key_at_once(server, relayed):
    store = stock_client(relayed(*join_all(1)))
    for _ in range(20):
        assert [store.check(["exception_dump"]) for _ in range(2)] == [False, False]
        store.set("exception_dump", "")
        assert (store.check(["exception_dump"]), store.delete_key("exception_dump")) == (True, True)


@pytest.mark.needs_torch("Store.barrier")
def test_calls_take_effect_once_over_a_session_that_keeps_breaking(proxy, relayed):
    ports = [relayed(group) for group in join_all(2, endpoint=proxy.endpoint, reconnect_grace=60)]
    chance = random.Random(2)
    proxy.cut_after = lambda direction: chance.random() < 0.03

    def work(port):
        store = stock_client(port)
        for step in range(1, 21):
            store.append("log", "x")
            store.barrier(f"step{step}", 4)
            assert (store.add(f"step{step}", 0), len(store.get("log")) >= 4 * step) == (4, True)
        return store

    assert on_each(ports * 2, work)[0].get("log") == b"x" * 80
    assert proxy.connections > 6


def test_a_workers_timeout_holds_while_the_server_is_frozen(daemon, relayed):
    store = stock_client(relayed(*join_all(1)))
    daemon.signal(signal.SIGSTOP)
    with pytest.raises(dist.DistStoreError):
        store.wait(["k"], timedelta(milliseconds=50))
    daemon.signal(signal.SIGCONT)
    assert store.add("n", 1) == 1


async def test_the_last_writes_of_a_finished_host_arrive_though_the_server_was_frozen(daemon, monkeypatch):
    monkeypatch.setattr("rendezvous.agent.bridges.relay._DRAIN_SECONDS", 0)
    finished, running = join_all(2)
    relay = Relay(tunnel_of(finished), pytest.fail, is_open=False)
    await relay.start()
    daemon.signal(signal.SIGSTOP)
    with RawClient(relay.port) as worker:
        await until(lambda: relay.connections)
        for _ in range(500):
            worker.send(APPEND, b"log", b"x")
        worker.send(SET, b"done", b"")
    await relay.stop(drain=True)
    daemon.signal(signal.SIGCONT)
    await asyncio.to_thread(running.store.wait, "done")
    assert running.store.get("log") == b"x" * 500
    await until(lambda: not relay.connections)
    on_each([finished, running], lambda group: group.close())


def test_the_end_of_the_generation_ends_a_wait_and_the_next_starts_empty(server, relayed):
    (group,) = join_all(1)
    store = stock_client(relayed(group))
    store.set("k", "old")
    assert group.store.get("/k") == b"old"
    waiting = in_background(store.get, "never")
    wait_until(lambda: parked(server) == 1)
    following = group.rejoin()
    assert isinstance(waiting.exception(60), dist.DistNetworkError)
    assert stock_client(relayed(following)).num_keys() == 0


@pytest.mark.long
def test_a_gang_on_relays_has_one_connection_a_host_and_recovers(server, processes):
    options = ("--job", "job", "--nnodes", 2, "--store", "RELAY")
    worker = ["sh", "-c", 'echo at $MASTER_ADDR:$MASTER_PORT; exec "$@"', "wrapper", *GLOO_WORKER]
    agents = [
        processes.agent(*options, "--host", host, "--nproc-per-node", count, worker=worker)
        for host, count in [("a", 2), ("b", 1)]
    ]
    reduced(agents[1], 1, 2, 3)
    assert peek(server, lambda core: len(core.sessions)) == 2
    (processes.folder / "raise-1-2").touch()
    assert cause(agents[0], 1).endswith("ValueError: bad batch")
    reduced(agents[0], 2, 0, 3)
    assert finish(processes, agents)
    assert len({line for line in agents[1].stdout.splitlines() if " at 127.0.0.1:" in line}) == 2


@pytest.mark.long
@pytest.mark.parametrize(("variables", "batched"), [({}, True), ({"GLOO_ENABLE_STORE_V2_API": "0"}, False)])
@pytest.mark.needs_torch(BATCHED_GLOO)
def test_gloo_takes_the_batched_path_unless_told_otherwise(server, processes, variables, batched):
    worker = python("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
    """)
    with Proxy(server.port, framed=False) as proxy:
        options = ("--job", "job", "--endpoint", proxy.endpoint, "--store", "relay", "--nproc-per-node", 3)
        processes.agent(*options, worker=worker, env=variables).succeeds()
    (reader := FrameReader()).feed(bytes(proxy.sent))
    requests = [decode_request(frame, 100) for frame in iter(reader.next_frame, None)]
    commands = [arguments for *_, operation, arguments in requests if operation == "tcpstore"]
    fetched = [len(list(decode_blobs(values[0]))) for _, name, _, values, _ in commands if name == "fetch"]
    assert set(fetched) == {3 if batched else 1}
    assert len(commands) <= 2 * 3 + 2 * (
        3 if batched else 2 * 3**2
    )  # An add and a set each; a wait may be asked again.


def test_hosts_that_disagree_on_the_store_are_told(server, processes):
    first = processes.agent("--job", "job", "--nnodes", 2, worker="true")
    wait_until(lambda: parked(server) == 1)
    second = processes.agent("--job", "job", "--nnodes", 2, "--store", "relay", worker="true")
    assert second.wait() == 5
    assert "with store=relay, but" in second.stderr
    rdzv.join("job", size=2).close()
    assert first.wait() == 0
