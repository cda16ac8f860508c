"""Launches do not mix, and an extra host joins as a spare."""

import signal

import pytest

from tests.support.gangs import GLOO_WORKER, finish, reduced
from tests.support.manual import shown
from tests.support.processes import python
from tests.support.service import unassignable_port

UNTIL_FINISH = "echo ran $0; until [ -e finish ]; do sleep 0.01; done"


@pytest.mark.parametrize(("argument", "told"), [("b", "with another command"), ("a", "this host has run nothing")])
def test_a_second_launch_under_a_running_jobs_name_does_not_exit_with_0(server, processes, argument, told):
    (first := processes.plain_agent("--job=sweep", worker=["sh", "-c", UNTIL_FINISH, "a"])).expect("ran a")
    second = processes.plain_agent("--job=sweep", worker=["sh", "-c", UNTIL_FINISH, argument])
    second.expect("a spare for now|another command", "stderr")
    assert finish(processes, [first])
    assert (second.wait(), second.stdout, told in second.stderr) == (8, "", True)


@pytest.mark.parametrize(("number", "found"), [(signal.SIGINT, "[]"), (signal.SIGTERM, "['lr']")], ids=["INT", "TERM"])
def test_the_next_launch_finds_no_keys_after_ctrl_c_and_is_told_of_any_others(server, processes, number, found):
    worker = python(
        "import rdzv, time; s = rdzv.Store(); keys = s.keys(); s.set('lr', '1'); print(keys); time.sleep(99)"
    )
    (first := processes.plain_agent("--job=job", worker=worker)).expect(r"\[\]")
    first.signal(number)
    first.wait()
    second = processes.plain_agent("--job=job", worker=worker)
    assert second.expect(r"\[.*\]")[0] == found
    assert ("has 1 key from before this launch" in second.stderr) == (found != "[]")


def test_a_job_keeps_no_keys_on_a_server_that_ends_with_its_neighbour(processes):
    place = "--serve", f"--endpoint=127.0.0.1:{unassignable_port()}"
    counter = python(
        "import rdzv, time; print(rdzv.Store().add('done', 41), rdzv.Store('cache').add('n')); time.sleep(99)"
    )
    processes.plain_agent("--job=a", *place, worker=counter).expect("^41 1$")
    for guest in [processes.plain_agent("--job=b", *place, "--nnodes=2", worker=counter) for _ in range(2)]:
        assert (guest.wait(), guest.stdout, "give each job a port of its own" in guest.stderr) == (1, "", True)


def test_hosts_whose_final_exit_codes_differ_are_refused(server, processes):
    processes.agent("--job=job", "--nnodes=2", worker="true").expect("1 of 2 hosts came", "stderr")
    other = processes.agent("--job=job", "--nnodes=2", "--final-exit-codes=42", worker="true")
    assert (other.wait(), "with store=agent and --final-exit-codes 42, but" in other.stderr) == (5, True)


def test_a_flag_for_the_output_does_not_set_a_host_apart(server, processes):
    flags = [(), ("--local-ranks-filter=0",), ("--tee=3", "--no-python")]
    agents = [processes.plain_agent("--job=job", "--nnodes=3", *each, worker="true") for each in flags]
    assert [agent.wait() for agent in agents] == [0, 0, 0]


@pytest.mark.long
def test_a_spare_joins_the_readmes_static_line_and_takes_a_lost_hosts_rank(processes):
    (processes.folder / "train.py").write_text(GLOO_WORKER[-1])
    flags = f"127.0.0.1 --master-port {unassignable_port()} --max-restarts 1"
    line = shown("README.md", "rdzv run --nnodes 4").replacing(
        {"nnodes 4": "nnodes 2", "head": flags, "node 8": "node 1"}
    )
    hosts = [line.start(processes, env={"RANK": rank}) for rank in range(2)]
    reduced(hosts[1], 1, 1, 2)
    spare = line.replacing({"--node-rank $RANK": "--spare"}).adding("--another-argument").start(processes)
    spare.expect("a spare for now", "stderr")
    hosts.pop().signal_tree(signal.SIGKILL)
    reduced(spare, 2, 1, 2)
    assert finish(processes, [*hosts, spare])
