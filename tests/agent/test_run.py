"""`rdzv run` as a user meets it."""

import json
import os
import resource
import signal
import sys
from contextlib import suppress

import psutil
import pytest

import rendezvous
from tests.support.processes import BIN, is_gone, python
from tests.support.waiting import peek, wait_until

PRINT_ENVIRONMENT = python("import json, os; print(json.dumps(dict(os.environ)))")
# A child that ignores TERM, a stopped one, and a daemon that has left the worker's session and lost its parent.
UNRULY = """
    (trap '' TERM; exec sleep 600) &
    sh -c 'kill -STOP $$' &
    (setsid env -i sleep 600 &)
    echo ready $$
    wait
"""


def environments(agent):
    return sorted(
        (json.loads(line.partition(" ")[2]) for line in agent.succeeds().splitlines()), key=lambda e: e["RANK"]
    )


def unruly_processes(agent):
    agent.expect("ready")
    wait_until(lambda: [process.name() for process in agent.tree()].count("sleep") == 2)
    wait_until(lambda: psutil.STATUS_STOPPED in [process.status() for process in agent.tree()])
    return agent.tree()[1:]


def test_workers_get_every_variable_that_torchrun_sets(processes):
    ours = environments(processes.agent("--nproc_per_node=2", "--max-restarts", 0, worker=PRINT_ENVIRONMENT))
    options = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    dump = python("import json, os; open('env' + os.environ['RANK'], 'w').write(json.dumps(dict(os.environ)))")
    processes.start(BIN / "torchrun", *options, "--no-python", *dump).succeeds()
    theirs = [json.loads((processes.folder / f"env{rank}").read_text()) for rank in range(2)]
    for own, other in zip(ours, theirs, strict=True):
        differing = {name for name in other if own.get(name) != other[name]}
        assert differing <= own.keys()
        assert differing <= {
            "MASTER_PORT",
            "TORCHELASTIC_ERROR_FILE",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_USE_AGENT_STORE",
        }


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


def test_restarts_are_counted_once_and_all_end_with_the_first_cause_and_its_stderr(server, processes):
    worker = r"""
        echo $TORCHELASTIC_RESTART_COUNT $MASTER_PORT; touch $RANK.$RDZV_GENERATION
        [ $RANK = $((RDZV_GENERATION % 2)) ] || exec sleep 600
        while [ ! -e $((1 - RANK)).$RDZV_GENERATION ]; do sleep 0.01; done
        seq 100 >&2; printf 'last words \033]0;title\007' >&2; exit 7
    """
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 2)
    agents = [processes.agent(*options, "--host", f"h{index}", worker=worker) for index in range(2)]
    for agent in agents:
        assert agent.wait() == 1
        _, counts, ports = zip(*map(str.split, agent.stdout.splitlines()), strict=True)
        assert (counts, ports[0] != ports[1] != ports[2]) == (("0", "1", "2"), True)
        verdict, *tail = agent.stderr.splitlines()[-21:]
        assert verdict.startswith("rdzv: job 'job' failed with no restarts left (2 allowed): rank 1 (")
        assert verdict.endswith("exited with code 7")
        assert tail == [*(f"  | {line}" for line in range(82, 101)), r"  | last words \x1b]0;title\x07"]


def test_a_slow_culprit_is_named_and_not_the_peer_that_it_brought_down(server, processes):
    worker = """
        if [ $RANK = 0 ]; then echo 'RuntimeError: Connection closed by peer' >&2; touch down; exit 1; fi
        while [ ! -e down ]; do sleep 0.01; done; sleep 0.3; echo 'OSError: Connection reset by peer' >&2; exit 1
    """
    agent = processes.agent("--job", "job", "--nproc-per-node", 2, "--max-restarts", 0, worker=worker)
    assert agent.wait() == 1
    assert agent.stderr.splitlines()[-2].endswith("exited with code 1: OSError: Connection reset by peer")


