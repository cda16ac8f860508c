"""How a relay tells apart the rounds of workers that make their default process group several times.

Each worker is a process with PyTorch's own client, which is told what to call. That lets a test put a rank ahead.
"""

import json

import pytest

import rdzv
from tests.support.processes import ROOT, python
from tests.support.relays import RelayThread
from tests.support.tcpstore import ADD, CHECK, PING, SET, RawClient
from tests.support.versions import torch_lacks

WORKER = """
    import json, sys, torch.distributed as dist

    def connect():
        return dist.TCPStore("127.0.0.1", int(sys.argv[1]), world_size=2)

    for number, line in enumerate(sys.stdin):
        call, *arguments = json.loads(line)
        result = None
        if call == "init":
            store = dist.PrefixStore("default_pg", connect())
        elif call == "clone":
            store = store.clone()
        elif call == "own store":
            connect().set("own", "key")
        elif call == "read":
            result = store.get(*arguments).decode() if store.check(arguments) else None
        else:
            store.set(*arguments)
            store.num_keys()  # A set has no reply, so another worker's call could overtake it.
        print(number, json.dumps(result))
"""


class Worker:
    def __init__(self, child):
        self._child, self._calls = child, 0

    def __call__(self, *call):
        self._child.tell(json.dumps(call))
        self._calls += 1
        return json.loads(self._child.expect(rf"^{self._calls - 1} (.*)\n")[1])


@pytest.fixture
def port(server):
    with rdzv.join("job", size=1) as group:
        relay = RelayThread(group, print)
        yield relay.address[1]
        relay.stop()


@pytest.fixture
def pair(processes, port):
    workers = [Worker(processes.start(*python(WORKER), port)) for _ in range(2)]
    for worker in workers:
        worker("init")
    return workers


@pytest.mark.long
def test_a_rank_that_is_ahead_never_reads_an_earlier_nccl_id(pair):
    """The keys are those in the source of PyTorch's NCCL backend."""
    slow, fast = pair
    split = f"0//{'5a' * 20}//0:1"
    keys = ["0//cuda//0", "0//cuda//0:1", "0//1//cuda//0", "0//2//cuda//UniqueNCCLID:0", split]
    keys += ["0//cuda//0/nccl_storekey_0", "0//1//cuda//1/nccl_storekey_0_3", "0//cuda//0/p2p-0-1-0/nccl_storekey_0"]
    for number in range(4):
        for key in keys:
            if key == split:
                fast("own store")
                if not torch_lacks("Store.clone"):
                    fast("clone")
            assert fast("read", key) is None
        if number:
            slow("init")
        for key in keys:
            slow("set", key, f"id {number}")
            assert fast("read", key) == f"id {number}"
        fast("init")


@pytest.mark.long
def test_a_programs_own_keys_stay_shared_across_rounds(pair):
    first, second = pair
    own = ["0//mine", "0//0/1", "0//ranks//0", "0//1//0", "0//cuda//remote_error", "mine"]
    for key in [*own, "0//cuda//0"]:
        first("set", key, "from the first round")
        second("read", key)
    second("init")
    assert second("read", "0//cuda//0") is None
    assert [second("read", key) for key in own] == ["from the first round"] * len(own)


@pytest.mark.long
def test_processes_that_come_back_to_no_key_meet_however_often_each_has_started(pair):
    busy, idle = pair
    busy("set", "0//cpu//0/0", "a gloo group of one")
    busy("read", "0//cpu//0/0")
    busy("init")
    busy("set", "0//1//cuda//0", "a subgroup without the other")
    busy("init")
    for key in ("0//cuda//0", "0//cpu//0/0"):
        busy("set", key, "together")
        assert idle("read", key) == "together"


def test_workers_in_containers_that_share_a_process_id_are_not_taken_for_rounds_of_one(port):
    key = b"/default_pg/0//cuda//0"
    with RawClient(port) as writer, RawClient(port) as reader:
        for client in (writer, reader):
            client.socket.sendall(bytes([PING]) + (1).to_bytes(4, "little"))
            client.send(ADD, b"init/", 1)
            assert len(client.read(12)) == 12
        writer.send(SET, key, b"id")
        for client in (writer, reader):
            client.send(CHECK, [key])
            assert client.read(1) == b"\0"


def test_workers_meet_though_their_agents_have_restarted_them_unequally_often(port):
    """Up to PyTorch 2.5, that count is in each key."""
    with RawClient(port) as survivor, RawClient(port) as newcomer:
        survivor.send(SET, b"//worker/attempt_2/default_pg/0//cuda//0", b"id")
        survivor.heard()
        newcomer.send(CHECK, [b"//worker/attempt_0/default_pg/0//cuda//0"])
        assert newcomer.read(1) == b"\0"


def test_the_rounds_of_a_client_that_sends_no_ping_are_counted_too(processes, port):
    """PyTorch 2.4 sends none."""
    source = """
        import sys
        from tests.support.tcpstore import ADD, CHECK, SET, RawClient

        for _ in range(2):
            with RawClient(int(sys.argv[1])) as client:
                client.send(ADD, b"init/", 1)
                client.send(CHECK, [key := b"/default_pg/0//cuda//0"])
                client.send(SET, key, b"id")
                client.send(CHECK, [key])
                print(["present", "absent"][client.read(10)[8]])
    """
    assert processes.python(source, port, env={"PYTHONPATH": ROOT}).succeeds() == "absent\nabsent\n"
