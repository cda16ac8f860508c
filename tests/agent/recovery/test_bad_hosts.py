"""A faulty host and a healthy spare, under each kind of agent, with default settings."""

import json
import signal

import pytest

from tests.support.gangs import cause, finish
from tests.support.pods import Pod
from tests.support.processes import python
from tests.support.versions import torchrun_command

WORKER = """
    echo "rank $RANK in generation $TORCHELASTIC_RESTART_COUNT"
    until [ -e finish ]; do [ ! -e "broken-$ON" ] || exit 9; sleep 0.01; done
"""
BENCHED = r"node\d is benched, and gets a seat only as a last resort, since it was the first cause twice in a row: "


def test_the_spare_takes_its_seat_and_it_stays_benched_when_its_agent_is_restarted(node, command, processes):
    def start(index):
        return node(index, 2, worker=WORKER, env={"ON": index})

    good, bad = start(0), start(1)
    bad.expect("rank 1")
    (spare := start(2)).expect("a spare for now", "stderr")
    (processes.folder / "broken-1").touch()
    spare.expect("rank 1 in generation 2")
    bad.expect(BENCHED + r"rank 1 \(pid \d+\) exited with code 9", "stderr")
    assert "  node1  benched   2" in command("status", "job").succeeds()

    bad.signal(signal.SIGKILL)
    (bad := start(1)).expect(BENCHED, "stderr")
    (standing,) = json.loads(command("status", "job", "--json").succeeds())["standing"]
    assert (standing["host"], standing["state"], standing["has_seat"]) == ("node1", "benched", False)
    assert finish(processes, [good, bad, spare])
    assert bad.stdout == ""


def test_with_no_bench_it_keeps_its_seat(node, processes):
    agents = [node(index, "1:2", "--no-bench", worker=WORKER, env={"ON": index}) for index in range(2)]
    agents[1].expect("rank 1")
    (processes.folder / "broken-1").touch()
    assert [agent.wait() for agent in agents] == [1, 1]
    assert agents[1].stdout.count("rank 1") == 4


@pytest.mark.long
def test_hangs_count_too(node, processes):
    worker = python("""
        import os, time, rdzv
        with rdzv.join() as group:
            time.sleep(600 * (os.environ["ON"] == "1"))
            group.barrier()
    """)
    times = "--hang-warning", 1, "--hang-timeout", 1
    agents = [node(index, "1:2", *times, worker=worker, env={"ON": index}) for index in range(2)]
    assert [agent.wait() for agent in agents] == [0, 0]
    assert all(cause(agents[0], generation).startswith("it hung: rank 1 on node1") for generation in (1, 2))
    assert "generation 3 of job 'job': starting rank 0 of 1 on node0 (node rank 0 of 1)" in agents[0].stderr


def test_a_pod_on_a_bad_node(server, processes):
    pods = [Pod(processes, index, "--nnodes", 2) for index in range(3)]
    mains = [pod.start_main(WORKER, ON=index) for index, pod in enumerate(pods[:2])]
    mains[1].expect("rank 1")
    mains.append(pods[2].start_main(WORKER, ON=2))
    pods[2].says("a spare for now")
    (processes.folder / "broken-1").touch()
    mains[2].expect("rank 1 in generation 2")
    pods[1].says(BENCHED)
    assert finish(processes, mains)


@pytest.mark.long
def test_the_torchrun_backend_blames_the_host_that_raised_and_not_those_that_lost_it(server, processes):
    worker = python("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("running as rank", dist.get_rank(), flush=True)
        while not os.path.exists(f"broken-{os.environ['ON']}"):
            dist.all_reduce(finish := torch.tensor(int(os.path.exists("finish"))))
            if finish:
                dist.destroy_process_group()
                raise SystemExit
            time.sleep(0.01)
        dist.destroy_process_group()
        time.sleep(1)  # so that its peer exits first
        raise ValueError("bad memory")
    """)

    def start(index):
        flags = (
            "--rdzv-backend=rdzv",
            "--rdzv-id=job",
            "--nnodes=2",
            "--max-restarts=3",
            f"--rdzv-conf=host=node{index}",
        )
        return processes.start(*torchrun_command(), *flags, "--no-python", *worker, env={"ON": index})

    good, bad = start(0), start(1)
    bad.expect("running as rank 1")
    (spare := start(2)).expect("a spare for now", "stderr")
    (processes.folder / "broken-1").touch()
    bad.expect(BENCHED, "stderr")
    spare.expect("running as rank 1")
    assert finish(processes, [good, bad, spare])
