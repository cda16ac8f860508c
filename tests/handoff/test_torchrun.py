"""Real torchrun agents on this backend, with an unmodified script and no tuning."""

import os
import re
import signal
import sys

import pytest

from tests.support.gangs import GLOO_WORKER, finish
from tests.support.hangs import status
from tests.support.processes import python
from tests.support.versions import torchrun_command
from tests.support.waiting import parked, peek, wait_until

UNTIL_FINISH = ["sh", "-c", "echo running; while [ ! -e finish ]; do sleep 0.01; done"]


@pytest.fixture
def torchrun(server, processes, monkeypatch):
    monkeypatch.delenv("RDZV_ENDPOINT")

    def start(index, nnodes, *options, conf="", job="job", restarts=3, worker=GLOO_WORKER):
        backend = ("--rdzv-backend=rdzv", f"--rdzv-endpoint={server.endpoint}", f"--rdzv-id={job}")
        sizes = (f"--nnodes={nnodes}", f"--max-restarts={restarts}", f"--rdzv-conf=host=node{index}{conf}")
        return processes.start(*torchrun_command(), *backend, *sizes, *options, "--no-python", *worker)

    return start


def running(agents, unlike=()):
    """Waits until each agent's worker has completed an all_reduce at its rank and this size. Returns their pids."""

    def pid(agent, rank):
        agent.expect(rf"rank {rank} of {len(agents)}, pid (?!(?:{'|'.join(map(str, unlike))})\n)\d+\n")
        return int(re.findall(r"pid (\d+)\n", agent.stdout)[-1])

    return [pid(agent, rank) for rank, agent in enumerate(agents)]


@pytest.mark.parametrize("store", ["agent", "relay", "rank0"])
@pytest.mark.cases(quick=0, long=2)
def test_a_worker_is_killed_and_then_rank_0s_node_is_replaced_by_a_spare(torchrun, processes, store):
    agents = [torchrun(index, 2, conf=f",store={store}") for index in range(2)]
    pids = running(agents)
    spare = torchrun(9, 2, conf=f",store={store}")
    os.kill(pids[1], signal.SIGKILL)
    pids = running(agents, unlike=pids)
    spare.expect("a spare for now", "stderr")
    agents[0].signal_tree(signal.SIGKILL)
    running([spare, agents[1]], unlike=pids)
    assert finish(processes, [spare, agents[1]])


@pytest.mark.long
def test_a_node_is_killed_and_then_one_is_added(torchrun, processes):
    agents = [torchrun(index, "2:3") for index in range(3)]
    pids = running(agents)
    agents.pop(1).signal_tree(signal.SIGKILL)
    pids += running(agents)
    assert all(re.search(r"host node1 .* failed: its connection closed", agent.stderr) for agent in agents)
    agents.append(torchrun(9, "2:3"))
    running(agents, unlike=pids)
    assert finish(processes, agents)


@pytest.mark.long
def test_a_node_is_killed_and_replaced_later(torchrun, processes):
    agents = [torchrun(index, 2) for index in range(2)]
    pids = running(agents)
    agents[1].signal_tree(signal.SIGKILL)
    agents[0].expect("1 of 2 hosts came", "stderr")
    agents[1] = torchrun(9, 2)
    running(agents, unlike=pids)
    assert finish(processes, agents)


@pytest.mark.long
@pytest.mark.parametrize("restarts", [1, 0])
def test_a_frozen_node_is_dropped_and_spends_one_of_the_jobs_restarts(torchrun, processes, restarts):
    conf = ",last_call_timeout=600,ttl=5"
    agents = [torchrun(index, "1:2", restarts=restarts, conf=conf) for index in range(2)]
    running(agents)
    agents.pop(0).signal_tree(signal.SIGSTOP)
    agents[0].expect("host node0 .* failed: nothing heard from it for 5 s", "stderr")
    if restarts:
        running(agents)
        assert finish(processes, agents)
    else:
        assert (agents[0].wait(), "no restarts left (--max-restarts is 0" in agents[0].stderr) == (1, True)


@pytest.mark.long
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
@pytest.mark.cases(long=["dead"])
def test_a_lost_peer_breaks_the_exit_barrier_and_that_is_no_success(torchrun, fault):
    early = torchrun(0, 2, worker=["true"])
    late = torchrun(1, 2, conf=",keep_alive_interval=1,keep_alive_max_attempt=4", worker=UNTIL_FINISH)
    early.expect("waiting in the exit barrier: 1 of 2 have arrived", "stderr")
    late.signal_tree(fault)
    assert early.wait() == 1
    assert re.search("the job did not: .* host node1 .* failed", early.stderr.splitlines()[-1])