def test_pytorchs_record_decorator_gives_the_reason(processes, tmp_path):
    worker = python("""
        import os, sys
        from torch.distributed.elastic.multiprocessing.errors import record
        os.close(2)
        record(lambda: {}["vocabulary"])()
    """)
    (scratch := tmp_path / "scratch").mkdir()
    agent = processes.agent("--max-restarts", 0, worker=worker, env={"TMPDIR": scratch})
    assert agent.wait() == 1
    assert agent.stderr.endswith(": KeyError: 'vocabulary'\n")
    assert not list(scratch.glob("rdzv-*"))


@pytest.mark.parametrize("fault", ["worker fails", "agent killed", "keeper killed"])
def test_no_process_of_a_worker_is_left(processes, fault):
    agent = processes.agent("--max-restarts", 0, "--stop-timeout", 0.5, worker=UNRULY)
    keeper, *_ = tree = unruly_processes(agent)
    worker = psutil.Process(int(agent.expect(r"ready (\d+)")[1]))
    {"worker fails": worker, "agent killed": agent.process, "keeper killed": keeper}[fault].kill()
    assert agent.wait() == (-signal.SIGKILL if fault == "agent killed" else 1)
    assert wait_until(lambda: all(map(is_gone, tree)), patience=60 if fault == "agent killed" else 0)


def test_a_worker_dies_even_with_both_its_agent_and_its_keeper(processes):
    agent = processes.agent(worker="echo $$; exec sleep 600")
    worker = psutil.Process(int(agent.expect(r"\] (\d+)\n")[1]))
    keeper = worker.parent()
    keeper.suspend()
    agent.signal(signal.SIGKILL)
    keeper.kill()
    assert wait_until(lambda: is_gone(worker))


@pytest.mark.parametrize("manner", ["the whole host", "workers first", "twice"])
def test_a_host_that_is_stopped_has_left_and_spends_no_restart(server, processes, manner):
    options = ("--job", "job", "--nnodes", "1:2", "--max-restarts", 0, "--last-call", 600)
    leaver, stayer = (processes.agent(*options, worker="echo; [ $WORLD_SIZE = 1 ] || exec sleep 600") for _ in range(2))
    leaver.expect(r"\] ")
    tree = leaver.tree()
    for process in {"the whole host": tree, "workers first": tree[::-1], "twice": tree[:1]}[manner]:
        with suppress(psutil.NoSuchProcess):  # the keeper goes by itself once its worker has
            process.terminate()
    if manner == "twice":
        leaver.expect("passing it to the workers", "stderr")
        leaver.signal(signal.SIGTERM)
    assert (stayer.wait(), "left: its agent got SIGTERM" in stayer.stderr) == (0, True)


@pytest.mark.parametrize(
    ("fault", "generations", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", 2, "died: worker 1: nothing heard from it for 3 s"),
        ("atexit.register(time.sleep, 600); 1 / 0", 2, "failed: worker 1: ZeroDivisionError: division by zero"),
        ("group.abort('hopeless', final=True); time.sleep(600)", 1, "aborted: worker 1: hopeless"),
    ],
    ids=["frozen", "slow to exit", "final abort"],
)
def test_a_failure_in_the_workers_group_is_the_gangs_and_names_the_right_host(
    server, processes, fault, generations, told
):
    worker = python(f"""
        import atexit, os, signal, time, rdzv
        with rdzv.join() as group:
            if group.rank == 1:
                {fault}
            time.sleep(600)  # as in a backend that notices nothing
    """)
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 1, "--ttl", 3)
    for agent in [processes.agent(*options, "--host", host, "--name", host, worker=worker) for host in "ab"]:
        assert agent.wait() == 1
        assert agent.stderr.count(f"ended: rank 1 ('b' on b) {told}") == generations


