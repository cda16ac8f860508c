"""Real agents with real gloo workers, through each kind of fault."""

import os
import signal

import pytest

from tests.support.gangs import GLOO_WORKER, cause, finish, reduced
from tests.support.processes import is_gone
from tests.support.waiting import peek, wait_until


@pytest.fixture
def node(server, processes):
    def start(index, nnodes, *options, worker=GLOO_WORKER):
        identity = ("--job", "job", "--host", f"node{index}", "--name", f"agent{index}")
        return processes.agent(*identity, "--nnodes", nnodes, "--last-call", 600, *options, worker=worker)

    return start


def running(agents, generation):
    return [reduced(agent, generation, rank, len(agents)) for rank, agent in enumerate(agents)]


@pytest.mark.long
def test_a_worker_is_killed_and_then_one_raises(node, processes):
    agents = [node(0, 2, "--nproc-per-node", 2), node(1, 2)]
    reduced(agents[0], 1, 0, 3)
    os.kill(victim := reduced(agents[1], 1, 2, 3), signal.SIGKILL)
    told = f"host node1 ('agent1', node rank 1) failed: rank 2 (pid {victim}) was killed by SIGKILL"
    assert [cause(agent, 1).partition(";")[0] for agent in agents] == [told] * 2

    victim = reduced(agents[0], 2, 1, 3)
    (processes.folder / "raise-2-1").touch()
    told = f"host node0 ('agent0', node rank 0) failed: rank 1 (pid {victim}) exited with code 1: ValueError: bad batch"
    assert [cause(agent, 2) for agent in agents] == [told] * 2
    reduced(agents[1], 3, 2, 3)
    assert finish(processes, agents)


@pytest.mark.parametrize("lost", [1, 0], ids=["a node", "rank 0's node"])
@pytest.mark.cases(quick=1)
def test_a_node_is_killed(node, processes, lost):
    agents = [node(index, "2:3") for index in range(3)]
    running(agents, 1)
    agents.pop(lost).signal_tree(signal.SIGKILL)
    running(agents, 2)
    assert all(
        cause(agent, 1).startswith(f"host node{lost} ('agent{lost}', node rank {lost}) failed") for agent in agents
    )
    assert finish(processes, agents)


@pytest.mark.long
def test_a_node_is_frozen_and_comes_back_as_a_newcomer(node, processes):
    agents = [node(0, "1:2", "--ttl", 4), node(1, "1:2")]
    running(agents, 1)
    _, supervisor, *stale = agents[0].tree()
    agents[0].signal_tree(signal.SIGSTOP)
    running(agents[1:], 2)
    assert cause(agents[1], 1) == "host node0 ('agent0', node rank 0) failed: nothing heard from it for 4 s"
    agents[0].signal_tree(signal.SIGCONT)
    running(agents[::-1], 3)
    assert (cause(agents[0], 1), all(map(is_gone, stale))) == (cause(agents[1], 1), True)
    assert (len(stale), agents[0].tree()[1]) == (1, supervisor)
    assert finish(processes, agents)


@pytest.mark.long
def test_a_node_is_replaced(node, processes):
    agents = [node(index, 3) for index in range(3)]
    running(agents, 1)
    agents[1].signal_tree(signal.SIGKILL)
    agents[0].expect(r"waiting to join job 'job': 2 of 3 hosts came: .*missing node ranks: 1$", "stderr")
    agents[1] = node(9, 3)
    running(agents, 2)
    assert finish(processes, agents)


@pytest.mark.long
def test_a_spare_is_promoted(node, processes):
    agents = [node(index, 2) for index in range(2)]
    running(agents, 1)
    spare = node(9, 2)
    spare.expect("a spare for now", "stderr")
    agents[0].signal_tree(signal.SIGKILL)
    running([spare, agents[1]], 2)
    assert finish(processes, [spare, agents[1]])


@pytest.mark.long
def test_a_node_is_added_without_spending_a_restart(node, processes):
    options = ("1:3", "--max-restarts", 0, "--last-call", 0.2)
    agents = [node(5, *options)]
    running(agents, 1)
    agents.append(node(1, *options))
    running(agents, 2)
    assert cause(agents[0], 1).endswith("asked for a new generation: 1 more can join")
    assert finish(processes, agents)


@pytest.mark.long
def test_a_restarted_agent_takes_its_seat_back_under_its_name(node, processes):
    worker = (
        "echo generation $RDZV_GENERATION: rank $RANK of $WORLD_SIZE, pid $$; [ $RDZV_GENERATION = 2 ] || sleep 600"
    )
    agents = [node(index, 2, "--ttl", 600, worker=worker) for index in range(2)]
    running(agents, 1)
    spare = node(9, 2, worker=worker)
    spare.expect("a spare for now", "stderr")
    agents[0].signal(signal.SIGSTOP)  # so that it cannot answer for its name
    dying, agents[0] = agents[0], node(0, 2, worker=worker)
    agents[0].expect("silent but not yet known to be gone", "stderr")
    dying.signal(signal.SIGKILL)
    running(agents, 2)
    assert spare.succeeds() == ""


@pytest.mark.parametrize(
    ("has_finished", "number", "code"),
    [(True, signal.SIGKILL, 0), (True, signal.SIGTERM, 0), (False, signal.SIGKILL, 1)],
    ids=["finished and killed", "finished and stopped", "unfinished"],
)
def test_a_lost_host_fails_the_job_only_if_its_workers_had_not_succeeded(
    node, server, processes, has_finished, number, code
):
    slow = "while [ ! -e finish ]; do sleep 0.01; done; echo saved"
    early, late = node(0, 2, "--max-restarts", 0, worker="true"), node(1, 2, "--max-restarts", 0, worker=slow)
    early.expect("waiting in the exit barrier: 1 of 2 have arrived, missing node rank 1", "stderr")
    victim, survivor = (early, late) if has_finished else (late, early)
    victim.signal(number)
    victim.wait()
    wait_until(lambda: peek(server, lambda core: len(core.jobs.by_name["job"].membership.seats.by_name)) < 2)
    (processes.folder / "finish").touch()
    assert (survivor.wait(), survivor.stdout) == (code, "[1] saved\n" * has_finished)
    assert ("failed: its connection closed" in survivor.stderr) != has_finished
