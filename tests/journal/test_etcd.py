import asyncio
import os
import signal
import sqlite3
import urllib.error
from contextlib import closing

import pytest

import rdzv
import rdzv.aio
import rendezvous
from rendezvous.journal.storage import FORMAT_VERSION
from rendezvous.server.system import raise_descriptor_limit
from tests.support.etcd import Etcd
from tests.support.processes import BIN, ROOT, Processes
from tests.support.proxy import Proxy
from tests.support.service import Service, is_active
from tests.support.waiting import PATIENCE, in_background, join_all, on_each, wait_until
from tests.support.wire import Wire, assert_heartbeats_and_reads_keep

MIB = 2**20

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("etcd")) as processes:
        yield Etcd(processes)


@pytest.fixture
def prefix():
    return f"/{os.urandom(4).hex()}"


@pytest.fixture
def service(processes, etcd, prefix, monkeypatch):
    running = Service(processes, etcd.flag, f"--etcd-prefix={prefix}", servers=2)
    monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
    return running


def stored(etcd, prefix):
    return {key: value for key, value in etcd.everything().items() if key.startswith(prefix.encode())}


def test_one_is_active_and_the_standby_says_so(service):
    (standby,) = (server for server in service.servers if server is not service.active())
    for endpoint in (service.endpoint, f"{standby.endpoint},{service.active().endpoint}"):
        with rdzv.Store("job", endpoint=endpoint) as store:
            store.add("count")
    standby.expect("it is the standby", "stderr")
    with pytest.raises(rdzv.Unavailable, match=f"is not active: it is the standby .* port {service.active().port}"):
        rdzv.Store("job", endpoint=standby.endpoint).get("count", timeout=0.5)
    assert rdzv.Store("job").get("count") == b"2"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_calls_carry_on_through_a_failover_with_the_largest_value(service, number):
    groups, value = join_all(2), os.urandom(16 * MIB)
    groups[0].store.set("large", value)
    waiting = in_background(groups[0].all_gather, "first")
    service.restart(number)
    assert groups[1].all_gather("second") == waiting.result(PATIENCE) == ["first", "second"]
    assert groups[1].store.get("large") == value
    on_each(groups, rdzv.Group.close)


def answers_of_a_paused_leader(service, operation, *arguments):
    """The request lies in its socket when it wakes, before it can have heard of its successor."""
    with Wire(service.active().port).greet() as wire:
        assert wire.call("set", 0, "key", b"old") == ["ok", None]
        old = service.pause_past_takeover()
        with rdzv.Store("job", endpoint=service.active(other_than=old).endpoint) as store:
            store.set("key", b"new")
        wire.send(operation, 0, "key", *arguments, lane=1)  # on the last lane, a read would free a record, and write
        old.signal(signal.SIGCONT)
        return wire.read_to_end()


@pytest.mark.parametrize("request_", [("get",), ("set", b"stale")], ids=["read", "write"])
def test_a_paused_leader_acknowledges_nothing(service, request_):
    assert answers_of_a_paused_leader(service, *request_) == []
    service.restart(signal.SIGTERM)
    assert rdzv.Store("job").get("key") == b"new"


@pytest.mark.parametrize("bug", ["no_fence_on_reads", "no_fence_in_etcd"])
def test_without_the_fence_it_would(processes, etcd, prefix, bug):
    """The leader key is deleted here, which nothing but the fence can notice."""
    flags = (etcd.flag, f"--etcd-prefix={prefix}", "--etcd-lease-seconds=3600")
    answers = []
    for command in ([BIN / "python", "-m", "tests.proof.planted_bugs", bug], [BIN / "rdzv-server"]):
        server = Service(processes, *flags, command=command, env={"PYTHONPATH": ROOT}).active()
        with Wire(server.port).greet() as wire:
            wire.call("set", 0, "key", b"old")
            etcd.ask("kv/deleterange", key=f"{prefix}/leader".encode())
            wire.send("get", 0, "key", lane=1)
            answers.append(wire.read())
        server.signal(signal.SIGTERM)
        server.wait()
    assert answers == [[2, "ok", b"old"], None]


def test_a_leader_that_is_cut_off_from_etcd_gives_way(processes, etcd, prefix):
    with Proxy(int(etcd.urls[0].rpartition(":")[2]), framed=False) as proxy:
        first = Service(processes, f"--etcd={proxy.endpoint}", f"--etcd-prefix={prefix}").active()
        second = processes.server(etcd.flag, f"--etcd-prefix={prefix}")
        group = rdzv.join("job", size=1, endpoint=f"{first.endpoint},{second.endpoint}")
        group.store.add("count")
    with group:
        assert group.store.add("count") == 2
        assert is_active(second)
        first.expect("not active: it cannot reach etcd", "stderr")


def test_it_outlasts_the_loss_of_etcds_leader_and_of_its_quorum(processes):
    etcd = Etcd(processes)
    service = Service(processes, etcd.flag, servers=2)
    with rdzv.join("job", size=1, endpoint=service.endpoint) as group:
        lost = [leader := etcd.leader(), (leader + 1) % 3]
        etcd.members[lost[0]].end()
        assert group.store.add("count") == 1
        etcd.members[lost[1]].end()
        adding = in_background(group.store.add, "count")
        wait_until(lambda: not any(map(is_active, service.servers)))
        assert not adding.done()
        etcd.start(*lost)
        assert adding.result(PATIENCE) == 2


