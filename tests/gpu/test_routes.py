"""Every route into a backend: undisturbed, and with a peer killed, after which a new generation must get it right."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.versions import torch_lacks
from tests.support.waiting import peek, wait_until

SIZES = {"none": 2, "collective": 3, "sub-mesh": 4, "connection": 2, "new_group": 3}  # by the fault
FAULTS = ["none", "collective", "sub-mesh", "connection"]
PATIENCE = 90


def worker(route, backend, fault):
    return [sys.executable, Path(__file__).with_name("worker.py"), route, backend, fault, SIZES[fault]]


def output(children):
    return "\n".join(f"--- exit code {child.process.poll()}\n{child.stdout}{child.stderr}" for child in children)


def check_sums(children, fault):
    """Each rank reports once, so an undefined result that was taken for a real one would show."""
    size, when = SIZES[fault], "with no" if fault == "none" else "after"
    expected = [f"rank {rank}: {{{size * (size + 1) / 2}}}, {when} failure" for rank in range(size)]
    assert sorted(re.findall("<(rank .*)>", "".join(child.stdout for child in children))) == expected, output(children)


def causes(server):
    return peek(server, lambda core: list(map(str, core.jobs.by_name["job"].history.endings.values())))


def run_without_launcher(processes, command, size):
    """Replaces each process that fails, as a scheduler would. Returns those that failed, and those that did not."""
    running, failed = [processes.start(*command) for _ in range(size)], []

    def all_succeeded():
        for index, child in enumerate(running):
            if child.process.poll():
                failed.append(child)
                assert len(failed) <= size, output(failed)
                running[index] = processes.start(*command)
        return all(child.process.poll() == 0 for child in running)

    try:
        wait_until(all_succeeded, PATIENCE)
    finally:
        print(output(failed + running))
    return failed, running


def check_failures(server, processes, failed, fault, survivors_may_end):
    if fault == "none":
        assert not failed
        return
    killed = int((processes.folder / "killed").read_text())
    assert f"rank {SIZES[fault] - 1} (pid {killed} on " in causes(server)[0]
    assert ") died: " in causes(server)[0]
    for child in failed:
        if child.pid != killed:
            assert survivors_may_end
            assert re.search(survivors_may_end, child.stderr)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("store", ["agent", "rank0", "relay"])
@pytest.mark.cases(long=["agent-sub-mesh", "rank0-collective", "relay-connection"])
def test_rdzv_run(server, processes, backend, store, fault):
    options = ("--job=job", f"--nproc-per-node={SIZES[fault]}", f"--store={store}", "--max-restarts=1")
    agent = processes.agent(*options, worker=worker("env", backend, fault))
    agent.succeeds(PATIENCE)
    check_sums([agent], fault)
    if fault != "none":
        assert re.search(rf"rank {SIZES[fault] - 1} \(pid \d+\) was killed by SIGKILL", causes(server)[0])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.cases(long=["collective"])
def test_torchrun(server, processes, backend, fault):
    options = ("--rdzv-backend=rdzv", "--rdzv-id=job", f"--nproc-per-node={SIZES[fault]}", "--max-restarts=1")
    torchrun = (sys.executable, "-m", "rdzv.handoff.torchrun" if torch_lacks("2.6") else "torch.distributed.run")
    agent = processes.start(*torchrun, *options, "--no-python", *worker("env", backend, fault))
    agent.succeeds(PATIENCE)
    check_sums([agent], fault)


@pytest.mark.parametrize("fault", [*FAULTS, "new_group"])
@pytest.mark.cases(long=["new_group"])
def test_init_process_group(server, processes, backend, fault):
    """The survivors go on in their own processes, except from NCCL's connecting, which no abort reaches."""
    failed, succeeded = run_without_launcher(processes, worker("group", backend, fault), SIZES[fault])
    check_sums(failed + succeeded, fault)
    may_end = backend == "nccl" and fault in ("connection", "new_group") and "rdzv: ending this process.* died: "
    check_failures(server, processes, failed, fault, may_end)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.cases(long=["collective"])
def test_init_method(server, processes, backend, fault):
    """NCCL is not aborted for such a script. Its process is ended, by rdzv or by PyTorch's watchdog."""
    failed, succeeded = run_without_launcher(processes, worker("url", backend, fault), SIZES[fault])
    check_sums(failed + succeeded, fault)
    may_end = backend == "nccl" and "rdzv: ending this process.* died: |Aborting process|watchdog thread terminated"
    check_failures(server, processes, failed, fault, may_end)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["none", "collective", "connection"])
def test_communicator(server, processes, nccl, fault):
    pytest.importorskip("nccl.core")
    failed, succeeded = run_without_launcher(processes, worker("communicator", nccl, fault), SIZES[fault])
    check_sums(failed + succeeded, fault)
    check_failures(server, processes, failed, fault, survivors_may_end=False)
