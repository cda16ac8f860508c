"""examples/ddp.py runs in tests/handoff/test_torch.py."""

import re
import signal
import sys

import pytest

from tests.support.manual import shown
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

WEIGHTS = "weights [1.42161758, -2.08383242, 0.35078382]\n"  # of 60 steps in one process


def example(processes, name, *arguments):
    return processes.start(sys.executable, ROOT / "examples" / name, *arguments)


def test_demo_and_hello(processes):
    lines = example(processes, "demo.py").succeeds().splitlines()
    assert sorted(line[:11] for line in lines[1:5]) == [f"rank {rank} of 4" for rank in range(4)]
    assert len({line[11:] for line in lines[1:5]}) == 1


def test_work_queue(server, processes):
    assert example(processes, "work_queue.py").succeeds() == "sum of squares: 385\n"


@pytest.mark.long
def test_elastic_ddp_loses_a_node_and_ends_with_the_right_result(processes):
    run = example(processes, "lose_a_node.py")
    assert "ended with the same weights" in run.succeeds(150)
    assert re.search(r"rank 0 of 2 starts at step [1-9]", run.stdout)
    assert WEIGHTS in run.stdout


@pytest.mark.long
def test_the_elastic_loop_loses_a_member_and_ends_with_the_right_result(server, processes, tmp_path):
    members = [example(processes, "elastic_loop.py", "model.pt") for _ in range(4)]
    ranks = [int(member.expect(r"rank (\d) of 4 starts at step 0")[1]) for member in members]
    wait_until((tmp_path / "model.pt").exists)
    members.pop(ranks.index(2)).signal(signal.SIGKILL)
    for member in members:
        assert member.succeeds().endswith(WEIGHTS)
        assert re.search(r"ended: rank 2 .* died.*\nrank \d of 3 starts at step [1-9]", member.stdout)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_job_heals_itself_through_every_kind_of_fault(processes):
    command = shown("production.md", "overnight.py").replacing({"examples": ROOT / "examples"})
    story = command.start(processes).succeeds(500)
    assert story.endswith("ended with the same weights as an undisturbed run.\n")
    for event in (
        "was killed by SIGKILL",
        "it hung: rank 1",
        "is benched",
        "stopped at step",
        "start warm",
        "snapshot",
    ):
        assert event in story
