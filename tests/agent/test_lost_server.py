"""Agents outlive a server that loses its state."""

import os
import signal

import pytest

from tests.support.gangs import GLOO_WORKER, cause, finish, reduced
from tests.support.processes import BIN, python
from tests.support.proxy import Proxy
from tests.support.service import unassignable_port

UNTIL_FINISH = (
    "echo generation $RDZV_GENERATION: rank $RANK of $WORLD_SIZE, pid $$; until [ -e finish ]; do sleep 0.01; done"
)
FORMED = "the job has been formed again on the server"


@pytest.fixture
def daemon(processes, monkeypatch):
    running = processes.server(port=unassignable_port())
    monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
    return running


def start_gang(processes, count, *options, worker=UNTIL_FINISH):
    options = ("--job", "job", "--nnodes", count, *options)
    agents = [processes.agent(*options, "--host", f"node{index}", worker=worker) for index in range(count)]
    return agents, [reduced(agent, 1, rank, count) for rank, agent in enumerate(agents)]


def restart(processes, daemon):
    daemon.end()
    return processes.server(port=daemon.port)


@pytest.mark.parametrize(
    "store", ["agent", *(pytest.param(each, marks=pytest.mark.long) for each in ("rank0", "relay"))]
)
@pytest.mark.cases(quick=0, long=["agent", "relay"])
def test_training_runs_on_and_a_later_failure_restarts_it(processes, daemon, store):
    agents, pids = start_gang(processes, 2, "--store", store, worker=GLOO_WORKER)
    restart(processes, daemon)
    for agent in agents:
        agent.expect(FORMED, "stderr")
    os.kill(pids[1], signal.SIGKILL)
    for rank, agent in enumerate(agents):
        reduced(agent, 2, rank, 2)
        assert f"failed: rank 1 (pid {pids[1]}) was killed by SIGKILL; " in cause(agent, 1)
    assert finish(processes, agents)


def test_a_server_that_is_replaced_before_any_connection_is_refused_has_cut_nobody_off(processes, daemon):
    with Proxy(daemon.port) as way:
        agents, _ = start_gang(processes, 2, "--endpoint", way.endpoint, "--reconnect-grace=20")
        way.upstream_port = processes.server().port
        way.cut()
        for agent in agents:
            agent.expect(FORMED, "stderr")
        assert not [agent.stderr for agent in agents if "2 of 2 are back" in agent.stderr]
        assert finish(processes, agents)


@pytest.mark.long
def test_the_job_finishes_in_its_first_generation_after_two_losses_and_its_spare_stays_one(processes, daemon):
    agents, _ = start_gang(processes, 1)
    spare = processes.agent("--job", "job", "--spare", worker=UNTIL_FINISH)
    spare.expect("a spare for now", "stderr")
    for losses in (1, 2):
        daemon = restart(processes, daemon)
        agents[0].expect(rf"(?s)({FORMED}.*){{{losses}}}", "stderr")
        processes.python(
            """
            import json, subprocess, sys, time
            while json.loads(subprocess.check_output([sys.argv[1], "status", "job", "--json"]))["spares"] != 1:
                time.sleep(0.05)
        """,
            BIN / "rdzv",
        ).succeeds()
    assert finish(processes, [*agents, spare])
    assert (agents[0].stdout.count("\n"), spare.stdout) == (1, "")


def test_a_failure_during_the_outage_keeps_its_cause(processes, daemon):
    agents, pids = start_gang(processes, 2)
    daemon.end()
    os.kill(pids[0], signal.SIGKILL)
    agents[0].expect("the server is away", "stderr")
    restart(processes, daemon)
    for rank, agent in enumerate(agents):
        reduced(agent, 2, rank, 2)
        assert "was killed by SIGKILL" in cause(agent, 1)
    assert finish(processes, agents)


def test_a_host_that_waits_in_the_exit_barrier_finishes_with_the_others(processes, daemon):
    agents, _ = start_gang(processes, 2, worker=UNTIL_FINISH.replace("[ -e", "[ $RANK = 0 -o -e"))
    restart(processes, daemon)
    agents[0].expect(FORMED, "stderr")
    assert finish(processes, agents)
    assert [agent.stdout.count("\n") for agent in agents] == [1, 1]


STORE_USER = python("""
    import os, time, torch.distributed as dist
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.add("count", 1)
    print(f"generation {os.environ['RDZV_GENERATION']}: rank 0 of 1, pid {os.getpid()}")
    while not os.path.exists("finish"):
        time.sleep(0.01)
    print("count", store.add("count", 1))
""")


@pytest.mark.parametrize(("store", "generations"), [("agent", 1), ("relay", 2)])
@pytest.mark.cases(quick=1)
def test_an_agents_store_is_kept_and_a_relay_fails_rather_than_forget(processes, daemon, store, generations):
    [agent], _ = start_gang(processes, 1, "--store", store, worker=STORE_USER)
    restart(processes, daemon)
    agent.expect(FORMED, "stderr")
    assert finish(processes, [agent])
    assert (agent.stdout.count("generation"), agent.stdout.count("count"), agent.stdout[-8:]) == (
        generations,
        1,
        "count 2\n",
    )


@pytest.mark.long
def test_torchruns_agents_outlive_it_too(processes, daemon):
    options = ("--rdzv-backend=rdzv", "--rdzv-id=job", "--nnodes=2", "--no-python")
    agents = [processes.start(BIN / "torchrun", *options, *GLOO_WORKER) for _ in range(2)]
    for agent in agents:
        agent.expect("of 2")
    restart(processes, daemon)
    for agent in agents:
        agent.expect(FORMED, "stderr")
    assert finish(processes, agents)
    assert [agent.stdout.count("of 2") for agent in agents] == [1, 1]


@pytest.mark.long
def test_a_spare_does_not_run_a_job_again_that_finished_around_the_loss(processes, daemon):
    agents, _ = start_gang(processes, 1)
    spare = processes.agent("--job", "job", "--spare", worker=UNTIL_FINISH)
    spare.expect("a spare for now", "stderr")
    spare.signal(signal.SIGSTOP)
    restart(processes, daemon)
    assert finish(processes, agents)
    spare.signal(signal.SIGCONT)
    assert spare.succeeds() == ""


def test_a_worker_that_only_closes_its_group_succeeds_after_the_server_has_lost_its_state(processes):
    server = processes.server(port=unassignable_port())
    worker = python("import rdzv\nwith rdzv.join(): print('joined'); input()")
    agent = processes.plain_agent("--job=job", "--endpoint", server.endpoint, worker=worker)
    agent.expect("joined")
    server.end()
    processes.server(port=server.port)
    agent.expect("formed again", "stderr")
    agent.tell()
    assert (agent.wait(), "Traceback" in agent.stderr) == (0, False)
