"""Workers never run beside those that have taken their ranks, and run on while only the server is away."""

import json
import os
import signal
import time

import psutil
import pytest

from tests.support.gangs import RDZV_ON_A_SLOW_DISK, finish, reduced
from tests.support.pods import Pod
from tests.support.processes import BIN, is_gone, python
from tests.support.proxy import Proxy
from tests.support.service import unassignable_port
from tests.support.waiting import wait_until

TTL = 3
# It has a session of its own, as a launcher's worker does, and takes more steps after TERM, as a save would.
STEPPER = python("""
    import os, signal, time
    if child := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGTERM))
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    os.setsid()
    last, generation = [float("inf")], os.environ.get("RDZV_GENERATION") or os.environ["MASTER_PORT"]
    signal.signal(signal.SIGTERM, lambda *_: last.append(time.time() + 0.2))
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    print(f"generation {generation}: rank {rank} of {size}, pid {os.getpid()}", flush=True)
    with open(f"steps-{generation}-{rank}", "a", buffering=1) as steps:
        while not os.path.exists("finish") and time.time() < min(last):
            print(time.time(), file=steps)
            time.sleep(0.01)
""")


@pytest.fixture
def daemon(processes, monkeypatch):
    running = processes.server(port=unassignable_port())
    monkeypatch.setenv("RDZV_ENDPOINT", running.endpoint)
    return running


@pytest.fixture
def way(daemon):
    with Proxy(daemon.port) as proxy:
        yield proxy


def start(processes, size, host, *options):
    return processes.agent("--job=job", "--nnodes", size, "--ttl", TTL, "--host", host, *options, worker=STEPPER)


def steps(processes, generation, rank=0):
    file = processes.folder / f"steps-{generation}-{rank}"
    return wait_until(lambda: file.exists() and [float(line) for line in file.read_text().split("\n")[:-1]])


