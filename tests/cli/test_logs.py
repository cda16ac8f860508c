import json
import signal

import pytest

from rendezvous import saved_jobs
from tests.support.processes import python
from tests.support.service import unassignable_port
from tests.support.waiting import wait_until

SPEAKER = 'echo loading; echo "rank $RANK" >&2; echo ready; sleep 600'


@pytest.fixture
def gang(server, processes):
    def start(worker, *flags):
        shared = "--job=job", "--nnodes=2", "--nproc-per-node=2", *flags
        agents = [processes.agent(*shared, f"--host=node{n}", worker=f"exec 2>&1; {worker}") for n in range(2)]
        for agent in agents:
            agent.expect(r"(?s)ready.*ready")
        return agents

    return start


def test_equal_lines_are_folded_in_their_order_and_can_be_chosen(gang, command):
    gang(SPEAKER)
    first, *middle, last = command("logs", "job").succeeds().splitlines()
    assert (first, sorted(middle), last) == ("[0-3] loading", [f"[{n}] rank {n}" for n in range(4)], "[0-3] ready")
    assert command("logs", "job", "--rank", 2).succeeds() == "[2] loading\n[2] rank 2\n[2] ready\n"
    assert command("logs", "job", "--rank", "0, 2 - 3", "-n", 1).succeeds() == "[0,2-3] ready\n"
    assert command("logs", "job", "--host", "NODE1", "-n", 1).succeeds() == "[2-3] ready\n"
    (line,) = json.loads(command("logs", "job", "--json", "-n", 1).succeeds())["lines"]
    assert (line["ranks"], line["count"], line["generation"]) == ([[0, 3]], 4, 1)


@pytest.mark.parametrize(
    ("flags", "code", "told"),
    [
        (["--rank=x"], 2, "not a rank"),
        (["--rank=9"], 0, "no output of those ranks"),
        (["--host=node9"], 0, "no host 'node9'"),
        (["--generation=2"], 2, "its latest is 1"),
    ],
)
def test_a_choice_of_nothing_says_so(server, processes, command, flags, code, told):
    processes.agent("--job=job", worker=SPEAKER).expect("ready")
    reader = command("logs", "job", *flags)
    assert (reader.wait(), reader.stdout, told in reader.stderr) == (code, "", True)


def test_a_follower_gets_each_line_once_through_a_restart_and_to_the_end(processes, command):
    worker = 'echo "start $RDZV_GENERATION"; read code; printf "last words"; exit $code'
    agent = processes.agent("--job=job", worker=worker)
    wait_until(saved_jobs.entries)
    follower = command("logs", "job", "--follow")
    follower.expect("start 1")
    agent.tell(1)
    follower.expect("start 2")
    agent.tell(0)
    expected = "[0] start 1\n[0] last words\n--- generation 2 ---\n[0] start 2\n[0] last words\n"
    assert (follower.succeeds(), agent.wait()) == (expected, 0)
    assert command("logs", "job", "--generation=1").succeeds() == "[0] start 1\n[0] last words\n"
    assert command("logs", "job", "--generation=all").succeeds() == f"--- generation 1 ---\n{expected}"


def test_output_stays_text_and_has_no_token(server, processes, command):
    worker = python(r"""
        import os, time
        os.write(1, b"\x1b[31mred\x1b[0m \x1b]0;title\x07 \xff\n10%\r20%\r30%\n")
        print(os.environ["RDZV_TOKEN"], "x" * 100_000, "\nready", end="", flush=True)
        time.sleep(600)
    """)
    processes.agent("--job=job", worker=worker).expect("ready")
    styled, bar, long, unended = command("logs", "job").succeeds().splitlines()
    assert (styled[:8], "\x1b" in styled, "\x07" in styled) == ("[0] red ", False, False)
    assert (bar, long[:14], len(long) < 2100, unended) == ("[0] 30%", "[0] [token] xx", True, "[0] ready")


def test_a_flood_keeps_its_end_and_reaches_the_console_whole(server, processes, command):
    agent = processes.agent("--job=job", worker="seq 1000000; sleep 600")
    agent.expect(" 1000000$")
    lines = command("logs", "job", "-n", 5000).succeeds().splitlines()
    assert lines == [f"[0] {n}" for n in range(995_001, 1_000_001)]
    assert agent.stdout.count("\n") == 1_000_000


def test_a_host_that_does_not_answer_is_named_and_the_rest_are_shown(gang, command):
    _, frozen = gang(SPEAKER, "--ttl=600")
    frozen.signal(signal.SIGSTOP)
    reader = command("logs", "job", "-n", 1)
    assert (reader.succeeds(), "node1: its agent has not answered" in reader.stderr) == ("[0-1] ready\n", True)


def test_stdout_is_kept_from_a_pipe_and_said_to_be_missing_if_it_is_a_file(server, processes, command):
    worker = "echo out; echo err >&2; sleep 600"
    for job, before in {"pipe": ("sh", "-c", '"$@" | cat', "sh"), "file": ()}.items():
        agent = processes.plain_agent(f"--job={job}", worker=worker, before=before)
        agent.expect("^out")
        agent.expect("^err", "stderr")
    assert sorted(command("logs", "pipe").succeeds().splitlines()) == ["[0] err", "[0] out"]
    reader = command("logs", "file")
    assert (reader.succeeds(), "straight to a file" in reader.stderr) == ("[0] err\n", True)


@pytest.mark.parametrize("flags", [(), ("--state-dir", "state")], ids=["no state", "state"])
def test_a_follower_goes_on_where_it_was_after_a_restart_of_the_server(processes, command, flags):
    server = processes.server(*flags, port=unassignable_port())
    agent = processes.agent("--job=job", "--endpoint", server.endpoint, worker="echo 1; head -n 1; head -n 1")
    wait_until(lambda: [each for each in saved_jobs.entries() if each.job["state"] == "running"])
    follower = command("logs", "job", "-f")
    follower.expect("1")
    server.end()
    processes.server(*flags, port=server.port)
    agent.tell(2)
    follower.expect("2")
    agent.tell(3)
    assert follower.succeeds() == "[0] 1\n[0] 2\n[0] 3\n"


def test_it_says_when_there_are_earlier_lines(server, processes, command):
    processes.agent("--job=job", worker="seq 4; sleep 600").expect("4")
    readers = [command("logs", "job", "-n", count) for count in (3, 4)]
    assert [(each.succeeds().count("\n"), "earlier lines" in each.stderr) for each in readers] == [
        (3, True),
        (4, False),
    ]
