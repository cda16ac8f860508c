"""`rdzv run` as a user meets it."""

import os
import resource
import signal
import sys

import pytest

import rendezvous
from tests.support.processes import BIN
from tests.support.waiting import peek, wait_until


def test_ranks_follow_topology_with_unequal_hosts_on_one_connection_each(server, processes):
    options = ("--job", "job", "--nnodes", 2)
    worker = "echo $RANK $LOCAL_RANK $GROUP_RANK $WORLD_SIZE $MASTER_ADDR; while [ ! -e go ]; do sleep 0.01; done"
    far = processes.agent(*options, "--host", "a", "--topology", " rack10/s1/", worker=worker)
    slurm = {"SLURM_TOPOLOGY_ADDR": "rack9.s1.z", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}
    near = processes.agent(*options, "--host", "z", "--nproc-per-node", 2, "--address", "::1", worker=worker, env=slurm)
    far.expect(r"\[2\]")
    assert peek(server, lambda core: len(core.sessions)) == 2
    (processes.folder / "go").touch()
    assert sorted(near.succeeds().splitlines()) == ["[0] 0 0 0 3 ::1", "[1] 1 1 0 3 ::1"]
    assert far.succeeds() == "[2] 2 0 1 3 ::1\n"


@pytest.mark.parametrize(
    ("word", "variables", "count"),
    [
        (" CPU ", {}, len(os.sched_getaffinity(0))),
        ("gpu", {"CUDA_VISIBLE_DEVICES": "2, GPU-8f3a,0,-1,5"}, 3),
        ("GPU", {"PATH": f".:{os.environ['PATH']}"}, 2),
        ("gpu", {"PATH": f".:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,2,0"}, 1),
    ],
)
def test_workers_may_be_counted_by_device(processes, monkeypatch, word, variables, count):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    tool = processes.folder / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-1)'; echo '  MIG 1g Device 0'; echo 'GPU 1: A (UUID: GPU-2)'")
    tool.chmod(0o755)
    assert (
        len(processes.agent("--nproc-per-node", word, worker=["echo"], env=variables).succeeds().splitlines()) == count
    )


@pytest.mark.parametrize("descriptors", [64, 66], ids=["at one stream", "at the next"])
def test_workers_that_cannot_be_started_are_a_failure_like_any_other(server, processes, descriptors):
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors,) * 2)}
    agent = processes.agent("--job", "job", "--nproc-per-node", 20, "--max-restarts", 0, worker="true", **limit)
    assert (agent.wait(), "Traceback" in agent.stderr) == (1, False)
    assert agent.stderr.endswith("could not be started: [Errno 24] Too many open files\n")


@pytest.mark.parametrize("descriptors", [8, 12])
def test_a_limit_of_open_files_that_no_agent_could_run_under_is_named(processes, descriptors):
    agent = processes.plain_agent(worker="true", before=("sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"))
    assert (agent.wait(), f"the limit of {descriptors} open files is too low" in agent.stderr) == (2, True)


def test_it_shows_whom_it_waits_for_and_can_be_stopped_meanwhile(server, processes):
    agent = processes.agent("--job", "job", "--nnodes", 3, "--name", "me", "--host", "h", worker="true")
    agent.expect("^rdzv: waiting to join job 'job': 1 of 3 hosts came: 'me' on h$", "stderr")
    agent.signal(signal.SIGINT)
    assert agent.wait() == 130
    wait_until(lambda: peek(server, lambda core: not core.sessions))


