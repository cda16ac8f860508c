"""What a stranger on the port, or on the wire, gets."""

import socket

import pytest

import rdzv
import rendezvous
from rdzv.protocol.tokens import job_token
from tests.support.proxy import Proxy
from tests.support.service import unassignable_port
from tests.support.waiting import PATIENCE, in_background, wait_until
from tests.support.wire import Wire, frame, hello, opening

TOKEN = "the server's long secret"


def test_no_token_crosses_the_wire():
    with rendezvous.serve(token=TOKEN) as server, Proxy(server.port, framed=False) as proxy:
        for token in (TOKEN, job_token(TOKEN, "job")):
            rdzv.join("job", size=1, endpoint=proxy.endpoint, token=token).close()
    assert b"welcome" in proxy.seen
    assert not [each for each in (TOKEN, job_token(TOKEN, "job")[-32:]) if each.encode() in proxy.seen]


def test_a_recorded_greeting_cannot_be_replayed(server):
    with Wire(server.port) as first, Wire(server.port) as second:
        first.socket.sendall(recorded := first.opening())
        assert first.read()[1] == "welcome"
        second.socket.sendall(hello() + recorded)
        assert [message[1] for message in second.read_to_end()] == ["challenge", "refused"]


def test_the_servers_own_proof_does_not_pass_for_the_clients(server):
    with Wire(server.port) as wire:
        wire.socket.sendall(hello())
        wire.socket.sendall(opening(wire.read()[2][1]))
        assert wire.read()[1] == "refused"


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (frame(0, "challenge", [bytes(16), bytes(32)]), rdzv.AuthError),
        (frame(0, "challenge", None), rdzv.AuthError),
        (frame(0, "challenge", ["a", 1]), rdzv.AuthError),
        (frame(0, "welcome", [2, 4096]) + frame(1, "ok", b"forged"), rdzv.Unavailable),
        (frame(1, "ok", b"forged"), rdzv.Unavailable),
        (frame(0, "refused", ["JobClosed", "finished", {"failed": False}]), rdzv.Unavailable),
        (frame(0, "refused", 7), rdzv.Unavailable),
    ],
    ids=["a wrong proof", "no proof", "nonsense", "a welcome", "a reply", "an outcome", "a broken refusal"],
)
def test_whoever_binds_the_port_first_learns_nothing_and_is_not_believed(answer, error):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = rdzv.Store("job", endpoint=f"127.0.0.1:{listener.getsockname()[1]}", token=TOKEN)
        call = in_background(store.get, "private key")
        with listener.accept()[0] as connection, connection.makefile("rb") as file:
            connection.sendall(answer)
            heard = file.read()
    with pytest.raises(error):
        call.result(PATIENCE)
    assert b"hello" in heard
    assert not [word for word in (b"private key", b"open", TOKEN.encode()) if word in heard]


def test_a_stranger_on_the_port_of_a_server_that_restarts_does_not_end_its_clients(tmp_path):
    settings = {"port": unassignable_port(), "state_dir": tmp_path}
    with rendezvous.serve(**settings) as server:
        group = rdzv.join("job", size=1, endpoint=server.endpoint, reconnect_grace=60)

    def has_met_the_stranger():
        with pytest.raises(rdzv.Unavailable) as outage:
            group.store.set("key", "value", timeout=0.1)
        return "has another token" in str(outage.value)

    with rendezvous.serve(port=settings["port"], token="a stranger's"):
        wait_until(has_met_the_stranger)
    with rendezvous.serve(**settings):
        group.close()


def test_the_server_says_that_a_client_had_another_token(server, caplog):
    with pytest.raises(rdzv.AuthError):
        rdzv.Store("job", token="other").keys()
    wait_until(lambda: "a client of job 'job' has another token than this server: give both" in caplog.text)
