import hashlib
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

import rdzv
import rendezvous
from tests.support.manual import shown
from tests.support.processes import BIN
from tests.support.programs import need
from tests.support.service import Service
from tests.support.waiting import PATIENCE, in_background, join_all, on_each, wait_until
from tests.support.wire import Wire, assert_heartbeats_and_reads_keep, frame

MIB = 2**20


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def service(processes, folder, monkeypatch):
    running = Service(processes, f"--state-dir={folder}")
    monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
    return running


@pytest.fixture
def filled(folder):
    with rendezvous.serve(state_dir=folder) as server, rdzv.Store("job", endpoint=server.endpoint) as store:
        for index in range(50):
            store.set(f"key{index}", f"value{index}".encode() * 100)
    return folder / "state.db"


def contents(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def refusal(processes, folder):
    before = contents(folder)
    server = processes.start(BIN / "rdzv-server", "--port=0", f"--state-dir={folder}")
    assert server.wait() == 1
    assert contents(folder) == before
    assert (server.stdout, server.stderr.count("\n")) == ("", 1)
    return server.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_everything_is_back_after_a_restart_and_calls_carry_on(service, number):
    store, groups = rdzv.Store("job"), join_all(3)
    store.multi_set({"key": b"value", "gone": b""})
    store.delete("gone")
    store.queue_push("queue", b"item")
    assert groups[0].store.add("count", 5) == 5
    with pytest.raises(rdzv.Timeout):
        groups[0].barrier(timeout=0.1)
    gathering, getting = in_background(groups[1].all_gather, "one"), in_background(store.get, "later")

    service.restart(number)
    assert (store.keys(), store.queue_pop("queue"), groups[1].store.add("count", 1)) == (["key"], b"item", 6)
    with pytest.raises(rdzv.Timeout) as waited:
        groups[1].barrier(timeout=0.1)
    assert waited.value.missing == [2]
    groups[2].barrier()
    assert on_each(groups[::2], lambda group: group.all_gather(group.rank)) == [[0, "one", 2]] * 2
    store.set("later", b"now")
    assert (gathering.result(PATIENCE), getting.result(PATIENCE)) == ([0, "one", 2], b"now")

    groups[1].abort("again")
    service.restart(number)
    groups = on_each(groups, rdzv.Group.rejoin)
    assert [(group.generation, group.rank, group.restarts) for group in groups] == [(2, rank, 1) for rank in range(3)]
    on_each(groups, rdzv.Group.close)
    service.restart(number)
    with rdzv.join("job", size=1) as group:
        assert group.generation == 3


def test_a_request_that_was_applied_before_a_kill_is_not_applied_again(service):
    secret, request = os.urandom(16), frame(1, 0, "add", [0, "count", 1])
    for attempt in (1, 2):
        with Wire(service.active().port).greet(session=secret, attempt=attempt) as wire:
            wire.socket.sendall(request)
            assert wire.read() == [1, "ok", 1]
            service.restart()


def test_heartbeats_and_reads_write_nothing(service, folder):
    assert_heartbeats_and_reads_keep(lambda: contents(folder), service.active().port)


def test_many_writes_share_a_commit(service, folder):
    with Wire(service.active().port).greet() as wire:
        wire.socket.sendall(b"".join(frame(index + 1, index, "add", [0, "count", 1]) for index in range(1000)))
        assert [wire.read()[2] for _ in range(1000)] == list(range(1, 1001))
    with closing(sqlite3.connect(folder / "state.db")) as database:
        assert database.execute("SELECT count(*) FROM piece").fetchone()[0] < 250


@pytest.mark.long
def test_the_folder_follows_the_live_state(service, folder):
    with rdzv.Store("job") as store:
        for index in range(100):
            store.set("hot", bytes([index]) * MIB)
        wait_until(lambda: store.add("nudge") and size_of(folder) < 12 * MIB)
        store.multi_set({f"key{index}": bytes(MIB) for index in range(40)})
        assert size_of(folder) > 40 * MIB
        service.restart()
        for index in range(40):
            assert store.delete(f"key{index}")
        wait_until(lambda: store.add("nudge") and size_of(folder) < 12 * MIB)
        service.restart()
        assert (store.keys(), store.get("hot")) == (["hot", "nudge"], bytes([99]) * MIB)


def test_a_second_server_on_the_folder_is_refused(service, processes, folder):
    assert f"another rdzv server is using the state in {folder}" in refusal(processes, folder)
    with rdzv.Store("job") as store:
        assert store.add("count") == 1


def test_a_newer_format_is_refused_by_name(processes, filled, folder):
    with closing(sqlite3.connect(filled)) as database:
        database.execute("PRAGMA user_version = 4")
    assert "has format version 4, and this server knows only up to 3" in refusal(processes, folder)


def _delete_a_piece(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM piece WHERE key = '00000000000000000020.log'")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes().replace(b"value25", b"value52", 1)),
        lambda path: path.write_bytes(path.read_bytes()[:-5000]),
        lambda path: path.write_bytes(path.read_bytes()[:-4096] + bytes(4096)),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"notes\n" * 1000),
        _delete_a_piece,
    ],
    ids=["altered", "cut", "zeroed", "emptied", "foreign", "gap"],
)
def test_damage_is_refused_by_name(processes, filled, folder, damage):
    damage(filled)
    assert f"the state in {folder} is damaged" in refusal(processes, folder)


