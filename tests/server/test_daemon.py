import asyncio
import signal
import socket
import sys

import psutil
import pytest

import rdzv
import rdzv.aio
import rendezvous
from tests.support.processes import BIN
from tests.support.waiting import join_all, on_each
from tests.support.wire import Wire

WITHOUT_UVLOOP = "import sys; sys.modules['uvloop'] = None; from rendezvous.cli.server import main; main()"
COMMANDS = {"uvloop": [BIN / "rdzv-server"], "asyncio": [sys.executable, "-c", WITHOUT_UVLOOP]}


@pytest.mark.parametrize("loop", COMMANDS)
def test_it_serves_a_group_with_or_without_uvloop(processes, loop):
    daemon = processes.server(command=COMMANDS[loop])
    groups, large = join_all(3, endpoint=daemon.endpoint), bytes(range(256)) * 20_000
    assert on_each(groups, lambda group: group.broadcast(large) == large) == [True] * 3
    on_each(groups, lambda group: group.close())
    assert any("uvloop" in region.path for region in psutil.Process(daemon.pid).memory_maps()) == (loop == "uvloop")
    daemon.expect("job 'job': finished", "stderr")


@pytest.mark.parametrize("loop", COMMANDS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_after_what_is_pending_is_sent(processes, loop, number):
    daemon, value = processes.server(command=COMMANDS[loop]), bytes(2**23)
    with Wire(daemon.port, receive_buffer=65536) as wire:
        wire.greet().call("set", 0, "k", value)
        wire.send("get", 0, "k")
        wire.socket.recv(1, socket.MSG_PEEK)
        daemon.signal(number)
        daemon.expect("stopping", "stderr")
        wire.send("ping")
        assert wire.read_to_end() == [[2, "ok", value]]
    assert daemon.succeeds() == f"listening on {daemon.endpoint}\n"
    assert "Traceback" not in daemon.stderr


@pytest.mark.parametrize(("host", "bound"), [("::1", {"::1"}), ("[::1]", {"::1"}), (" 127.0.0.1 ", {"127.0.0.1"})])
def test_it_listens_where_it_is_told_and_nowhere_else(processes, host, bound):
    daemon = processes.server("--host", host)
    assert {listener.laddr.ip for listener in psutil.Process(daemon.pid).net_connections()} == bound
    with rdzv.Store("job", endpoint=daemon.endpoint) as store:
        assert store.add("n") == 1


def test_the_ipv6_wildcard_serves_both_families():
    with rendezvous.serve("::", token="secret") as server:
        for count, host in enumerate(["127.0.0.1", "[::1]"], 1):
            with rdzv.Store("job", endpoint=f"{host}:{server.port}", token="secret") as store:
                assert store.add("n") == count


def test_settings_come_from_flags_over_variables(processes):
    variables = {"RDZV_SERVER_MAX_KEY_BYTES": " 1 kib\r", "RDZV_SERVER_MAX_VALUE_BYTES": "1", "RDZV_SERVER_HOST": ""}
    daemon = processes.server("--max-value-bytes", "2KiB", env=variables)
    with rdzv.Store("job", endpoint=daemon.endpoint) as store:
        with pytest.raises(rdzv.LimitError, match="limit of 1024"):
            store.set("k" * 1025, "")
        with pytest.raises(rdzv.LimitError, match="limit of 2048"):
            store.set("k", bytes(2049))


def test_a_token_file_may_have_a_byte_order_mark_and_crlf(processes, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    daemon = processes.server("--token-file", "token")
    with rdzv.Store("job", endpoint=daemon.endpoint, token="s3cret") as store:
        assert store.add("n") == 1
    with pytest.raises(rdzv.AuthError):
        rdzv.Store("job", endpoint=daemon.endpoint, token="wr0ng").add("n")
    daemon.expect("has another token than this server", "stderr")
    assert "s3cret" not in daemon.stderr
    assert "wr0ng" not in daemon.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "told"),
    [
        (["--port", "http"], {}, "--port: Input should be a valid integer"),
        (["--max-job-bytes", "lots"], {}, "--max-job-bytes: 'lots' is no size, such as"),
        ([], {"RDZV_SERVER_PORT": "70000"}, "RDZV_SERVER_PORT: Input should be less than or equal to 65535"),
        (["--token-file", "absent"], {}, "token file absent: No such file"),
        (["--etcd-prefix", "/mine"], {}, "--etcd-prefix needs --etcd"),
        (["--etcd", "a", "--state-dir", "b"], {}, "choose one"),
        (["--etcd", "ftp://a"], {}, "--etcd: 'ftp://a' is not http://HOST:PORT"),
        (["--etcd=127.0.0.1", "--etcd-user=u", "--etcd-password-file=empty"], {}, "empty holds no password"),
        (["--log-format", "xml"], {}, "--log-format: 'xml' is not plain or json"),
        (["--token-file", "empty"], {}, "empty holds no token"),
    ],
)
def test_a_mistake_gets_a_sentence_and_no_traceback(processes, tmp_path, arguments, variables, told):
    (tmp_path / "empty").write_text("\n")
    daemon = processes.start(BIN / "rdzv-server", *arguments, env=variables)
    assert daemon.wait() in (1, 2)
    assert told in daemon.stderr.splitlines()[-1]
    assert "Traceback" not in daemon.stderr


async def test_a_server_can_run_on_the_callers_own_loop():
    async with (
        rendezvous.Server(rendezvous.Settings(port=0)) as server,
        rdzv.aio.join("job", size=1, endpoint=server.endpoint) as group,
    ):
        assert await group.broadcast("hi") == "hi"
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(*server.address)