def is_paused(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def lose_packets(way):
    way.swallow = {"up", "down"}


def close_port(way):
    way.refuse = True
    way.cut()


@pytest.mark.parametrize(
    ("size", "harm"),
    [(2, close_port), (2, lose_packets), (2, "Ctrl-Z"), (2, "Ctrl-Z and closed"), (1, close_port), (1, "Ctrl-Z")],
    ids=["closed", "silent", "Ctrl-Z", "Ctrl-Z and closed", "one host closed", "one host Ctrl-Z"],
)
@pytest.mark.cases(quick=1)
def test_the_old_rank_0_stops_before_the_new_one_begins_and_never_runs_again(processes, way, size, harm):
    agents = [
        start(processes, size, "a", "--endpoint", way.endpoint),
        *[start(processes, size, "b") for _ in range(size - 1)],
    ]
    old = psutil.Process(reduced(agents[0], 1, 0, size))
    agents.append(start(processes, size, "c", "--spare"))
    agents[-1].expect("a spare for now", "stderr")
    agents[0].signal(signal.SIGSTOP) if isinstance(harm, str) else harm(way)
    if harm == "Ctrl-Z and closed":
        way.cut()
    reduced(agents[-1], 2, 0, size)
    assert is_paused(old.pid) if isinstance(harm, str) else wait_until(lambda: is_gone(old))  # The others tell it.
    agents[0].signal(signal.SIGCONT)
    way.refuse, way.swallow = False, set()
    agents[0].expect("killing the workers, with no time to save: this host has lost its seat", "stderr")
    wait_until(lambda: is_gone(old))
    assert steps(processes, 1)[-1] < steps(processes, 2)[0]
    agents[0].expect("a spare for now", "stderr")


@pytest.mark.parametrize("size", [2, 1])
@pytest.mark.cases(quick=1)
def test_a_host_whose_connection_is_reset_at_the_server_alone_is_told_by_the_others(processes, way, size):
    first = start(processes, size, "a", "--endpoint", way.endpoint, "--ttl=600")
    for _ in range(size - 1):
        start(processes, size, "b")
    old = psutil.Process(reduced(first, 1, 0, size))
    (spare := start(processes, size, "c", "--spare")).expect("a spare for now", "stderr")
    steps(processes, 1)
    way.reset_at_server()
    reduced(spare, 2, 0, size)
    first.expect("killing the workers, with no time to save: this host has lost its seat", "stderr")
    wait_until(lambda: is_gone(old))
    assert steps(processes, 1)[-1] < steps(processes, 2)[0]


def test_workers_whose_seat_is_lost_during_their_start_never_run(processes, way):
    options = "--job=job", "--nnodes=2", "--ttl=600", "--host=a", "--max-restarts=3", "--stop-timeout=600"
    first = processes.start(*RDZV_ON_A_SLOW_DISK, "run", *options, "--endpoint", way.endpoint, *STEPPER)
    start(processes, 2, "b")
    first.expect("waiting for the disk")
    (spare := start(processes, 2, "c", "--spare")).expect("a spare for now", "stderr")
    way.reset_at_server()
    reduced(spare, 2, 0, 2)
    first.expect("killing the workers, with no time to save: this host has lost its seat", "stderr")
    first.tell()
    way.cut()
    first.expect("a spare for now", "stderr")
    assert first.stdout == "waiting for the disk"


def test_after_a_suspend_the_workers_wait_for_the_servers_word(processes, way):
    suspendable = python("""
        import os, time
        from rendezvous.cli.main import main
        clock = time.time
        time.time = lambda: clock() + 3600 * os.path.exists("suspended")
        main()
    """)
    options = "--job=job", "--nnodes=2", "--ttl=600", "--host=a", "--max-restarts=3", "--prefix"
    agents = [processes.start(*suspendable, "run", *options, "--endpoint", way.endpoint, *STEPPER)]
    agents.append(processes.plain_agent(*options, "--host=b", worker=STEPPER))
    pid = reduced(agents[0], 1, 0, 2)
    way.delay = 1
    (processes.folder / "suspended").touch()
    agents[0].expect("pausing the workers .* the clock has jumped", "stderr")
    wait_until(lambda: is_paused(pid))
    way.delay = 0
    agents[0].expect("the workers run on, after a pause of", "stderr")
    assert finish(processes, agents)


@pytest.mark.parametrize(
    ("size", "hosts", "number"),
    [(2, 2, signal.SIGKILL), (7, 7, signal.SIGSTOP), (1, 1, signal.SIGKILL), (1, 2, signal.SIGKILL)],
    ids=["killed", "frozen, with a deep tree", "one host", "one host and a spare"],
)
@pytest.mark.cases(quick=1)
def test_training_runs_on_while_the_server_alone_is_away(processes, daemon, size, hosts, number):
    agents = [start(processes, size, f"h{index}", "--reconnect-grace=3", "--ttl=6") for index in range(size)]
    for rank, agent in enumerate(agents):
        reduced(agent, 1, rank, size)
    if hosts > size:
        start(processes, size, "spare", "--spare").expect("a spare for now", "stderr")
    daemon.signal(number)
    since = time.time()
    wait_until(lambda: all(steps(processes, 1, rank)[-1] > since + 7 for rank in range(size)), pause=0.1)
    assert not [agent.stderr for agent in agents if "pausing" in agent.stderr]
    assert [agent.stderr.count("the server is away, and the workers run on") for agent in agents] == [1] * size


@pytest.mark.long
def test_workers_that_were_paused_run_on_when_their_seats_were_kept(processes, daemon):
    agents = [start(processes, 2, host, "--ttl=6") for host in "ab"]
    pids = [reduced(agent, 1, rank, 2) for rank, agent in enumerate(agents)]
    agents[1].signal(signal.SIGSTOP)
    daemon.end()
    agents[0].expect("pausing the workers .* not all other hosts confirm", "stderr")
    wait_until(lambda: all(map(is_paused, pids)))
    processes.server(port=daemon.port)
    agents[1].signal(signal.SIGCONT)
    agents[0].expect("the workers run on, after a pause of", "stderr")
    assert finish(processes, agents)
    assert [agent.stdout.count("generation") for agent in agents] == [1, 1]


@pytest.mark.long
def test_a_pause_ends_with_the_join_timeout(processes, way):
    agents = [start(processes, 2, "a", "--endpoint", way.endpoint, "--join-timeout=8"), start(processes, 2, "b")]
    worker = psutil.Process(reduced(agents[0], 1, 0, 2))
    close_port(way)
    assert (agents[0].wait(), is_gone(worker)) == (4, True)
    assert "the workers have been paused for 8 s (--join-timeout)" in agents[0].stderr


@pytest.mark.long
def test_a_failure_that_ends_the_job_during_an_outage_reaches_every_host(processes, daemon):
    agents = [start(processes, 3, host, "--max-restarts=0") for host in "abc"]
    pids = [reduced(agent, 1, rank, 3) for rank, agent in enumerate(agents)]
    daemon.end()
    os.kill(pids[1], signal.SIGKILL)
    assert [agent.wait() for agent in agents] == [1, 1, 1]
    assert all("and its server is away: rank 1 (pid" in agent.stderr for agent in agents)


@pytest.mark.parametrize(
    ("number", "shell"),
    [(signal.SIGKILL, ("dash",)), (signal.SIGSTOP, ("busybox", "sh")), (signal.SIGSTOP, ("bash", "--posix"))],
    ids=["killed", "frozen", "frozen under bash"],
)
@pytest.mark.cases(quick=1)
def test_a_pods_command_stops_without_its_sidecar(processes, daemon, number, shell):
    pods = [Pod(processes, index, "--nnodes=2", "--ttl", TTL) for index in range(2)]
    for pod in pods:
        pod.start_main(STEPPER, shell)
    old = psutil.Process(reduced(pods[0].main, 1, 0, 2))
    (spare := Pod(processes, 2, "--nnodes=2", "--ttl", TTL)).start_main(STEPPER, shell)
    spare.says("a spare for now")
    pods[0].sidecar.signal(number)
    reduced(spare.main, 2, 0, 2)
    pods[0].sidecar.signal(signal.SIGCONT)
    wait_until(lambda: is_gone(old))
    assert steps(processes, 1)[-1] < steps(processes, 2)[0]
    assert finish(processes, [pods[1].main, spare.main])


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.cases(long=1)
def test_torchruns_workers_stop_without_it(processes, daemon, number):
    def torchrun(host):
        options = ("--rdzv-backend=rdzv", "--rdzv-id=job", "--nnodes=2", "--max-restarts=3", "--no-python")
        return processes.start(BIN / "torchrun", *options, f"--rdzv-conf=ttl=6,host={host}", *STEPPER)

    def worker_of(agent):
        return agent.expect(r"generation (\d+): rank 0 of 2, pid (\d+)\n").groups()

    agents = [torchrun("a"), torchrun("b")]
    old, pid = worker_of(agents[0])
    worker = psutil.Process(int(pid))
    (spare := torchrun("c")).expect("a spare for now", "stderr")
    agents[0].signal(number)
    new, _ = worker_of(spare)
    agents[0].signal(signal.SIGCONT)
    wait_until(lambda: is_gone(worker))
    assert steps(processes, old)[-1] < steps(processes, new)[0]


@pytest.mark.parametrize("order", ["guard.kill()", "worker.kill(), worker.wait()"], ids=["the guard", "torchrun"])
def test_a_paused_workers_child_is_not_left_behind_and_torchruns_tee_runs_on(processes, order):
    agent = processes.python(f"""
        import subprocess
        from rendezvous.agent.torchrun.guard import Guard
        tee = subprocess.Popen(["sleep", "600"])
        guard = Guard()
        worker = subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
        print(tee.pid, int(worker.stdout.readline()), flush=True)
        guard.run_until(0)
        input()
        {order}, guard.close()
        print("closed", flush=True)
        input()
    """)
    tee, child = (psutil.Process(int(pid)) for pid in agent.expect(r"(\d+) (\d+)\n").groups())
    wait_until(lambda: is_paused(child.pid))
    agent.tell()
    agent.expect("closed")
    wait_until(lambda: is_gone(child))
    assert not is_gone(tee)
    assert not is_paused(tee.pid)


@pytest.mark.long
def test_a_cordon_and_the_record_outlast_the_servers_state(processes, daemon):
    agents = [start(processes, "1:2", host, "--log-dir=logs") for host in "ab"]
    reduced(agents[1], 1, 1, 2)
    processes.start(BIN / "rdzv", "cordon", "job", "b").succeeds()
    reduced(agents[0], 2, 0, 1)
    daemon.end()
    processes.server(port=daemon.port)
    agents[0].expect("has been formed again", "stderr")
    agents[1].expect("(?s)lost its state.*b is cordoned", "stderr")
    assert finish(processes, agents)
    [record] = [json.loads(file.read_text()) for file in processes.folder.glob("logs/*/record.json")]
    assert [each["cause"] and each["cause"]["text"] for each in record["generations"]] == [
        None,
        "an operator cordoned b",
    ]


@pytest.mark.long
def test_a_short_ctrl_z_costs_only_a_pause(processes, daemon):
    agents = [start(processes, 2, host, "--ttl=600") for host in "ab"]
    pid = reduced(agents[0], 1, 0, 2)
    agents[0].signal(signal.SIGSTOP)
    wait_until(lambda: is_paused(pid))
    agents[0].signal(signal.SIGCONT)
    assert finish(processes, agents)
    assert [agent.stdout.count("generation") for agent in agents] == [1, 1]


@pytest.mark.long
def test_a_closed_port_is_no_proof_while_a_host_that_fell_silent_may_return(processes, way):
    first, other = start(processes, "1:2", "a", "--endpoint", way.endpoint), start(processes, "1:2", "b")
    reduced(other, 1, 1, 2)
    other.signal(signal.SIGSTOP)
    reduced(first, 2, 0, 1)
    close_port(way)
    other.signal(signal.SIGCONT)
    reduced(other, 3, 0, 1)
    assert steps(processes, 2)[-1] < steps(processes, 3)[0]


@pytest.mark.long
def test_a_host_that_was_cut_off_does_not_run_a_job_again_that_has_ended(processes, daemon):
    first, other = (start(processes, "1:2", host) for host in "ab")
    reduced(other, 1, 1, 2)
    other.signal(signal.SIGSTOP)
    reduced(first, 2, 0, 1)
    assert finish(processes, [first])
    daemon.end()
    processes.server(port=daemon.port)
    other.signal(signal.SIGCONT)
    assert (other.wait(), other.stdout.count("generation"), "may have ended" in other.stderr) == (4, 1, True)


@pytest.mark.long
def test_a_failure_before_a_backoff_outlasts_the_servers_state(processes, daemon):
    options = ("--job=job", "--max-restarts=2", "--restart-backoff=5")
    agent = processes.agent(*options, worker="echo $TORCHELASTIC_RESTART_COUNT; exit 1")
    agent.expect("it keeps failing", "stderr")
    daemon.end()
    processes.server(port=daemon.port)
    assert (agent.wait(), agent.stdout) == (1, "[0] 0\n[0] 1\n[0] 2\n")
