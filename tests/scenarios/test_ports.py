"""Two jobs on one host, and a port that is taken: DeepSpeed#191."""

import socket

import pytest

import rendezvous
from tests.support.processes import BIN, python
from tests.support.waiting import join_all, on_each, parked, peek, wait_until


def test_two_jobs_with_equal_names_for_everything_never_meet(server):
    def work(group):
        if group.rank == 0:
            group.store.set("id", group.job)
        group.barrier("ready")
        seen = group.store.get("id").decode(), group.all_gather(group.job)
        group.close()
        return seen

    groups = join_all(2, "one") + join_all(2, "two")
    assert on_each(groups, work) == [("one", ["one"] * 2)] * 2 + [("two", ["two"] * 2)] * 2


def test_a_taken_port_is_one_line(server, processes):
    second = processes.start(BIN / "rdzv-server", "--port", server.port)
    assert second.wait() == 1
    assert (second.stdout + second.stderr).splitlines() == [
        f"Error: cannot listen on {server.endpoint}: Address already in use; stop what uses it, or choose another port"
    ]
    with pytest.raises(rendezvous.CannotListen, match="already in use"):
        rendezvous.serve(port=server.port)


@pytest.mark.parametrize("store", ["agent", "rank0"])
def test_nothing_can_take_the_master_port_while_its_host_waits_for_the_others(server, processes, store):
    binder = python("import os, socket; socket.socket().bind(('', int(os.environ['MASTER_PORT'])))")
    flags = ("--job=job", "--nnodes=2", f"--store={store}")
    first = processes.plain_agent(*flags, "--host=a", worker=binder if store == "rank0" else "true")
    wait_until(lambda: parked(server) == 1)
    (waiting,) = peek(server, lambda core: list(core.jobs.by_name["job"].membership.queue.by_name.values()))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", waiting.spec.port))
    processes.plain_agent(*flags, "--host=b", worker="true").succeeds()
    first.succeeds()
