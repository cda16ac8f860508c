"""The first start on real interfaces, with the mistakes that people make."""

import re
import socket

import pytest

from rendezvous.agent.peers import interfaces
from tests.support.gangs import GLOO_WORKER, finish, reduced
from tests.support.manual import shown
from tests.support.network import address_of, bridged_hosts, drop_packets, inside, ip, with_hosts_file
from tests.support.processes import BIN

pytestmark = pytest.mark.long
A, B = address_of(0), address_of(1)


class Pair:
    def __init__(self, processes, hub, hosts):
        self._processes, self.hub, self.hosts = processes, hub, hosts
        command = [*inside(hub), BIN / "rdzv-server"]
        self._server = processes.server("--host", address_of(None), command=command, env={"RDZV_TOKEN": "secret"})

    def start(self, index, *options, name_is="127.0.1.1", worker="echo ran $GLOO_SOCKET_IFNAME", **variables):
        file = self._processes.folder / f"hosts{index}"
        before = [*inside(self.hosts[index]), *with_hosts_file(file, f"{name_is} {socket.gethostname()}\n")]
        options = ("--job=job", "--endpoint", self._server.endpoint, "--nnodes=2", "--host", "ab"[index], *options)
        return self._processes.agent(*options, before=before, worker=worker, env={"RDZV_TOKEN": "secret", **variables})

    def second_interface(self, index):
        """It leads nowhere."""
        ip(self.hosts[index], "link", "add", "side0", "up", "type", "bridge")
        ip(self.hosts[index], "address", "add", "10.214.0.1/24", "dev", "side0")


@pytest.fixture
def pair(processes, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with bridged_hosts(2) as namespaces:
        yield Pair(processes, *namespaces)


def findings(*agents):
    """Of each agent, once its workers have run all the same."""
    assert all(agent.succeeds().count("ran") == 1 for agent in agents)
    return [re.findall(r"network check: (.*)", agent.stderr) for agent in agents]


def test_gloo_works_where_the_hosts_names_resolve_to_loopback(processes, pair):
    agents = [pair.start(0, worker=GLOO_WORKER), pair.start(1, name_is=B, worker=GLOO_WORKER)]
    for rank, agent in enumerate(agents):
        reduced(agent, 1, rank, 2)
    assert finish(processes, agents)
    assert ["GLOO_SOCKET_IFNAME defaults to eth0" in agent.stderr for agent in agents] == [True, False]
    assert not [agent for agent in agents if "network check" in agent.stderr]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"name_is": "10.214.0.1"}, "since that host's name resolves to it: set GLOO_SOCKET_IFNAME there"),
        ({"GLOO_SOCKET_IFNAME": "side0"}, "by that host's GLOO_SOCKET_IFNAME: change that"),
        ({"NCCL_SOCKET_IFNAME": "^lo,eth"}, "by that host's NCCL_SOCKET_IFNAME: change that"),
    ],
    ids=["name", "gloo", "NCCL"],
)
@pytest.mark.cases(long=2)
def test_an_interface_that_leads_nowhere_is_named_on_every_host_and_a_choice_is_kept(pair, settings, told):
    pair.second_interface(1)
    worker = "echo ran $GLOO_SOCKET_IFNAME; sleep 0.5"
    agents = pair.start(0, worker=worker), pair.start(1, worker=worker, **settings)
    [[first], [second]] = findings(*agents)
    assert first == second
    assert first.startswith("a cannot reach b (node rank 1) at 10.214.0.1 (Network is unreachable)")
    assert first.endswith(f"{told} to the interface that has {B}")
    assert "name_is" not in settings or shown("network.md", "network check").text == f"network check: {first}\n"
    assert "GLOO_SOCKET_IFNAME" not in settings or agents[1].stdout == "[1] ran side0\n"


def test_a_wrong_address_of_rank_0_is_named_as_the_stores(pair):
    pair.second_interface(0)
    _, found = findings(pair.start(0, "--address=10.214.0.1"), pair.start(1))
    assert found[0].startswith("b cannot reach the workers' store on a (node rank 0) at 10.214.0.1:")
    assert "give a the right one with --address" in found[0]


def test_an_mtu_that_the_network_does_not_carry_is_named(pair):
    for host in pair.hosts:
        ip(host, "link", "set", "eth0", "mtu", "9000", "gso_max_segs", "1")  # A virtual link passes whole batches.
    for index, [found] in enumerate(findings(pair.start(0), pair.start(1))):
        assert re.search(rf"at {(B, A)[index]}:\d+ \(packets of 89\d\d bytes get lost.* an MTU that", found)


def test_behind_a_firewall_the_job_runs_and_says_once_what_it_goes_without(pair):
    drop_packets(pair.hosts[0], B)
    worker = "[ $RDZV_GENERATION = 2 ] || { [ $RANK = 0 ] || exec sleep 60; exit 1; }; sleep 4; echo ran"
    for [found] in findings(*(pair.start(index, "--store=relay", worker=worker) for index in range(2))):
        assert found.endswith("so its workers pause while the server is away")


def test_a_fixed_port_is_used_and_one_that_is_taken_is_named(pair):
    first = pair.start(0, "--peer-port=29401")
    first.expect("waiting to join", "stderr")
    second = pair.start(0, "--peer-port=29401")
    assert (second.wait(), "(--peer-port): cannot listen on" in second.stderr) == (4, True)


@pytest.mark.parametrize(
    ("pattern", "address"),
    [("eth", "1"), ("=eth1", "2"), ("^lo,eth", "3"), ("^=lo,eth10", "2"), ("=eth", ""), ("ib,en", "3")],
)
def test_nccls_choice_of_an_interface(monkeypatch, pattern, address):
    monkeypatch.setattr(interfaces, "interfaces", lambda: {"lo": ["0"], "eth10": ["1"], "eth1": ["2"], "ib0": ["3"]})
    assert interfaces.chosen_addresses({interfaces.NCCL: pattern}) == {interfaces.NCCL: address}
