"""examples/ddp.py runs in tests/handoff/test_torch.py."""

import sys

from tests.support.processes import ROOT


def example(processes, name, *arguments):
    return processes.start(sys.executable, ROOT / "examples" / name, *arguments)


def test_demo_and_hello(processes):
    lines = example(processes, "demo.py").succeeds().splitlines()
    assert sorted(line[:11] for line in lines[1:5]) == [f"rank {rank} of 4" for rank in range(4)]
    assert len({line[11:] for line in lines[1:5]}) == 1


def test_work_queue(server, processes):
    assert example(processes, "work_queue.py").succeeds() == "sum of squares: 385\n"
