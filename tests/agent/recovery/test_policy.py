"""The flags of the restart policy, and the operators' commands when they cannot be obeyed."""

import signal

import pytest

from tests.support.pods import Pod
from tests.support.processes import python

SECOND_EXITS = "[ $RANK = 1 ] || exec sleep 600; until [ -e go ]; do sleep 0.01; done; echo no data >&2; exit {}"


@pytest.mark.long
def test_a_final_exit_code_is_every_agents_and_every_pods(node, server, processes):
    flags, worker = ("--final-exit-codes", " 42, 78 "), SECOND_EXITS.format(78)
    agents = [node(index, 2, *flags, worker=worker) for index in range(2)]
    agents[1].expect("starting rank 1", "stderr")
    agents.append(node(2, 2, *flags, "--spare", worker=worker))
    agents[2].expect("a spare for now", "stderr")
    agents.append((pod := Pod(processes, 3, "--nnodes", 2, "--store", "agent", *flags)).start_main(worker))
    pod.says("a spare for now")
    (processes.folder / "go").touch()
    assert [agent.wait() for agent in agents] == [78] * 4
    assert "no data; 78 is one of --final-exit-codes" in agents[0].stderr
    assert agents[1].stderr.count("starting rank") == 1


def test_a_pods_final_exit_code(server, processes):
    assert Pod(processes, 0, "--final-exit-codes", 42).start_main("exit 42").wait() == 42


def test_another_code_restarts_with_a_backoff_and_within_a_window(processes):
    flags = "--final-exit-codes", 42, "--restart-backoff", 2.5, "--restart-window", 600, "--max-restarts", 2
    agent = processes.agent(*flags, worker="exit 43")
    assert agent.wait() == 1
    _, first, second, third = agent.stderr.split("starting rank")
    assert ["(--restart-backoff)" in each for each in (first, second)] == [False, True]
    assert "with no restarts left (2 allowed in 600 s by --max-restarts)" in third


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--final-exit-codes", "42,x"), "--final-exit-codes: 'x' is not an exit code from 1 to 255"),
        (("--final-exit-codes", "0"), "--final-exit-codes: '0' is not an exit code from 1 to 255"),
        (("--check", " "), "--check: the command is empty"),
        (("--check-timeout", 5), "--check-timeout needs --check, and must be above 0"),
        (("--restart-window", 0), "restart_window must be at least 1 seconds, not 0.0"),
        (("--restart-backoff", "inf"), "restart_backoff must be at most 86400 seconds, not inf"),
        (("--warm", "--no-probe"), "--warm works through the probe, so it cannot go with --no-probe"),
    ],
)
def test_a_mistake_gets_one_line(processes, flags, complaint):
    agent = processes.agent(*flags, worker="true")
    assert (agent.wait(), agent.stderr) == (2, f"rdzv: {complaint}\n")


def test_the_operators_commands_say_why_they_do_nothing(node, command):
    unknown = command("cordon", "job", "node0")
    assert (unknown.wait(), "does not know job 'job'" in unknown.stderr) == (7, True)
    node(0, 2, worker="true").expect("1 of 2 hosts came", "stderr")
    for arguments, code, complaint in [
        (("restart", "job"), 5, "there is nothing to restart: job 'job' is forming"),
        (("uncordon", "job", "node0"), 5, "node0 is neither cordoned nor benched in job 'job'"),
        (("cordon", "job", ""), 2, "host must be a string of 1 to 255 printable characters"),
    ]:
        assert ((refused := command(*arguments)).wait(), complaint in refused.stderr) == (code, True)


def test_a_signal_counts_as_the_code_that_a_shell_gives_it(processes):
    assert processes.agent("--final-exit-codes", 137, worker="kill -9 $$").wait() == 137


def test_a_final_exit_code_counts_during_a_planned_stop(processes):
    worker = python("""
        import itertools, os, time, rdzv
        group = rdzv.join()
        group.should_stop(0), print("ready")
        next(step for step in itertools.count() if time.sleep(0.01) or group.should_stop(step))
        os._exit(42)
    """)
    (agent := processes.agent("--final-exit-codes", 42, worker=worker)).expect("ready")
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 42
