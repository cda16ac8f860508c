"""Real agents, whose workers stop at one step."""

import os
import signal

import pytest

from rdzv.host import free_port
from tests.support.gangs import cause, finish
from tests.support.pods import Pod
from tests.support.processes import python
from tests.support.stepping import STEPPER, began, saved, saves
from tests.support.waiting import wait_until

NO_RESTARTS = ("--max-restarts", 0, "--stop-timeout", 60, "--last-call", 0.1)


def pair(node, *options, **settings):
    agents = [node(index, 2, *NO_RESTARTS, *options, worker=STEPPER, **settings) for index in range(2)]
    return agents, [began(agent, 1, rank)[1] for rank, agent in enumerate(agents)]


def assert_no_step_is_lost(before, after, generation):
    (step,) = {saved(agent, generation, rank) for rank, agent in enumerate(before)}
    assert {began(agent, generation + 1, rank)[0] for rank, agent in enumerate(after)} == {step + 1}
    return step


def test_growth_a_restart_a_cordon_and_a_pre_emption_lose_no_step_and_spend_no_restart(node, command, processes):
    def start(index):
        return node(index, "1:2", *NO_RESTARTS, worker=STEPPER)

    began(a := start(0), 1, 0)
    assert_no_step_is_lost([a], [a, b := start(1)], 1)

    told = command("restart", "job", "--reason", "new code").succeeds()
    assert told == "job 'job' restarts once the workers that call should_stop have stopped\n"
    step = assert_no_step_is_lost([a, b], [a, b], 2)
    assert cause(b, 2) == f"an operator asked for a restart: new code; the workers stopped at step {step}"
    assert f"the workers have 60 s to stop after step {step - 1}, as an operator asked for a restart" in b.stderr

    (c := start(2)).expect("a spare for now", "stderr")
    command("cordon", "job", " Node0 ").succeeds()
    assert_no_step_is_lost([a, b], [c, b], 3)
    a.expect("node0 is cordoned", "stderr")

    c.signal(signal.SIGTERM)
    step = assert_no_step_is_lost([c, b], [b], 4)
    assert (c.wait(), cause(b, 4)) == (
        143,
        f"host node2 ('agent2', node rank 0) left: its agent got SIGTERM; the workers stopped at step {step}",
    )
    assert finish(processes, [a, b])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGURG], ids=["TERM", "URG to every process"])
def test_all_agents_get_notice_together_while_the_first_runs_the_server(node, monkeypatch, number):
    monkeypatch.setenv("RDZV_ENDPOINT", f"127.0.0.1:{free_port()}")
    agents, _ = pair(node, "--serve")
    for process in [each for agent in agents for each in agent.tree()[: 1 if number == signal.SIGTERM else None]]:
        process.send_signal(number)
    assert [agent.wait() for agent in agents] == [143, 143]
    assert saves(agents) == 2 * saves(agents)[:1] != []


def test_a_rank_that_is_blocked_answers_and_the_stop_waits_for_it(node, command, server, processes):
    agents, _ = pair(node)
    (pause := processes.folder / "pause-1").touch()
    wait_until(lambda: "all_gather" in command("status", "job").succeeds())
    command("restart", "job").succeeds()
    agents[0].expect("to stop after step", "stderr")
    assert "stopping after step" in command("status", "job").succeeds()
    assert saves(agents) == []
    pause.unlink()
    assert_no_step_is_lost(agents, agents, 1)


def test_a_death_during_the_stop_is_a_failure(node, command, processes):
    agents, pids = pair(node, env={"SAVE_SECONDS": 600})
    command("restart", "job").succeeds()
    agents[0].expect("to stop after step", "stderr")
    os.kill(pids[1], signal.SIGKILL)
    assert [agent.wait() for agent in agents] == [1, 1]
    assert "was killed by SIGKILL" in cause(agents[0], 1)


def test_workers_that_take_too_long_get_the_signal(node, command):
    agents, _ = pair(node, "--stop-timeout", 1, env={"SAVE_SECONDS": 600})
    agents[1].signal(signal.SIGTERM)
    assert agents[1].wait() == 143
    assert cause(agents[0], 1).endswith("the workers had not all stopped within 1 s (--stop-timeout)")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_that_does_not_call_it_gets_the_signal_and_so_does_any_after_ctrl_c(node, number):
    worker = python(f"""
        import signal, sys, time, rdzv
        signal.signal({int(number)}, lambda *_: sys.exit(print("signalled")))
        group = rdzv.join()
        {"group.should_stop(1)" if number == signal.SIGINT else ""}
        print("ready"), time.sleep(600)
    """)
    (agent := node(0, 1, "--stop-timeout", 600, worker=worker)).expect("ready")
    agent.signal(number)
    assert (agent.wait(), agent.stdout) == (128 + number, "[0] ready\n[0] signalled\n")


def test_a_worker_that_exits_with_0_on_a_signal_of_its_own_has_not_finished_the_job(node, command, processes):
    worker = python("""
        import os, time, rdzv
        rdzv.join().should_stop(1)
        print("ready")
        while not os.path.exists("leave"):
            time.sleep(0.01)
    """)
    (agent := node(0, 1, "--stop-timeout", 600, worker=worker)).expect("ready")
    agent.signal(signal.SIGTERM)
    agent.expect("to stop after step 1", "stderr")
    (processes.folder / "leave").touch()
    assert agent.wait() == 143
    assert "finished" not in command("status", "job").succeeds()


@pytest.mark.long
def test_a_server_that_loses_its_state_during_the_stop_does_not_finish_the_job(processes, command, monkeypatch):
    worker = python("""
        import itertools, os, time, rdzv
        group = rdzv.join()
        group.should_stop(0), print("generation", group.generation)
        next(step for step in itertools.count() if time.sleep(0.01) or group.should_stop(step))
        print("stopped")
        while not os.path.exists("saved"):
            time.sleep(0.01)
    """)
    monkeypatch.setenv("RDZV_ENDPOINT", (server := processes.server()).endpoint)
    (agent := processes.agent("--job", "job", "--max-restarts", 0, worker=worker)).expect("generation 1")
    command("restart", "job").succeeds()
    agent.expect("stopped")
    server.signal(signal.SIGKILL)
    (processes.folder / "saved").touch()
    agent.expect("have succeeded, but the server is away", "stderr")
    processes.server(port=server.port)
    agent.expect(r"generation \d\n(.|\n)*generation \d\n")


@pytest.mark.long
def test_a_pod_that_is_evicted_saves_at_the_agreed_step_with_the_others(server, processes):
    """The save takes longer than the wrapper waits for a sidecar that says nothing."""
    pods = [Pod(processes, index, "--nnodes", "1:2", "--max-restarts", 0, "--stop-timeout", 60) for index in range(2)]
    mains = [pod.start_main(STEPPER, SAVE_SECONDS=3.5) for pod in pods][::-1]
    for rank, main in enumerate(mains):
        began(main, 1, rank)
    mains[1].signal(signal.SIGTERM)
    assert_no_step_is_lost(mains, mains[:1], 1)
    assert mains[1].wait() == 143
    assert finish(processes, mains[:1])
