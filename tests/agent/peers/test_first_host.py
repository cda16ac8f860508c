"""The agent that runs the job's server is lost, leaves, or returns."""

import json
import signal

import psutil
import pytest

from tests.support.gangs import cause, finish, reduced
from tests.support.processes import BIN, is_gone
from tests.support.proxy import Proxy
from tests.support.service import unassignable_port
from tests.support.waiting import wait_until

WORKER = """
    trap 'until [ $RANK = 0 -o -e save ]; do sleep 0.02; done; echo saved; exit' TERM
    echo generation $RDZV_GENERATION: rank $RANK of $WORLD_SIZE, pid $$
    until [ -e finish ]; do sleep 0.02; done
"""


@pytest.fixture
def port():
    return unassignable_port()


@pytest.fixture
def way(port):
    with Proxy(port, port=unassignable_port()) as proxy:
        yield proxy


@pytest.fixture
def start(processes, port):
    endpoint = f"127.0.0.1:{port}"

    def agent(host, *options):
        options = ("--job=job", "--endpoint", endpoint, "--nnodes=1:2", "--last-call=60", "--ttl=3", *options)
        return processes.agent(*options, "--host", host, *["--serve"] * (host == "a"), worker=WORKER)

    return agent


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["silent", "killed"])
@pytest.mark.cases(quick=0)
def test_the_others_say_so_stop_their_workers_wait_and_exit_with_the_cause(processes, start, way, number):
    """Silence may be a partition, and a save could then overwrite newer work."""
    (processes.folder / "save").touch()
    first = start("a")
    first.expect("this host cannot be replaced: to survive its loss, run rdzv-server elsewhere", "stderr")
    other = start("b", "--join-timeout=6", "--endpoint", way.endpoint)
    worker = psutil.Process(reduced(other, 1, 1, 2))
    if number == signal.SIGKILL:
        way.close_cleanly()
    first.signal_tree(number)
    other.expect("the agent that runs the job's server, on a, is lost or out of reach", "stderr")
    wait_until(lambda: is_gone(worker))
    assert other.process.poll() is None
    assert (other.wait(), "saved" in other.stdout) == (4, number == signal.SIGKILL)
    assert (
        "on a, is lost or out of reach, and has not returned in time (--join-timeout)" in other.stderr.splitlines()[-1]
    )


def test_when_it_leaves_the_others_save_and_start_nothing_until_it_is_back_and_the_record_goes_on(processes, start):
    first, other = start("a"), start("b")
    reduced(first, 1, 0, 2), reduced(other, 1, 1, 2)
    first.signal(signal.SIGTERM)
    first.expect("so it stays for the 1 that still need it", "stderr")
    (processes.folder / "save").touch()
    assert (first.wait(), other.stdout.splitlines()[1:]) == (128 + signal.SIGTERM, ["[1] saved"])
    assert "starting" not in other.stderr.partition(" ended: ")[2]

    first = start("a", "--log-dir=logs")
    other.expect(r"generation 2: rank \d of \d")
    first.expect(r"generation \d: rank \d of 2")
    assert finish(processes, [first, other])
    [record] = processes.folder.glob("logs/*/record.json")
    assert json.loads(record.read_text())["generations"][-1]["cause"]["text"] == cause(other, 1)


@pytest.mark.long
def test_when_it_returns_after_a_loss_it_is_the_cause(processes, start):
    first, other = start("a"), start("b")
    reduced(other, 1, 1, 2)
    (processes.folder / "save").touch()
    first.end()
    other.expect("stopping the workers", "stderr")
    first = start("a")
    assert cause(other, 1) == "host a (node rank 0) failed: its agent, which ran the job's server, was lost"
    first.expect(r"of 2\), after 1 restart", "stderr")
    assert finish(processes, [first, other])


@pytest.mark.long
def test_when_it_was_only_frozen_no_other_host_is_blamed(processes, start):
    first, other = start("a"), start("b")
    reduced(other, 1, 1, 2)
    first.signal(signal.SIGSTOP)
    other.expect("stopping the workers", "stderr")
    first.signal(signal.SIGCONT)
    assert cause(first, 1).startswith("b has stopped its workers, since the agent that runs the job's server, on a,")
    assert finish(processes, [first, other])


@pytest.mark.long
def test_under_torchrun_it_stays_for_the_others_saves_too(processes):
    options = (
        "--rdzv-backend=rdzv",
        "--rdzv-id=job",
        f"--rdzv-endpoint=127.0.0.1:{unassignable_port()}",
        "--nnodes=1:2",
    )

    def torchrun(conf):
        flags = (f"--rdzv-conf=serve=1,last_call_timeout=60,{conf}", "--no-python", "sh", "-c", WORKER)
        return processes.start(BIN / "torchrun", *options, *flags)

    first, other = torchrun("host=a,is_host=1"), torchrun("host=b,is_host=0")
    first.expect("rank 0 of 2"), other.expect("rank 1 of 2")
    first.signal(signal.SIGTERM)
    first.expect("so it stays for the 1 that still need it", "stderr")
    (processes.folder / "save").touch()
    other.expect("saved")
    first.wait()
