"""Ids need no GPU. A communicator does: see `tests/gpu`."""

import signal

import psutil
import pytest

import rdzv
from tests.support.programs import import_error, members
from tests.support.waiting import in_background, join_all, on_each

IDS = """
from rdzv.handoff import nccl
print(*(each.hex() for each in nccl.unique_ids(group, COUNT)))
input()
"""


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


def port_of(unique_id):
    """After 8 random bytes, an id holds a socket address."""
    assert len(unique_id) == 128
    return int.from_bytes(unique_id[10:12], "big")


def listening_ports(child):
    return {each.laddr.port for each in psutil.Process(child.pid).net_connections() if each.status == "LISTEN"}


@pytest.mark.parametrize(("count", "makers"), [(None, [0]), (2, [0, 2]), (3, [0, 1, 2])])
def test_all_get_the_same_ids_from_live_workers(server, processes, count, makers):
    ranks = members(processes, 3, IDS.replace("COUNT", str(count)))
    (line,) = {rank.expect(r"^(.+)\n")[1] for rank in ranks}
    ports = [port_of(bytes.fromhex(word)) for word in line.split()]
    assert [listening_ports(rank) for rank in ranks] == [
        {ports[makers.index(rank)]} if rank in makers else set() for rank in range(3)
    ]
    for rank in ranks:
        rank.tell()
    assert [rank.wait() for rank in ranks] == [0] * 3


def test_a_new_generation_has_a_new_id_from_a_survivor(server, processes):
    source = """
        import sys, rdzv
        from rdzv.handoff import nccl
        group = rdzv.join("job", size=(1, 2), name=sys.argv[1], last_call=60)
        print(group.rank, nccl.unique_ids(group)[0].hex())
        input()
        print("then", nccl.unique_ids(group.rejoin())[0].hex())
        input()
    """
    first, second = (processes.python(source, name) for name in "ab")
    old = bytes.fromhex(second.expect(r"^1 (\w+)\n")[1])
    assert listening_ports(first) == {port_of(old)}
    first.signal(signal.SIGKILL)
    second.tell()
    new = bytes.fromhex(second.expect(r"^then (\w+)\n")[1])
    assert listening_ports(second) == {port_of(new)}


def test_a_large_group_gets_several_ids(server):
    from rdzv.handoff import nccl

    groups = join_all(nccl.RANKS_PER_ID + 1)
    (ids,) = {tuple(each) for each in on_each(groups, nccl.unique_ids)}
    assert len(set(ids)) == 2
    on_each(groups, rdzv.Group.close)


def test_wrong_counts_are_refused(server):
    from rdzv.handoff import nccl

    groups = join_all(2)
    with pytest.raises(ValueError, match="from 1 to the group's size, 2, not 3"):
        nccl.unique_ids(groups[0], 3)
    for asking in [in_background(nccl.unique_ids, group, group.rank + 1) for group in groups]:
        with pytest.raises(rdzv.Conflict, match="different numbers of NCCL ids: 1, 2"):
            asking.result()
    on_each(groups, rdzv.Group.close)


def test_without_a_gpu_or_the_bindings_the_error_says_which(server, processes):
    assert "[nccl] extra" in import_error(processes, "rdzv.handoff.nccl", "nccl")
    source = "from rdzv.handoff import nccl; nccl.communicator(group).__enter__()"
    (alone,) = members(processes, 1, source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert alone.wait() == 1
    assert "NCCL needs an NVIDIA GPU" in alone.stderr.splitlines()[-1]
