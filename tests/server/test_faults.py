"""A fault in the core stops the server, and nothing of the step that raised is stored or acknowledged."""

import pytest

import rdzv
import rendezvous
from rendezvous.core.persistence.changes import ChangeLog
from tests.support.processes import python
from tests.support.tcpstore import ADD, RawClient
from tests.support.wire import Wire, frame

# Each fault comes after the key `half` has been written, and after a reply has been made.
FAULTY_SERVER = python("""
    from rendezvous.cli.server import main
    from rendezvous.core.membership.membership import Membership
    from rendezvous.core.kv.service import KeyValueService

    written, detach = KeyValueService.commit_write, Membership.disconnected

    def faulty_write(self, request, reply, keys):
        written(self, request, reply, keys)
        if "half" in keys:
            1 / 0

    def faulty_detach(self, session):
        if session.ttl == 1:
            session.scope.job.kv.store.set("half", b"")
            1 / 0
        detach(self, session)

    KeyValueService.commit_write, Membership.disconnected = faulty_write, faulty_detach
    main()
""")


def in_a_short_read(server, wire):
    wire.send("set", 0, "half", b"")


def in_a_long_read(server, wire):
    wire.socket.sendall(frame(7, 0, "set", [0, "half", bytes(10_000)]))


def at_a_disconnection(server, wire):
    with Wire(server.port).greet(job="tcpstore", ttl=1):
        pass


def in_a_timer(server, wire):
    with Wire(server.port).greet(job="tcpstore", ttl=1) as silent:
        assert silent.read() is None


def on_the_tcpstore_port(server, wire):
    with RawClient(int(server.expect(r"TCPStore protocol on \S+:(\d+)\n")[1])) as client:
        client.send(ADD, b"half", 1)
        assert client.read(1) == b""


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize(
    "fault", [in_a_short_read, in_a_long_read, at_a_disconnection, in_a_timer, on_the_tcpstore_port]
)
@pytest.mark.cases(quick=5)
def test_a_fault_in_the_core_stops_the_server(processes, tmp_path, fault, stores):
    server = processes.server("--tcpstore-port=0", *["--state-dir=state"] * stores, command=FAULTY_SERVER)
    with Wire(server.port).greet(job="tcpstore") as wire:
        assert wire.call("set", 0, "whole", b"") == ["ok", None]
        fault(server, wire)
        assert wire.read_to_end() == []
    assert (server.wait(), "CRITICAL" in server.stderr, "in faulty_" in server.stderr) == (1, True, True)
    assert server.stderr.endswith("Error: a fault in rdzv itself: ZeroDivisionError('division by zero')\n")
    if stores:
        with rendezvous.serve(state_dir=tmp_path / "state") as successor:
            assert rdzv.Store("tcpstore", endpoint=successor.endpoint).keys() == ["whole"]


def test_a_change_that_cannot_be_stored_stops_the_server(monkeypatch, tmp_path, caplog):
    with rendezvous.serve(state_dir=tmp_path) as server, Wire(server.port).greet() as wire:
        monkeypatch.setattr(ChangeLog, "put", lambda self, *_: self._changes.append(self))
        wire.send("queue_push", 0, "queue", b"")
        assert wire.read_to_end() == []
        store = rdzv.Store("job", endpoint=server.endpoint)
        with store, pytest.raises(rdzv.Unavailable, match="is not active: it has failed"):
            store.check("key", timeout=1)
    assert "the server has failed: a fault in rdzv itself: TypeError" in caplog.text
