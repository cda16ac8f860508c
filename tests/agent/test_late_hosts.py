"""A host that comes after its job has closed, and a command that is run again."""

import pytest

from tests.support.processes import BIN
from tests.support.proxy import Proxy
from tests.support.waiting import peek, wait_until

OPTIONS = ("--job=job", "--nnodes=1:2", "--last-call=0")
WORKER = "echo trained in generation $RDZV_GENERATION"
STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}


@pytest.mark.parametrize("variables", [STEP, {"RDZV_LAUNCH_ID": "run-1"}, {}], ids=["Slurm", "given id", "no id"])
def test_a_late_host_does_not_train_alone_and_the_same_command_runs_again(server, processes, monkeypatch, variables):
    monkeypatch.setattr("rendezvous.core.jobs.launches.DOUBT_SECONDS", 600 if variables else 0.1)

    def on(host):
        return processes.agent(*OPTIONS, f"--host={host}", worker=WORKER, env=variables)

    assert on("a").succeeds() == "[0] trained in generation 1\n"
    late = on("b")
    assert (late.wait(), late.stdout) == (0 if variables else 8, "")
    assert ("this host came too late" if variables else "may be late for it or be a new launch") in late.stderr
    assert on("a").succeeds() == "[0] trained in generation 2\n"


def test_a_requeued_job_runs_on_other_hosts(server, processes):
    processes.agent(*OPTIONS, "--host=a", worker=WORKER, env=STEP).succeeds()
    again = processes.agent(*OPTIONS, "--host=b", worker=WORKER, env=STEP | {"SLURM_RESTART_COUNT": 1})
    assert again.succeeds() == "[0] trained in generation 2\n"


def test_a_host_that_comes_after_an_abort_exits_with_the_reason(server, processes):
    first = processes.agent("--job=job", "--nnodes=2", "--host=a", worker=WORKER, env=STEP)
    wait_until(lambda: peek(server, lambda core: any(job.membership.queue for job in core.jobs.by_name.values())))
    processes.start(BIN / "rdzv", "abort", "job", "--reason=wrong data").succeeds()
    for agent in (first, processes.agent("--job=job", "--nnodes=2", "--host=b", worker=WORKER, env=STEP)):
        assert (agent.wait(), agent.stdout, "an operator aborted it: wrong data" in agent.stderr) == (1, "", True)


def test_an_agent_that_could_not_reach_the_server_in_time_is_late_even_on_the_same_host(server, processes):
    with Proxy(server.port) as proxy:
        proxy.refuse = True
        late = processes.agent(*OPTIONS, f"--endpoint={proxy.endpoint}", worker=WORKER, env=STEP)
        late.expect("waiting for a server", "stderr")
        processes.agent(*OPTIONS, worker=WORKER, env=STEP).succeeds()
        proxy.refuse = False
        assert (late.succeeds(), "came too late" in late.stderr) == ("", True)


def test_a_launch_id_that_cannot_travel_is_a_mistake_in_the_command(server, processes):
    agent = processes.agent(*OPTIONS, worker=WORKER, env={"RDZV_LAUNCH_ID": "two\nlines"})
    assert (agent.wait(), "RDZV_LAUNCH_ID must be a string of 1 to 255" in agent.stderr) == (2, True)