def test_a_bare_join_gives_the_workers_group_and_a_bare_store_outlives_it(processes, tmp_path):
    (tmp_path / "token").write_text("s3cret\r\n")
    (tmp_path / "train.py").write_text("""if True:
        import os, rdzv
        with rdzv.join() as group:
            assert (group.rank, group.size) == (int(os.environ["RANK"]), 3)
            starts = group.broadcast(rdzv.Store().add("starts") if group.rank == 0 else None)
            if group.generation == 1 and group.rank == 2:
                raise ValueError("first try")
            print(group.generation, starts, group.all_gather(group.local_rank))
    """)
    with rendezvous.serve(token="s3cret") as server:
        options = ("--job", "job", "--nnodes", 2, "--endpoint", server.endpoint, "--token-file", "token")
        agents = [
            processes.agent(*options, "--host", host, "--nproc-per-node", count, worker=["train.py"])
            for host, count in [("a", 2), ("b", 1)]
        ]
        lines = sorted(line for agent in agents for line in agent.succeeds().splitlines())
    assert lines == [f"[{rank}] 2 2 [0, 1, 0]" for rank in range(3)]
    assert all(
        "rank 2: ValueError: first try" in agent.expect("^rdzv: generation 1 .* ended.*", "stderr")[0]
        for agent in agents
    )


@pytest.mark.parametrize(
    ("options", "command", "code", "told"),
    [
        (["--nnodes", "3:2"], "true", 2, "1 <= MIN <= MAX"),
        (["--nnodes", "2-4"], "true", 2, "or MIN:MAX"),
        (["--nproc-per-node", "0"], "true", 2, "'gpu', 'cpu', 'auto'"),
        (["--nproc-per-node", "gpu"], "true", 2, "names no GPU: give a number"),
        (["--ttl", "soon"], "true", 2, "not a time"),
        (["--nnodes", "3", "--multiple-of", "2"], "true", 2, "allows no number of hosts"),
        (["--job", ""], "true", 2, "give every host the same --job"),
        (["--endpoint", "http://x"], "true", 2, "use tcp://"),
        (["--log-dir", "text/logs"], "true", 2, "cannot make --log-dir"),
        ([], "pyhton", 2, "no such program on PATH"),
        (["--no-python"], "./text", 2, "make it executable"),
        (["--max-restarts", "0", "--no-python"], "./garbage", 1, "could not be started: ./garbage: Exec format error"),
        (["--nnodes", " 2 : 2 ", "--join-timeout", "0.5s"], "true", 3, "1 of 2 hosts came"),
        (["--nnodes", "200000"], "true", 5, "--max-job-members"),
    ],
)
def test_a_mistake_gets_a_sentence_and_its_exit_code(server, processes, tmp_path, options, command, code, told):
    (tmp_path / "text").touch()
    (tmp_path / "garbage").write_bytes(b"\0")
    (tmp_path / "garbage").chmod(0o755)
    agent = processes.agent("--job", "job", *options, worker=[command], env={"CUDA_VISIBLE_DEVICES": ""})
    assert (agent.wait(), "Traceback" in agent.stderr) == (code, False)
    assert told in agent.stderr.splitlines()[-1]


def test_arguments_reach_the_program_as_they_are(processes):
    arguments = ["--nnodes", "--my_flag", "two words", "$HOME", "--", os.fsdecode(b"\xff")]
    run = processes.start(
        BIN / "rdzv", "run", sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *arguments
    )
    assert run.succeeds() == f"{arguments!a}\n"


@pytest.mark.parametrize(("command", "needed"), [("run", ""), ("status", ""), ("sidecar", ""), ("server", "pydantic")])
def test_a_command_starts_without_the_slow_libraries(processes, command, needed):
    source = f"import sys, rendezvous.cli.{command}; print(*{{'aiohttp', 'pydantic', 'torch'}} & sys.modules.keys())"
    assert processes.python(source).succeeds() == f"{needed}\n"


def test_an_agent_that_runs_the_server_loads_no_slow_library(processes):
    agent = processes.plain_agent(worker="true", env={"PYTHONPROFILEIMPORTTIME": 1})
    agent.succeeds()
    loaded = {line.rpartition("|")[2].strip() for line in agent.stderr.splitlines()}
    assert loaded & {"rendezvous.server.server", "pydantic", "aiohttp", "torch"} == {"rendezvous.server.server"}
