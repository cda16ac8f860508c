import json
import signal

import psutil
import pytest

from rdzv.host import free_port
from tests.support.processes import is_gone, python
from tests.support.waiting import wait_until

NOTE = "--on-event=cat >> events"
WAITS = "echo ready; sleep 600"


def events(processes):
    path = processes.folder / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def names(processes):
    return [each["event"] for each in events(processes)]


def start_hosts(processes, count, *flags, worker, size=None):
    shared = "--job=job", f"--nnodes={size or count}", NOTE, *flags
    return [processes.plain_agent(*shared, f"--host=node{n}", worker=worker) for n in range(count)]


def test_a_restart_and_the_end_are_told_once_for_all_hosts(server, processes):
    worker = '[ "$RANK$RDZV_GENERATION" != 11 ] || { echo \'$(touch run) "bad" batch\' >&2; exit 1; }'
    agents = start_hosts(processes, 3, "--max-restarts=1", worker=worker)
    assert [agent.wait() for agent in agents] == [0] * 3
    ended, finished = events(processes)
    assert ended.items() >= {"event": "generation_ended", "job": "job", "generation": 1, "host": "node1"}.items()
    assert '$(touch run) "bad" batch' in ended["text"]
    assert (finished["event"], (processes.folder / "run").exists()) == ("job_finished", False)


def test_a_failure_with_no_restart_is_one_event_with_no_token(processes):
    assert processes.plain_agent(NOTE, worker='echo "$RDZV_TOKEN" >&2; exit 1').wait() == 1
    (event,) = events(processes)
    assert (event["event"], "[token]" in event["text"], "[token]" in event["detail"]) == ("job_failed", True, True)


def test_a_hang_is_told_once(server, processes):
    worker = python("import time, rdzv; group = rdzv.join(); time.sleep(600 * group.rank); group.barrier()")
    agents = start_hosts(processes, 2, "--hang-warning=1", "--hang-timeout=4", worker=worker)
    assert [agent.wait() for agent in agents] == [1, 1]
    assert [(each["event"], each["host"]) for each in events(processes)] == [("hang", "node1"), ("job_failed", "node1")]


def test_a_benched_host_is_told(server, processes):
    worker = '[ "$RDZV_HOST" != node1 ] || exit 1; sleep 600'
    start_hosts(processes, 2, "--max-restarts=9", "--last-call=600", worker=worker, size="1:2")
    wait_until(lambda: len(events(processes)) == 3)
    assert sorted(names(processes)) == ["generation_ended", "generation_ended", "host_benched"]
    assert {each["host"] for each in events(processes)} == {"node1"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda each: each.name)
def test_the_loss_of_the_first_host_is_told_once(processes, number):
    flags = "--job=job", "--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--ttl=2", NOTE
    agents = [processes.plain_agent(*flags, f"--node-rank={n}", f"--host=node{n}", worker=WAITS) for n in range(3)]
    for agent in agents:
        agent.expect("ready")
    agents[0].signal(number) if number == signal.SIGTERM else agents[0].signal_tree(number)
    assert all(agent.wait() for agent in agents[number != signal.SIGTERM :])
    assert [(each["event"], each["host"]) for each in events(processes)] == [("job_failed", "node0")]


def test_a_job_that_never_forms_is_told_once(server, processes):
    agents = start_hosts(processes, 2, "--join-timeout=2", worker="true", size=3)
    assert [agent.wait() for agent in agents] == [3, 3]
    assert names(processes) == ["job_failed"]


def test_a_command_that_hangs_holds_up_no_restart_and_leaves_no_process(processes):
    hook = "--on-event=sleep 600 & echo $! >> pids; wait"
    worker = '[ "$RDZV_GENERATION" = 2 ] || exit 1; echo again; read line'
    agent = processes.agent(hook, "--on-event-timeout=600", worker=worker)
    agent.expect("again")
    path = processes.folder / "pids"
    left = psutil.Process(int(wait_until(lambda: path.exists() and path.read_text())))
    agent.signal(signal.SIGKILL)
    wait_until(lambda: is_gone(left))


@pytest.mark.parametrize(
    ("hook", "told"),
    [("sleep 600", "took over 0.5 s (--on-event-timeout)"), ("echo no route; exit 7", "with code 7\n  | no route")],
)
def test_a_command_that_fails_is_told_of_and_changes_no_outcome(processes, hook, told):
    agent = processes.plain_agent("--on-event", hook, "--on-event-timeout=0.5", worker="true")
    assert (agent.wait(), told in agent.stderr) == (0, True)


def test_a_time_limit_needs_a_command(processes):
    agent = processes.plain_agent("--on-event-timeout=5", worker="true")
    assert (agent.wait(), "needs --on-event" in agent.stderr) == (2, True)


def test_a_server_that_never_answers_is_told_of_once(processes):
    flags = "--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--join-timeout=1", NOTE
    agents = [processes.plain_agent(*flags, f"--node-rank={n}", worker="true") for n in (1, 2)]
    assert ([agent.wait() for agent in agents], names(processes)) == ([4, 4], ["job_failed"])
