import socket
import ssl

import pytest

import rdzv
import rendezvous
from tests.support.certificates import Certificates
from tests.support.processes import python
from tests.support.proxy import Proxy
from tests.support.service import Service
from tests.support.waiting import PATIENCE
from tests.support.wire import hello


@pytest.fixture
def files(tmp_path):
    return Certificates(tmp_path / "ours")


@pytest.fixture
def strangers(tmp_path):
    return Certificates(tmp_path / "strangers", ["elsewhere.example"])


@pytest.fixture
def server(files, monkeypatch):
    with rendezvous.serve(tls_cert=files.server, tls_client_ca=files.ca, token="s3cret-token") as running:
        monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
        monkeypatch.setenv("RDZV_TOKEN", "s3cret-token")
        yield running


async def test_both_front_ends_work_through_a_cut_and_show_nothing_on_the_wire(client, server, files):
    value = b"plain text" * 500_000
    with Proxy(server.port, framed=False) as proxy:
        group = await client.join("job", size=1, endpoint=proxy.endpoint, tls=files.of_client, reconnect_grace=60)
        await group.store.set("key", value)
        proxy.cut()
        assert await group.store.get("key") == value
        await group.close()
    assert len(proxy.seen) > 2 * len(value)
    assert not [word for word in (b"plain text", b"s3cret", b"hello") if word in proxy.seen]


def test_a_stock_tls_client_is_served(server, files):
    context = ssl.create_default_context(cafile=files.ca)
    context.load_cert_chain(files.client)
    with context.wrap_socket(socket.create_connection(("127.0.0.1", server.port)), server_hostname="localhost") as tls:
        tls.sendall(hello())
        assert b"challenge" in tls.recv(100)


def test_each_mismatch_is_told_at_once(server, files, strangers):
    mistakes = {
        "the server needs TLS": False,
        "not trusted .*: check the CA file": rdzv.Tls(strangers.ca, files.client),
        "not trusted .*: check the CA": True,
        "mismatch.*: check server_name": files.of_client._replace(server_name="elsewhere.example"),
        "certificate required.*: check the client's certificate": files.ca,
        "unknown ca.*: check the client's certificate": rdzv.Tls(files.ca, strangers.client),
    }
    for told, tls in mistakes.items():
        with pytest.raises(rdzv.AuthError, match=told):
            rdzv.Store("job", tls=tls).keys()
    with rendezvous.serve() as plain, pytest.raises(rdzv.AuthError, match="does not speak TLS"):
        rdzv.Store("job", endpoint=plain.endpoint, tls=files.ca).keys()


def test_a_certificate_may_name_the_server_otherwise_than_its_endpoint(strangers):
    with rendezvous.serve(tls_cert=strangers.server) as server:
        tls = rdzv.Tls(strangers.ca, server_name="elsewhere.example")
        assert rdzv.Store("job", endpoint=server.endpoint, tls=tls).keys() == []


def test_files_that_will_not_do_are_named_before_any_connection(files, strangers, tmp_path, monkeypatch):
    (junk := tmp_path / "junk.pem").write_text("junk")
    mistakes = {
        "cannot read the TLS file .*absent.pem": tmp_path / "absent.pem",
        "junk.pem holds no certificate": junk,
        "is not that of the certificate": rdzv.Tls(None, files.client, strangers.client),
        "ca.pem must hold a TLS certificate in PEM, and also its key": rdzv.Tls(None, files.ca),
        "server_name must be a host name": rdzv.Tls(server_name="a..b"),
        "needs its certificate too": rdzv.Tls(key=files.client),
    }
    for told, tls in mistakes.items():
        with pytest.raises(ValueError, match=told):
            rdzv.Store("job", tls=tls)
    with pytest.raises(rendezvous.CannotListen, match=r"junk\.pem must hold a TLS certificate"):
        rendezvous.serve(tls_cert=junk)
    monkeypatch.setenv("RDZV_TLS", str(files.ca))
    with pytest.raises(ValueError, match="a CA file goes in RDZV_TLS_CA"):
        rdzv.Store("job")


def test_an_agents_flags_reach_its_workers_and_a_private_server_ignores_them(server, files, processes):
    worker = python("import os, rdzv; os.chdir('/'); rdzv.join().close()")
    flags = ("--tls-ca=ours/ca.pem", "--tls-cert=ours/client.pem")
    processes.agent("--job=job", *flags, worker=worker).succeeds()
    processes.agent(*flags, worker=worker, env={"RDZV_ENDPOINT": ""}).succeeds()


def test_a_handshake_has_the_greetings_deadline(files):
    with rendezvous.serve(tls_cert=files.server, greeting_seconds=0.2) as server:
        stalling = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        with stalling:
            stalling.sendall(b"\x16\x03\x01")
            assert stalling.recv(1) == b""


def test_a_running_job_outlasts_a_wrong_certificate_and_takes_up_a_new_ca(processes, files, tmp_path):
    service = Service(processes, "--state-dir=state", f"--tls-cert={files.server}")
    with rdzv.join("job", size=1, endpoint=service.endpoint, tls=files.ca) as group:
        renewed = Certificates(tmp_path / "renewed")
        renewed.server.replace(files.server)
        service.restart()
        with pytest.raises(rdzv.Unavailable, match="not trusted"):
            group.barrier(timeout=1)
        renewed.ca.replace(files.ca)
        group.barrier()