async def test_4000_joins_at_once_are_stored_and_taken_over(service):
    raise_descriptor_limit()
    options = {"size": 4000, "timeout": 150, "ttl": 600, "reconnect_grace": 600}
    groups = await asyncio.gather(*(rdzv.aio.join("job", name=f"m{index}", **options) for index in range(4000)))
    await asyncio.to_thread(service.restart, signal.SIGTERM)
    assert [member.name for member in await groups[0].members()] == [group.name for group in groups]
    await asyncio.gather(*(group.close() for group in groups))


def revision_of(etcd):
    return etcd.ask("kv/range", key=b"any")["header"]["revision"]


def test_heartbeats_and_reads_write_nothing(service, etcd, prefix):
    assert_heartbeats_and_reads_keep(lambda: stored(etcd, prefix), service.active().port)


def test_what_it_writes_is_compacted(service, etcd, prefix):
    revision = revision_of(etcd)
    with rdzv.Store("job") as store:
        for index in range(30):
            store.set("hot", bytes([index]) * MIB)
        wait_until(lambda: store.add("nudge") and sum(map(len, stored(etcd, prefix).values())) < 12 * MIB)
    with pytest.raises(urllib.error.HTTPError):
        etcd.ask("kv/range", key=b"any", revision=revision)


@pytest.mark.parametrize(
    ("key", "value", "told"),
    [
        ("format", b"4", "has format version 4"),
        ("journal/00000000000000000000.log/9", b"nonsense.", "is damaged: piece 00000000000000000000.log"),
        ("journal/notes", b"", "is damaged: it holds the stray key"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_and_left(processes, etcd, prefix, key, value, told):
    etcd.ask("kv/put", key=f"{prefix}/format".encode(), value=b"1")
    etcd.ask("kv/put", key=f"{prefix}/{key}".encode(), value=value)
    before = stored(etcd, prefix)
    server = processes.start(BIN / "rdzv-server", "--port=0", etcd.flag, f"--etcd-prefix={prefix}/")
    assert server.wait() == 1
    assert told in server.stderr.splitlines()[-1]
    assert stored(etcd, prefix) == before


def test_a_state_of_format_1_is_taken_over_and_marked_with_this_format(processes, etcd, prefix):
    etcd.ask("kv/put", key=f"{prefix}/format".encode(), value=b"1")
    with closing(sqlite3.connect(f"file:{ROOT}/tests/journal/formats/1/state.db?immutable=1", uri=True)) as database:
        for key, value in database.execute("SELECT key, value FROM piece"):
            etcd.ask("kv/put", key=f"{prefix}/journal/{key}/{len(value)}".encode(), value=value)
    service = Service(processes, etcd.flag, f"--etcd-prefix={prefix}")
    assert rdzv.Store("keys", endpoint=service.endpoint).add("count") == 22
    assert stored(etcd, prefix)[f"{prefix}/format".encode()] == b"%d" % FORMAT_VERSION


def test_a_state_past_the_default_limit_opens_whole(etcd, prefix, monkeypatch, caplog):
    monkeypatch.setattr("rendezvous.server.settings._ETCD_TOTAL_BYTES", 100_000)
    settings = {"etcd": ",".join(etcd.urls), "etcd_prefix": prefix}
    values = {f"key{index}": os.urandom(60_000) for index in range(4)}
    with rendezvous.serve(**settings, max_total_bytes="4GiB") as old, rdzv.Store("job", endpoint=old.endpoint) as store:
        for key, value in values.items():
            store.set(key, value)
    with rendezvous.serve(**settings) as new, rdzv.Store("job", endpoint=new.endpoint) as store:
        assert {key: store.get(key) for key in values} == values
        with pytest.raises(rdzv.LimitError, match="--max-total-bytes"):
            store.set("more", bytes(1000))
        for key in values:
            store.delete(key)
        store.set("more", bytes(1000))
    assert "past the limit of 100000 (--max-total-bytes): it is whole" in caplog.text


def test_a_full_etcd_acknowledges_nothing(processes):
    service = Service(processes, Etcd(processes, 1, f"--quota-backend-bytes={2 * MIB}").flag)
    with rdzv.Store("job", endpoint=service.endpoint) as store, pytest.raises(rdzv.Unavailable):
        store.set("large", bytes(8 * MIB), timeout=4)
    service.servers[0].expect("not active: etcd has reached its quota", "stderr")


def test_one_member_of_etcd_cannot_vouch_for_a_read(processes):
    """It may be cut off with a former leader, and not know of the next."""
    etcd = Etcd(processes)
    server = Service(processes, f"--etcd={etcd.urls[0]}", "--etcd-lease-seconds=3600").active()
    with Wire(server.port).greet() as wire:
        wire.call("set", 0, "key", b"old")
        for other in etcd.members[1:]:
            other.signal(signal.SIGSTOP)
        wire.send("get", 0, "key", lane=1)
        assert wire.read() is None
    server.expect("etcd is being asked again", "stderr")


def test_an_etcd_with_lowered_limits_is_named(processes):
    server = Service(processes, Etcd(processes, 1, "--max-request-bytes=300000").flag).active()
    with Wire(server.port).greet() as wire:
        wire.send("set", 0, "key", bytes(MIB))
        assert (wire.read(), server.wait()) == (None, 1)
    assert "--max-request-bytes" in server.stderr.splitlines()[-1]