@pytest.mark.long
def test_the_job_finishes_without_an_agent_that_is_told_to_leave_the_exit_barrier(torchrun, processes):
    early, late = torchrun(0, 2, worker=["true"]), torchrun(1, 2, worker=UNTIL_FINISH)
    early.expect("waiting in the exit barrier: 1 of 2 have arrived", "stderr")
    early.signal(signal.SIGTERM)
    early.wait()
    (processes.folder / "finish").touch()
    late.succeeds()


@pytest.mark.long
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
@pytest.mark.cases(long=["frozen"])
def test_with_no_server_an_agent_whose_workers_succeeded_says_so_and_gives_up(torchrun, daemon, processes, fault):
    """As under `rdzv run`, only a job of one host knows its outcome."""
    options, settings = [f"--rdzv-endpoint={daemon.endpoint}"], {"conf": ",finish_timeout=1", "worker": UNTIL_FINISH}
    alone, *pair = (
        torchrun(index, size, *options, job=f"job{size}", **settings) for index, size in enumerate((1, 2, 2))
    )
    for agent in (alone, *pair):
        agent.expect("running")
    daemon.signal(fault)
    (processes.folder / "finish").touch()
    assert [agent.wait() for agent in (alone, *pair)] == [0, 1, 1]
    assert "all of the job's workers have succeeded, but the server could not be told" in alone.stderr
    assert "the server is away: waiting for it up to 1 s (--rdzv-conf finish_timeout)" in pair[0].stderr
    assert "outcome is not known: no rdzv server answered within 1 s: 127.0.0.1" in pair[0].stderr.splitlines()[-1]


@pytest.mark.long
def test_the_wait_for_a_live_peer_outlasts_the_limit_on_the_wait_for_a_server(torchrun, processes):
    early = torchrun(0, 2, conf=",finish_timeout=1.5", worker=["true"])
    late = torchrun(1, 2, worker=UNTIL_FINISH)
    wait_until(lambda: early.stderr.count("waiting in the exit barrier") == 2)  # which takes 4 s
    assert finish(processes, [early, late])


@pytest.mark.long
def test_an_agent_in_the_exit_barrier_succeeds_when_the_server_is_back_in_time(torchrun, daemon, processes):
    agent = torchrun(0, 1, f"--rdzv-endpoint={daemon.endpoint}", worker=UNTIL_FINISH)
    agent.expect("running")
    daemon.signal(signal.SIGSTOP)
    (processes.folder / "finish").touch()
    agent.expect("the server is away: waiting for it up to 300 s", "stderr")
    daemon.signal(signal.SIGCONT)
    agent.succeeds()


@pytest.mark.long
def test_workers_of_two_launches_inside_one_outer_job_join_groups_of_their_own(torchrun, server, monkeypatch):
    for name, value in {"RDZV_ENDPOINT": server.endpoint, "RDZV_JOB": "outer", "RDZV_GENERATION": "1"}.items():
        monkeypatch.setenv(name, value)
    worker = python("""
        import rdzv
        with rdzv.join() as group:
            print(group.job)
    """)
    agents = [torchrun(0, 1, job=job, worker=worker) for job in ("one", "two")]
    assert [agent.succeeds() for agent in agents] == ["torchrun-one\n", "torchrun-two\n"]


@pytest.mark.long
def test_when_a_node_never_arrives_the_others_say_who_did(torchrun, server):
    torchrun(0, 3)
    wait_until(lambda: parked(server) == 1)
    agent = torchrun(1, 3, conf=",join_timeout=2,jion_timeout=1")
    assert agent.wait() == 1
    assert re.search("RendezvousTimeoutError: .* 2 of 3 hosts came: .*node0, .*node1", agent.stderr)
    assert "unknown key 'jion_timeout' in --rdzv-conf (did you mean join_timeout?)" in agent.stderr