def test_a_python_that_prints_at_its_start_does_not_confuse_the_agent(processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('welcome to the cluster')")
    assert "[0] fine" in processes.agent(worker="echo fine", env={"PYTHONPATH": tmp_path}).succeeds()


def test_workers_that_cannot_be_started_are_a_failure_like_any_other(server, processes):
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    agent = processes.agent("--job", "job", "--nproc-per-node", 20, "--max-restarts", 0, worker="true", **limit)
    assert (agent.wait(), "Traceback" in agent.stderr) == (1, False)
    assert agent.stderr.endswith("could not be started: [Errno 24] Too many open files\n")


def test_what_a_successful_worker_left_running_is_ended(processes):
    agent = processes.agent(worker="(setsid sleep 600 & echo $!)")
    assert not psutil.pid_exists(int(agent.succeeds().split()[1]))


def test_a_stopped_worker_is_woken_to_take_its_term(processes):
    agent = processes.agent(
        "--stop-timeout", "inf", worker="trap 'echo saved; exit' TERM; echo $$; kill -STOP $$; sleep 9"
    )
    worker = psutil.Process(int(agent.expect(r"\] (\d+)\n")[1]))
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), "saved" in agent.stdout) == (143, True)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP"])
def test_signals_are_forwarded_and_a_second_one_kills(processes, name):
    worker = python("""
        import signal, time
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
            signal.signal(signal.Signals[name], lambda number, _: print(signal.Signals(number).name))
        print("ready")
        time.sleep(600)
    """)
    number = signal.Signals[f"SIG{name}"]
    agent = processes.agent(
        "--stop-timeout", "inf", worker=worker, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    agent.expect("ready")
    for each in (signal.SIGUSR1, number):
        agent.signal(each)
        agent.expect(each.name)
    agent.signal(number)
    assert (agent.wait(), "Traceback" in agent.stderr) == (128 + number, False)


def test_it_shows_whom_it_waits_for_and_can_be_stopped_meanwhile(server, processes):
    agent = processes.agent("--job", "job", "--nnodes", 3, "--name", "me", "--host", "h", worker="true")
    agent.expect("^rdzv: waiting to join job 'job': 1 of 3 members came: 'me' on h$", "stderr")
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
        "worker 2: ValueError: first try" in agent.expect("^rdzv: generation 1 .* ended.*", "stderr")[0]
        for agent in agents
    )


def test_a_lost_state_ends_the_workers(processes):
    with rendezvous.serve() as first:
        agent = processes.agent("--job", "job", "--endpoint", first.endpoint, worker="echo $$; exec sleep 600")
        pid = int(agent.expect(r"\] (\d+)\n")[1])
    with rendezvous.serve(port=first.port):
        assert (agent.wait(), psutil.pid_exists(pid), "restarted" in agent.stderr) == (4, False, True)


@pytest.mark.parametrize(
    ("options", "command", "code", "told"),
    [
        (["--nnodes", "3:2"], "true", 2, "1 <= MIN <= MAX"),
        (["--nnodes", "2-4"], "true", 2, "or MIN:MAX"),
        (["--nproc-per-node", "0"], "true", 2, "'gpu' or 'cpu'"),
        (["--nproc-per-node", "gpu"], "true", 2, "names no GPU: give a number"),
        (["--ttl", "soon"], "true", 2, "not a number of seconds"),
        (["--nnodes", "3", "--multiple-of", "2"], "true", 2, "allows no group"),
        (["--job", ""], "true", 2, "give every host the same --job"),
        (["--endpoint", "http://x"], "true", 2, "use tcp://"),
        (["--log-dir", "text/logs"], "true", 2, "cannot make --log-dir"),
        ([], "pyhton", 2, "no such program on PATH"),
        ([], "./text", 2, "make it executable"),
        (["--max-restarts", "0"], "./garbage", 1, "could not be started: ./garbage: Exec format error"),
        (["--nnodes", " 2 : 2 ", "--join-timeout", "0.5s"], "true", 3, "1 of 2 members came"),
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
    assert run.succeeds() == f"[0] {arguments!a}\n"
