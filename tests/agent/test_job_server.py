"""Jobs of several hosts with no server started beforehand."""

import shlex
import signal
import socket

import psutil
import pytest

from rdzv.protocol.endpoints import Endpoint
from rendezvous.agent.bridges.hosted_store import HostedStore
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.session import AgentSession, JoinOptions
from tests.support.gangs import GLOO_WORKER, finish, reduced
from tests.support.network import SUBNET, bridged_hosts, inside, ip, with_hosts_file
from tests.support.processes import BIN, ROOT, python
from tests.support.service import unassignable_port
from tests.support.slurm import start_slurm
from tests.support.waiting import until

UNTIL_FINISH = "echo $RDZV_JOB $RANK of $WORLD_SIZE $0; until [ -e finish$0 ]; do sleep 0.01; done"
SERVES = "this agent runs the job's server at"


def waiting_for(suffix):
    return ["sh", "-c", UNTIL_FINISH, suffix]


def c10d(port, *more, nnodes=2):
    return "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}", f"--nnodes={nnodes}", *more


def test_one_of_the_agents_on_a_machine_serves_on_loopback_alone_and_status_works(processes):
    port = unassignable_port()
    agents = [processes.agent(*c10d(port, "--rdzv-id=my job", nnodes=3), worker=waiting_for("")) for _ in range(3)]
    assert sorted(agent.expect(r"my job (\d) of 3")[1] for agent in agents) == ["0", "1", "2"]
    [server] = [
        agent for agent in agents if f"{SERVES} localhost:{port}, for those with the secret in " in agent.stderr
    ]
    listening = [each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
    assert set(listening) <= {"127.0.0.1", "::1"}
    command = agents[0].expect("to look: rdzv (.*)\n", "stderr")[1]
    assert "running" in processes.start(BIN / "rdzv", *shlex.split(command)).succeeds()
    assert finish(processes, agents)


def test_it_asks_for_the_token_if_there_is_one(processes):
    options = ("--serve", "--job", "job", "--nnodes", 2, "--endpoint", f"127.0.0.1:{unassignable_port()}")
    first = processes.agent(*options, worker="true", env={"RDZV_TOKEN": "secret"})
    first.expect(f"{SERVES} .*, for those with RDZV_TOKEN", "stderr")
    assert processes.agent(*options, worker="true").wait() == 6
    assert [processes.agent(*options, worker="true", env={"RDZV_TOKEN": "secret"}).wait(), first.wait()] == [0, 0]


@pytest.mark.long
def test_a_server_that_answers_is_used_and_its_port_is_not_taken_while_it_restarts(processes):
    daemon = processes.server(port=unassignable_port())
    agents = [processes.agent(*c10d(daemon.port, "--rdzv-id=job"), worker=waiting_for("")) for _ in range(2)]
    for agent in agents:
        agent.expect("of 2")
    daemon.end()
    late = processes.agent("--endpoint", daemon.endpoint, "--job", "other", worker="true")
    late.expect("waiting for a server", "stderr")  # That is 2 s, in which an agent would have taken the port.
    processes.server(port=daemon.port)
    assert finish(processes, [*agents, late])
    assert not any(SERVES in agent.stderr for agent in agents)


@pytest.mark.long
def test_a_port_that_something_else_holds_is_named(processes):
    with socket.create_server(("127.0.0.1", 0)) as other:
        agent = processes.agent("--master-port", port := other.getsockname()[1], worker="true")
        assert agent.wait() == 4
    assert f"cannot listen on 127.0.0.1:{port}" in agent.stderr


def test_two_jobs_at_one_endpoint_do_not_mix_and_the_second_outlives_the_first(processes):
    port = unassignable_port()
    first = [processes.agent(*c10d(port, "--rdzv-id=a"), worker=waiting_for("a")) for _ in range(2)]
    [first_job] = {agent.expect(r"(\S+) \d of 2 a")[1] for agent in first}
    second = [processes.agent(*c10d(port, "--rdzv-id=b"), worker=waiting_for("b")) for _ in range(2)]
    assert first_job not in {agent.expect(r"(\S+) \d of 2 b")[1] for agent in second}
    (processes.folder / "finisha").touch()
    assert [agent.wait() for agent in first] == [0, 0]
    for agent in second:
        agent.expect("formed again on the server", "stderr")
    (processes.folder / "finishb").touch()
    assert [agent.succeeds().count("\n") for agent in second] == [1, 1]


def test_a_second_static_launch_of_the_same_script_is_refused_and_does_not_report_success(processes):
    line = ("--nnodes", 2, "--master-port", unassignable_port(), "--node-rank")
    first = [processes.agent(*line, rank, worker=waiting_for("")) for rank in range(2)]
    first[1].expect("1 of 2")
    assert [processes.agent(*line, rank, worker=waiting_for("x")).wait() for rank in range(2)] == [8, 8]
    assert finish(processes, first)


def test_the_server_stays_until_a_slow_agent_has_the_outcome(processes):
    line = ("--nnodes", 2, "--master-port", unassignable_port(), "--max-restarts", 0, "--node-rank")
    slow = "trap 'until [ -e finish ]; do sleep 0.01; done; exit' TERM; touch up; while :; do sleep 0.01; done"
    scripts = ("until [ -e up ]; do sleep 0.01; done; exit 3", slow)
    agents = [processes.agent(*line, rank, worker=script) for rank, script in enumerate(scripts)]
    agents[0].expect("it stays for the 1 that still need it", "stderr")
    (processes.folder / "finish").touch()
    assert [agent.wait() for agent in agents] == [1, 1]
    assert "no restarts left" in agents[1].stderr


def test_the_same_line_runs_again_at_once(processes):
    agent = shlex.join(
        map(str, [BIN / "rdzv", "run", "--nnodes", 2, "--master-port", unassignable_port(), "--node-rank"])
    )
    loop = f"for run in a b c; do {agent} $0 echo $run || exit; done"
    hosts = [processes.start("sh", "-c", loop, rank) for rank in range(2)]
    assert [host.succeeds() for host in hosts] == ["a\nb\nc\n"] * 2


@pytest.mark.long
def test_agents_give_up_when_the_first_host_stays_away_after_a_failure(processes):
    line = ("--nnodes", 2, "--master-port", unassignable_port(), "--join-timeout", 5, "--node-rank")
    first, second = (processes.agent(*line, rank, worker=f"{UNTIL_FINISH}; exit 3") for rank in range(2))
    second.expect("1 of 2")
    first.signal_tree(signal.SIGKILL)
    (processes.folder / "finishsh").touch()
    assert second.wait() == 4
    assert "the server is away, so the job cannot restart yet after this: rank 1" in second.stderr


ALIAS = f"{SUBNET}.77"
LINES = {
    "static": f"--master-addr {ALIAS} --node-rank {{index}} --rdzv-id job",
    "c10d by an alias": "--rdzv-backend c10d --rdzv-endpoint alias:1234 --rdzv-id job",
    "c10d by a name that is loopback at home": "--rdzv-backend c10d --rdzv-endpoint head --rdzv-id job",
    "serve": f"--serve --endpoint {ALIAS} --job job",
}


@pytest.mark.long
@pytest.mark.parametrize("line", LINES)
@pytest.mark.cases(long=1)
def test_across_namespaces_the_first_host_is_killed_and_comes_back(processes, line):
    def start(index):
        names = f"{ALIAS} alias\n{'127.0.1.1' if index == 0 else f'{SUBNET}.10'} head\n"
        before = [*inside(hosts[index]), *with_hosts_file(processes.folder / f"hosts{index}", names)]
        options = ("--nnodes", 3, "--host", f"node{index}", *LINES[line].format(index=index).split())
        return processes.agent(*options, before=before, worker=GLOO_WORKER, env={"GLOO_SOCKET_IFNAME": "eth0"})

    with bridged_hosts(3) as (_, hosts):
        ip(hosts[0], "link", "add", "eth1", "up", "type", "veth", "peer", "name", "eth2")
        ip(hosts[0], "address", "add", f"{ALIAS}/32", "dev", "eth1")
        agents = [start(index) for index in (2, 1, 0)][::-1]
        for rank, agent in enumerate(agents):
            reduced(agent, 1, rank, 3)
        assert ["for those with the secret in" in agent.stderr for agent in agents] == [True, False, False]
        agents[0].signal_tree(signal.SIGKILL)
        agents[0] = start(0)
        for rank, agent in enumerate(agents):
            reduced(agent, 2, rank, 3)
        assert all("after 1 restart" in agent.stderr for agent in agents)
        assert finish(processes, agents)


@pytest.mark.long
def test_across_namespaces_the_torchrun_backend_serves_too(processes):
    options = (
        "--rdzv-backend=rdzv",
        f"--rdzv-endpoint={SUBNET}.11",
        "--rdzv-conf=serve=1",
        "--nnodes=2",
        "--no-python",
    )
    variables = {"GLOO_SOCKET_IFNAME": "eth0", "RDZV_JOB": "job"}
    with bridged_hosts(2) as (_, hosts):
        agents = [
            processes.start(*inside(each), BIN / "torchrun", *options, *GLOO_WORKER, env=variables) for each in hosts
        ]
        assert sorted(agent.expect(r"generation 1: rank (\d) of 2")[1] for agent in agents) == ["0", "1"]
        assert [SERVES in agent.stderr for agent in agents] == [False, True]
        assert finish(processes, agents)


@pytest.mark.long
def test_srun_with_no_address_forms_one_job_and_two_steps_do_not_mix(processes, monkeypatch):
    start_slurm(processes, monkeypatch, nodes=2)
    line = ("srun", "-N2", "--oversubscribe", BIN / "rdzv", "run", "--nnodes=2", "--prefix", *GLOO_WORKER)
    steps = [processes.start(*line) for _ in range(2)]
    for step in steps:
        for rank in range(2):
            reduced(step, 1, rank, 2)
    assert len({step.expect(rf"{SERVES} (\S+),", "stderr")[1] for step in steps}) == 2
    assert finish(processes, steps)


def test_jobs_of_one_host_with_a_copied_id_both_run(processes):
    line = c10d(unassignable_port(), "--rdzv-id=100", nnodes=1)
    first = processes.agent(*line, worker=waiting_for(""))
    first.expect("0 of 1")
    assert processes.agent(*line, worker="echo second").succeeds() == "[0] second\n"
    assert finish(processes, [first])


def test_an_edited_launch_does_not_mix_with_an_agent_of_the_last(processes):
    line = ("--nnodes", 2, "--master-port", unassignable_port(), "--node-rank")
    first, old = (processes.agent(*line, rank, worker=waiting_for("old")) for rank in range(2))
    first.expect("0 of 2 old"), old.expect("1 of 2 old")
    first.signal(signal.SIGTERM)
    first.wait()
    first = processes.agent(*line, 0, worker=waiting_for(""))
    assert (old.wait(), old.stdout.count("\n"), "started again with another command" in old.stderr) == (5, 1, True)
    second = processes.agent(*line, 1, worker=waiting_for(""))
    second.expect("1 of 2")
    assert finish(processes, [first, second])


def test_an_agent_that_waits_says_what_may_be_the_reason_and_how_to_look(processes):
    agent = processes.agent("--nnodes", 2, "--master-port", unassignable_port(), "--node-rank", 1, worker="true")
    agent.expect("first host's agent runs the server.*script has the same name.*to look: rdzv status sh ", "stderr")


async def test_the_workers_store_frees_thousands_of_sessions_that_close_at_once(processes):
    store = HostedStore(pytest.fail, pytest.fail, drops_prefix=False)
    await store.listen(Endpoint("127.0.0.1", port := unassignable_port()))
    workers = processes.python(
        f"""
        from rendezvous.server.system import raise_descriptor_limit
        from tests.support.tcpstore import RawClient
        raise_descriptor_limit()
        clients = [RawClient({port}) for _ in range(6000)]
        input()
    """,
        cwd=ROOT,
    )
    await until(lambda: len(store._driver.core.sessions) == 6000)
    workers.tell()
    await until(lambda: not (store._driver.core.sessions or store._driver.connections))
    store.stop()


def test_heartbeats_hold_while_the_workers_store_is_busy(server, processes):
    """Its connections never leave it idle, for several times the `ttl`."""
    worker = python("""
        import os, time
        from itertools import takewhile, repeat
        from loadtest.side_by_side.driver import Driver
        from loadtest.side_by_side.stock_scripts import HELLO, add_one
        ends_at = time.monotonic() + 3
        steps = lambda: [HELLO, *[add_one(b"count")] * 5]
        with Driver(int(os.environ["MASTER_PORT"]), 800) as driver:
            driver.run(steps() for _ in range(800))
            driver.run(takewhile(lambda _: time.monotonic() < ends_at, repeat(add_one(b"count"))) for _ in range(800))
    """)
    agent = processes.plain_agent("--job=job", "--ttl=1", worker=worker, cwd=ROOT)
    assert (agent.wait(), agent.stderr.count("rdzv: ")) == (0, 1), agent.stderr


@pytest.mark.parametrize(("mode", "slots", "times"), [("agent", 4096, 1), ("agent", 4095, 0), ("relay", 4096, 0)])
async def test_a_large_job_is_told_of_the_relay_once(server, mode, slots, times):
    session = AgentSession(JoinOptions(job="job", size=(1, 1), command=(), agree_on="-", slots=slots), print)
    await session.join()
    store = WorkersStore(mode, (said := []).append)
    for _ in range(2):
        await store.start(session, pytest.fail)
        await store.workers_stopped(False)
        store.generation_ended()
    await session.leave()
    assert len([each for each in said if "--store relay" in each]) == times