@pytest.mark.long
@pytest.mark.parametrize(("last_command", "code"), [("true", 0), ("false", 1)])
def test_a_spare_exits_with_the_jobs_outcome(torchrun, processes, server, monkeypatch, last_command, code):
    monkeypatch.setenv("RDZV_LAUNCH_ID", "one")
    agent = torchrun(0, 1, restarts=0, worker=[*UNTIL_FINISH[:2], f"{UNTIL_FINISH[2]}; {last_command}"])
    agent.expect("running")
    spare = torchrun(1, 1, restarts=0, worker=["echo", "never"])
    wait_until(lambda: parked(server) == 1)
    (processes.folder / "finish").touch()
    assert (agent.wait(), spare.wait(), spare.stdout) == (code, code, "")
    assert ("ended with code 1, and torchrun had no restart left" in spare.stderr) == bool(code)


@pytest.mark.long
def test_sigterm_to_one_agent_closes_nothing(torchrun, processes, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    worker = ["sh", "-c", "echo size $WORLD_SIZE; [ $WORLD_SIZE = 1 ] || exec sleep 600"]
    leaver, stayer = (
        torchrun(index, "1:2", restarts=0, conf=",last_call_timeout=600", worker=worker) for index in range(2)
    )
    for agent in (leaver, stayer):
        agent.expect("size 2")
    leaver.signal(signal.SIGTERM)
    assert stayer.succeeds() == "size 2\nsize 1\n"
    leaver.wait()
    assert (list(tmp_path.glob("rdzv-*")), "atexit" in leaver.stderr) == ([], False)


@pytest.mark.long
@pytest.mark.parametrize(("store", "master"), [("agent", "localhost"), ("rank0", "localhost"), ("relay", "127.0.0.1")])
@pytest.mark.cases(long=1)
def test_two_jobs_with_one_script_never_mix(torchrun, server, monkeypatch, store, master):
    monkeypatch.setenv("RDZV_ENDPOINT", server.endpoint)
    worker = python("""
        import os, torch.distributed as dist, rdzv
        dist.init_process_group("gloo")
        dist.all_gather_object(jobs := [None, None], os.environ["TORCHELASTIC_RUN_ID"])
        with rdzv.join() as group:
            assert group.all_gather(os.environ["TORCHELASTIC_RUN_ID"]) == jobs
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
        print(*jobs, os.environ["MASTER_ADDR"], os.environ["GLOO_ENABLE_STORE_V2_API"])
        dist.destroy_process_group()
    """)
    agents = [
        torchrun(index, 2, "--local-addr=localhost", job=job, conf=f",store={store}", worker=worker)
        for index in range(2)
        for job in ("one", "two")
    ]
    assert [agent.succeeds() for agent in agents] == [f"{job} {job} {master} 1\n" for job in ("one", "two")] * 2
    assert peek(server, lambda core: [bool(core.jobs.by_name[job].outcome) for job in ("one", "two")]) == [True] * 2


@pytest.mark.long
def test_a_late_host_does_not_train_alone_though_its_flags_differ(server, processes):
    def on(host, rank):
        flags = ("--rdzv-backend=rdzv", "--rdzv-id=job", "--nnodes=1:2", f"--node-rank={rank}", "--no-python")
        conf = f"--rdzv-conf=host={host},last_call_timeout=0"
        return processes.start(*torchrun_command(), *flags, conf, "echo", "trained", env={"RDZV_LAUNCH_ID": "run-1"})

    assert [on("a", 0).succeeds(), on("b", 1).succeeds()] == ["trained\n", ""]


@pytest.mark.long
def test_the_module_is_torchrun_on_any_release_and_tells_the_server_the_same_command(server, processes):
    def on(host, *launcher):
        flags = ("--rdzv-backend=rdzv", "--rdzv-id=job", "--nnodes=1:2", "--no-python")
        conf = f"--rdzv-conf=host={host},last_call_timeout=0"
        return processes.start(*launcher, *flags, conf, "echo", "trained", env={"RDZV_LAUNCH_ID": "run-1"})

    assert on("a", sys.executable, "-m", "rdzv.handoff.torchrun").succeeds() == "trained\n"
    assert on("b", *torchrun_command()).succeeds() == ""  # it is late for the same launch


def test_the_record_has_each_hosts_ranks(torchrun, processes, server, monkeypatch):
    agents = [torchrun(index, 2, f"--nproc-per-node={2 - index}", worker=UNTIL_FINISH) for index in range(2)]
    agents[1].expect("running")
    monkeypatch.setenv("RDZV_ENDPOINT", server.endpoint)
    hosts = status()["generations"][0]["hosts"]
    assert [(each["host"], each["worker_ranks"]) for each in hosts] == [("node0", [0, 1]), ("node1", [2, 2])]
    assert finish(processes, agents)
