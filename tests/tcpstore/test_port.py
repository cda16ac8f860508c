"""`rdzv-server --tcpstore-port`."""

import psutil
import pytest

import rdzv
import rendezvous
from tests.support.processes import BIN
from tests.support.tcpstore import GREETING, PING, WAIT, RawClient, stock_client
from tests.support.versions import torch_lacks
from tests.support.waiting import peek, wait_until

ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    print(total.item())
    dist.destroy_process_group()
"""


def test_unmodified_workers_meet_on_it(processes):
    daemon = processes.server("--tcpstore-port", 0)
    port = daemon.expect(r"^TCPStore protocol on 127.0.0.1:(\d+)\n")[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True, "WORLD_SIZE": 3}
    if torch_lacks("2.6"):
        variables["TORCHELASTIC_RESTART_COUNT"] = 0
    workers = [processes.python(ALL_REDUCE, env=variables | {"RANK": rank}) for rank in range(3)]
    assert [worker.succeeds() for worker in workers] == ["6\n"] * 3
    with RawClient(int(port)) as waiter:
        waiter.send(WAIT, [b"never"])
        waiter.heard()
        daemon.process.terminate()
        assert (daemon.wait(), "Traceback" in daemon.stderr) == (0, False)


@pytest.mark.needs_torch("Store.queue_pop")
def test_it_shares_the_core_with_native_clients_and_keeps_no_session():
    with rendezvous.serve(tcpstore_port=0) as server, rdzv.Store("tcpstore", endpoint=server.endpoint) as native:
        stock = stock_client(server.tcpstore_port)
        stock.set("from-stock", "1")
        assert stock.get("from-stock") == b"1"  # A set has no reply.
        assert native.add("/from-stock") == 2
        native.queue_push("/q", "from-native")
        assert stock.queue_pop("q") == b"from-native"
        with rdzv.Store("job", endpoint=server.endpoint) as other:
            assert other.keys() == []
        del stock
        wait_until(lambda: peek(server, lambda core: len(core.sessions)) == 1)


def test_it_is_off_by_default(daemon):
    assert len(psutil.Process(daemon.pid).net_connections()) == 1


def test_beyond_loopback_a_token_is_not_enough(processes):
    options = ("--host", "0.0.0.0", "--port", 0, "--tcpstore-port", 0)
    daemon = processes.start(BIN / "rdzv-server", *options, env={"RDZV_TOKEN": "secret"})
    assert (daemon.wait(), daemon.stderr.count("\n")) == (1, 1)
    assert "drop --tcpstore-port or pass --insecure" in daemon.stderr


@pytest.mark.parametrize("tcpstore_port", [None, 0])
def test_a_stock_client_on_the_native_port_is_closed_and_the_log_says_where_to_go(caplog, tcpstore_port):
    with rendezvous.serve(tcpstore_port=tcpstore_port) as server:
        with RawClient(server.port, GREETING + bytes([PING]) + b"1234") as client:
            assert client.read(1) == b""
        advice = "--tcpstore-port" if tcpstore_port is None else f"point it at port {server.tcpstore_port}"
        assert "is a PyTorch TCPStore client" in caplog.text
        assert advice in caplog.text


def test_a_native_client_on_the_tcpstore_port_is_told_so():
    with rendezvous.serve(tcpstore_port=0) as server, pytest.raises(rdzv.InvalidRequest, match="TCPStore port"):
        rdzv.join("job", size=1, endpoint=f"127.0.0.1:{server.tcpstore_port}")


def test_a_silent_connection_is_dropped_and_an_idle_client_is_not():
    with rendezvous.serve(tcpstore_port=0, greeting_seconds=1) as server, RawClient(server.tcpstore_port) as idle:
        with RawClient(server.tcpstore_port, b"") as silent:
            assert silent.read(1) == b""
        assert idle.heard() == b""
