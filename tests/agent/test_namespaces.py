"""A gang across real interfaces: each host in a network namespace of its own, joined by a bridge in another."""

import os
import shutil
import subprocess

import pytest

from tests.support.gangs import GLOO_WORKER, cause, finish, reduced
from tests.support.processes import BIN

HOSTS = 3
SUBNET = "10.213.0"


def ip(namespace, *arguments):
    subprocess.run(["ip", "-n", namespace, *arguments], check=True)


def inside(namespace):
    return ["ip", "netns", "exec", namespace]


@pytest.fixture
def network():
    """The hub's namespace, at .1, and those of the hosts, from .10."""
    names = hub, *hosts = [f"rdzv-{os.getpid()}-{name}" for name in ("hub", *range(HOSTS))]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", hub], capture_output=True).returncode:
        pytest.skip("making network namespaces needs iproute2 and root")
    try:
        ip(hub, "link", "add", "bridge0", "up", "type", "bridge")
        ip(hub, "address", "add", f"{SUBNET}.1/24", "dev", "bridge0")
        for index, host in enumerate(hosts):
            subprocess.run(["ip", "netns", "add", host], check=True)
            ip(hub, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host)
            ip(hub, "link", "set", f"port{index}", "master", "bridge0", "up")
            ip(host, "address", "add", f"{SUBNET}.{10 + index}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip(host, "link", "set", device, "up")
        yield hub, hosts
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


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
        assert cause(agent, 1).endswith("on node0) died: nothing heard from it for 5 s")
    assert [line for line in agents[2].stdout.splitlines() if "master" in line] == [
        f"[2] master {SUBNET}.10",
        f"[1] master {SUBNET}.11",
    ]

    ip(hub, "link", "set", "port0", "master", "bridge0")
    reduced(agents[0], 3, 2, 3)
    assert cause(agents[0], 1) == cause(agents[1], 1)
    assert finish(processes, agents)