def test_a_file_in_place_of_the_folder_is_refused(filled):
    with pytest.raises(rendezvous.BadState, match="it is a file, not a folder"):
        rendezvous.serve(state_dir=filled)


def test_lowered_limits_lose_nothing(filled, folder):
    with rendezvous.serve(state_dir=folder, max_total_bytes=100, max_value_bytes=10) as server:
        assert len(rdzv.Store("job", endpoint=server.endpoint).get("key7")) == 600


def test_the_documented_backup_works_on_a_busy_server(service, processes, folder, tmp_path):
    need("sqlite3")
    (copy := tmp_path / "copy").mkdir()
    with rdzv.Store("job") as store:
        store.set("large", bytes(4 * MIB))
        before = store.add("count")
        backup = shown("reliability.md", "sqlite3").replacing({"DIR": folder}).start(processes, cwd=copy)
        while backup.process.poll() is None:
            store.add("count")
        backup.succeeds()
    with rendezvous.serve(state_dir=copy) as server, rdzv.Store("job", endpoint=server.endpoint) as store:
        assert (store.get("large"), int(store.get("count")) >= before) == (bytes(4 * MIB), True)


@pytest.mark.long
def test_a_file_that_is_locked_at_the_start_is_checked_all_the_same(processes, filled, folder):
    with closing(sqlite3.connect(filled, isolation_level=None)) as database:
        database.executescript("PRAGMA user_version = 4; BEGIN EXCLUSIVE")
        server = processes.server(f"--state-dir={folder}")
        server.expect("another program has locked", "stderr")
    assert server.wait() == 1
    assert "has format version 4" in server.stderr


def test_a_full_disk_acknowledges_nothing_and_service_resumes_with_room(processes, folder):
    need("unshare", "mount")
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a small disk of its own needs root")
    folder.mkdir()
    on_small_disk = 'mount -t tmpfs -o size=4m tmpfs "$0" && head -c 2m /dev/zero >"$0/ballast" && exec "$@"'
    command = ("unshare", "--mount", "sh", "-c", on_small_disk, folder, BIN / "rdzv-server")
    server = processes.server(f"--state-dir={folder}", command=command)
    with rdzv.join("job", size=1, endpoint=server.endpoint) as group:
        group.store.set("small", b"value")
        with rdzv.Store("job", endpoint=server.endpoint) as store, pytest.raises(rdzv.Unavailable):
            store.set("large", bytes(3 * MIB), timeout=2)
        server.expect(f"not active: the disk that holds the state in {folder} is full", "stderr")
        with rdzv.Store("job", endpoint=server.endpoint) as store:
            assert store.keys() == []
            waiting = in_background(store.set, "large", bytes(3 * MIB))
            os.unlink(f"/proc/{server.pid}/root{folder}/ballast")
            waiting.result(PATIENCE)
        assert group.store.get("small") == b"value"


def test_a_connection_is_read_again_after_each_wait_for_a_journal_that_stays_behind(folder, monkeypatch):
    monkeypatch.setattr("rendezvous.server.driver._BACKLOG_BYTES_MAX", -1)
    with rendezvous.serve(state_dir=folder) as server, Wire(server.port).greet() as wire:
        assert [wire.call("add", 0, "count", 1) for _ in range(3)] == [["ok", count] for count in (1, 2, 3)]
