"""A gang across real interfaces: each host in a network namespace of its own, joined by a bridge in another."""

import pytest

from tests.support.gangs import GLOO_WORKER, cause, finish, reduced
from tests.support.network import SUBNET, bridged_hosts, inside, ip
from tests.support.processes import BIN


@pytest.fixture
def network():
    with bridged_hosts(3) as namespaces:
        yield namespaces


@pytest.mark.long
def test_a_host_is_cut_off_and_the_gang_goes_on_and_takes_it_back(network, processes):
    hub, hosts = network
    variables = {"RDZV_TOKEN": "secret", "GLOO_SOCKET_IFNAME": "eth0"}
    server = processes.server("--host", f"{SUBNET}.1", command=[*inside(hub), BIN / "rdzv-server"], env=variables)
    options = ("--job", "job", "--endpoint", server.endpoint, "--nnodes", "2:3", "--last-call", 600, "--ttl", 5)
    worker = ["sh", "-c", 'echo master $MASTER_ADDR; exec "$@"', "wrapper", *GLOO_WORKER]
    agents = [
        processes.agent(*options, "--host", f"node{index}", before=inside(host), worker=worker, env=variables)
        for index, host in enumerate(hosts)
    ]
    for rank, agent in enumerate(agents):
        reduced(agent, 1, rank, 3)

    ip(hub, "link", "set", "port0", "nomaster")  # its link stays up, and its packets go nowhere
    for rank, agent in enumerate(agents[1:]):
        reduced(agent, 2, rank, 2)
        assert cause(agent, 1).endswith("node rank 0) failed: nothing heard from it for 5 s")
    assert [line for line in agents[2].stdout.splitlines() if "master" in line] == [
        f"[2] master {SUBNET}.10",
        f"[1] master {SUBNET}.11",
    ]

    ip(hub, "link", "set", "port0", "master", "bridge0")
    reduced(agents[0], 3, 2, 3)
    assert cause(agents[0], 1) == cause(agents[1], 1)
    assert finish(processes, agents)
