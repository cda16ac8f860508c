"""mpi4py on MPICH's wheel, and C programs on the system's MPICH and Open MPI."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.manual import shown
from tests.support.pods import Pod
from tests.support.processes import BIN, ROOT, python
from tests.support.programs import MPI_WORKER, compiled, import_error, members, need
from tests.support.waiting import parked, wait_until

SUMS = [f"rank {rank} of 3: the sum is 6" for rank in range(3)]
ON_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
START = "from rdzv.handoff import mpi; world = mpi.init(group, failure_grace=0.5)"


@pytest.fixture(autouse=True)
def no_listeners(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self,sm")
    monkeypatch.setenv("OMPI_MCA_btl", "self,vader")
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")


@pytest.fixture
def open_mpi():
    need("mpirun.openmpi")
    return {"MPI4PY_MPIABI": "openmpi", "MPI4PY_LIBMPI": "libmpi.so.40"}


def unprefixed(*agents):
    return sorted(line.partition(" ")[2] for agent in agents for line in agent.succeeds().splitlines())


def gang(processes, source, *options):
    return processes.agent("--mpi", "--nproc-per-node=3", "--max-restarts=0", *options, worker=python(source))


def test_separately_started_processes_allreduce_behind_a_token(processes):
    daemon = processes.server(env={"RDZV_TOKEN": "secret"})
    env = {"RDZV_ENDPOINT": daemon.endpoint, "RDZV_TOKEN": "secret"}
    ranks = [processes.start(sys.executable, ROOT / "examples/mpi_allreduce.py", env=env) for _ in range(3)]
    assert sorted(rank.succeeds().strip() for rank in ranks) == SUMS
    assert [rank.stderr for rank in ranks] == [""] * 3


def test_mpi_has_the_groups_ranks_and_hosts_and_ends_with_the_group(server, processes):
    source = """
        import os, sys, rdzv
        from rdzv.handoff import mpi
        with rdzv.join("job", size=3, rank=int(sys.argv[1]), host=sys.argv[2]) as group:
            world = mpi.init(group)
            from mpi4py import MPI
            assert mpi.init(group) is world is MPI.COMM_WORLD and "PMI_FD" not in os.environ
            print(world.allgather(group.rank), world.Split_type(MPI.COMM_TYPE_SHARED).allgather(group.rank))
            try:
                world.send(None, dest=7)
            except MPI.Exception:
                print("errors are exceptions")
        assert MPI.Is_finalized()
    """
    ranks = [processes.python(source, rank, host, env=ON_TCP) for rank, host in enumerate("aba")]
    expected = [f"[0, 1, 2] {local}\nerrors are exceptions\n" for local in ([0, 2], [1], [0, 2])]
    assert [rank.succeeds() for rank in ranks] == expected


def test_a_member_is_heard_while_mpi_starts(server, processes):
    """Rank 1 stays out of MPI_Init until rank 0, which is in it, has sent heartbeats for longer than its lease."""
    source = """
        import sys, threading, time, rdzv
        from rdzv.handoff import mpi
        with rdzv.join("job", size=2, rank=int(sys.argv[1]), ttl=1.5) as group:
            def report():
                sent = group.traffic.messages_sent
                while group.traffic.messages_sent < sent + 8:
                    time.sleep(0.05)
                print("heard")
            if group.rank == 0:
                threading.Thread(target=report).start()
            else:
                initialize = mpi._initialize
                mpi._initialize = lambda library: (input(), initialize(library))
            print(mpi.init(group).allreduce(1))
    """
    first, second = (processes.python(source, rank) for rank in range(2))
    first.expect("heard")
    assert wait_until(lambda: parked(server)) == 1  # in PMI
    second.tell()
    assert (first.succeeds(), second.succeeds()) == ("heard\n2\n", "2\n")


def test_a_member_that_never_starts_mpi_is_named(server, processes):
    ranks = members(processes, 2, "from rdzv.handoff import mpi; mpi.init(group, timeout=1) if rank == 0 else input()")
    assert ranks[0].wait() == 1
    assert "missing rank 1" in ranks[0].stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "died"),
        ("world.Abort(7)", "aborted: rank 1 called MPI_Abort with code 7"),
        ("raise ValueError('bad batch')", "failed: ValueError: bad batch"),
        ("sys.exit(3)", "failed: SystemExit: 3"),
    ],
)
def test_survivors_that_wait_in_mpi_are_ended_with_the_cause(server, processes, fault, cause):
    ranks = members(processes, 3, f"{START}\nworld.Barrier()\nif rank == 1: {fault}; input()\nworld.Barrier()")
    assert ranks[1].wait() != 0
    for survivor in ranks[::2]:
        assert survivor.wait() == 1
        survivor.expect(rf"rdzv: ending this process, as MPI cannot go on: .* rank 1 \('m1' on .*\) {cause}", "stderr")


def test_mpi_does_not_start_twice(server, processes):
    source = "from rdzv.handoff import mpi; mpi.init(group); mpi.init(group.rejoin())"
    (alone,) = members(processes, 1, source)
    assert alone.wait() == 1
    assert "MPI starts only once in a process" in alone.stderr


def test_an_early_import_of_mpi4py_is_explained(server, processes):
    for rank in members(processes, 2, f"from mpi4py import MPI\n{START}"):
        assert rank.wait() == 1
        assert "MPI has already started, with this process alone" in rank.stderr


def test_a_program_may_finalize_mpi_itself(server, processes):
    for rank in members(processes, 2, f"{START}\nfrom mpi4py import MPI\nMPI.Finalize()"):
        rank.succeeds()


def test_a_launchers_mpi_is_adopted_and_checked(server, processes):
    launch = processes.start(BIN / "mpirun", "-n", 3, *MPI_WORKER)
    assert sorted(launch.succeeds().splitlines()) == SUMS
    reversed_ranks = python("""
        import os, rdzv
        from rdzv.handoff import mpi
        with rdzv.join("job", size=2, rank=1 - int(os.environ["PMI_RANK"])) as group:
            mpi.init(group)
    """)
    launch = processes.start(BIN / "mpirun", "-n", 2, *reversed_ranks)
    assert launch.wait() != 0
    launch.expect(r"MPI made this process rank \d of 2, but in job 'job' it is rank \d of 2", "stderr")


def test_without_mpi4py_or_a_library_the_error_says_which(server, processes):
    assert "needs mpi4py" in import_error(processes, "rdzv.handoff.mpi", "mpi4py")
    (alone,) = members(processes, 1, START, env={"MPI4PY_LIBMPI": "libabsent.so"})
    assert alone.wait() == 1
    assert "needs an MPI library" in alone.stderr.splitlines()[-1]


@pytest.mark.parametrize("compiler", [BIN / "mpicc", "mpicc.mpich"], ids=["wheel", "system"])
def test_rdzv_run_runs_a_c_program_on_two_agents(server, processes, tmp_path, compiler):
    changes = {"head": server.endpoint, "--nnodes 4": "--nnodes 2", "./solver": compiled(compiler, tmp_path)}
    command = shown("backends.md", "rdzv run --mpi").replacing(changes)
    agents = [command.replacing({"per-node 8": f"per-node {slots}"}).start(processes) for slots in (1, 2)]
    assert sorted(line for agent in agents for line in agent.succeeds().splitlines()) == SUMS


@pytest.mark.parametrize("flags", [(), ("--mpi",)])
def test_a_bare_join_starts_mpi_under_an_agent(processes, flags):
    assert unprefixed(processes.agent(*flags, "--nproc-per-node=3", worker=MPI_WORKER)) == SUMS


@pytest.mark.parametrize("slots", [1, 3])
def test_workers_start_their_own_mpi_when_mpirun_has_started_their_agent(processes, slots):
    agent = processes.agent(f"--nproc-per-node={slots}", worker=MPI_WORKER, before=(BIN / "mpirun", "-n", 1))
    assert unprefixed(agent) == (SUMS if slots == 3 else ["rank 0 of 1: the sum is 1"])


def test_a_gang_restarts_mpi_after_a_kill_and_leaves_no_shared_memory(processes):
    source = """
        import os
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        world.Barrier()
        if (world.rank, os.environ["RDZV_GENERATION"]) == (1, "1"):
            os.system(f"grep -o '/dev/shm/mpich.*' /proc/{os.getpid()}/maps >shared")
            os.kill(os.getpid(), 9)
        print(f"rank {world.rank} of {world.size}: the sum is {world.allreduce(world.rank + 1)}")
    """
    agent = gang(processes, source, "--max-restarts=1")
    assert unprefixed(agent) == SUMS
    assert set(map(os.path.exists, (processes.folder / "shared").read_text().splitlines())) == {False}
    agent.expect(r"rank 1 \(pid \d+\) was killed by SIGKILL", "stderr")


def test_a_killed_agent_leaves_no_shared_memory_either(processes):
    source = """
        import time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        print(open("/proc/self/maps").read())
        time.sleep(600)
    """
    agent = gang(processes, source)
    file = agent.expect(r"(/dev/shm/mpich\w+)\n")[1]
    assert os.path.exists(file)
    agent.signal(signal.SIGKILL)
    wait_until(lambda: not os.path.exists(file))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("pass", "world.Abort(7)", "aborted: rank 1 called MPI_Abort with code 7"),
        ("pass", "os._exit(0)", "failed: rank 1 exited without calling MPI_Finalize"),
        ("os._exit(0)", "pass", "failed: rank 1 exited without calling MPI_Init"),
    ],
)
def test_an_abort_or_an_early_exit_fails_the_gang(processes, before, after, cause):
    source = f"""
        import os
        if os.environ["RANK"] == "1": {before}
        from mpi4py.MPI import COMM_WORLD as world
        if world.rank == 1: {after}
        world.Barrier()
    """
    agent = gang(processes, source)
    assert agent.wait() == 1
    agent.expect(f"job 'local' failed .*{cause}", "stderr")


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise ValueError('bad batch')", "ValueError: bad batch"), ("sys.exit(3)", r"sys.exit\(3\)")]
)
def test_a_rank_that_fails_while_the_others_are_in_a_collective_ends_the_gang(processes, fault, cause):
    """mpi-sppy#852"""
    source = f"""
        import sys
        from mpi4py.MPI import COMM_WORLD as world
        if world.rank == 1: {fault}
        world.Barrier()
    """
    agent = gang(processes, source, "--stop-timeout=1")
    assert agent.wait() == 1
    agent.expect(f"job 'local' failed .* rank 1 .* its main thread ended with {cause}$", "stderr")


def test_the_agent_says_who_has_not_started_mpi(processes):
    agent = gang(processes, "import os, time; os.environ['RANK'] == '2' and time.sleep(170); from mpi4py import MPI")
    agent.expect("rdzv: waiting in MPI's start or end, missing workers: 2", "stderr")
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 128 + signal.SIGTERM


def test_mpi_starts_through_a_cut_connection(server, proxy, processes):
    source = (
        "import os; os.environ['RANK'] == '2' and open('go').read(); from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
    )
    subprocess.run(["mkfifo", processes.folder / "go"], check=True)
    agent = gang(processes, source, "--job=job", f"--endpoint={proxy.endpoint}", "--reconnect-grace=30")
    wait_until(lambda: parked(server) == 2)
    proxy.cut()
    (processes.folder / "go").write_text("")
    assert unprefixed(agent) == ["3"] * 3


def test_open_mpi_is_refused_by_the_agent_with_no_restart(processes, tmp_path):
    agent = processes.agent("--mpi", "--nproc-per-node=2", worker=[compiled("mpicc.openmpi", tmp_path)])
    assert agent.wait() == 1
    assert "rank 0 of 1: the sum" not in agent.stdout
    assert "generation 2" not in agent.stderr
    agent.expect("job 'local' failed: .* uses Open MPI.*rdzv hostfile", "stderr")


def test_open_mpi_is_refused_by_init(server, processes, open_mpi):
    for rank in members(processes, 2, START, env=open_mpi):
        assert rank.wait() == 1
        rank.expect("RuntimeError: this program uses Open MPI.*rdzv hostfile", "stderr")


def test_the_documented_route_for_open_mpi_works(server, processes, open_mpi):
    script = (ROOT / "examples/open_mpi.sh").read_text().replace("mpirun", "mpirun.openmpi --allow-run-as-root")
    (processes.folder / "open_mpi.sh").write_text(script)
    env = open_mpi | {"PATH": f"{BIN}:/usr/bin:/bin"}
    options = ("--job=job", "--nnodes=2", "--host=localhost")
    agents = [
        processes.agent(*options, f"--nproc-per-node={slots}", worker=["sh", "open_mpi.sh", *MPI_WORKER], env=env)
        for slots in (1, 2)
    ]
    assert unprefixed(*agents) == SUMS


def in_pods(processes, command, *options, count=3):
    """They are all on one node."""
    pods = [Pod(processes, index, "--mpi", "--nnodes", count, "--host=node", *options) for index in range(count)]
    for pod in pods:
        pod.start_main(command, UCX_TLS="self,sm", **ON_TCP)
    return pods


@pytest.mark.parametrize("compiler", [BIN / "mpicc", "mpicc.mpich"], ids=["wheel", "system"])
def test_sidecars_run_a_c_program(server, processes, tmp_path, compiler):
    pods = in_pods(processes, [compiled(compiler, tmp_path)], "--max-restarts=0")
    assert [pod.main.succeeds().strip() for pod in pods] == SUMS


def test_pods_restart_mpi_after_a_kill_and_share_no_memory_on_one_node(server, processes):
    source = """
        import os
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        world.Barrier()
        if (world.rank, os.environ["RDZV_GENERATION"]) == (1, "1"):
            os.kill(os.getpid(), 9)
        print(world.allreduce(world.rank + 1), world.Split_type(MPI.COMM_TYPE_SHARED).size)
    """
    pods = in_pods(processes, python(source), "--max-restarts=1")
    assert [pod.main.succeeds() for pod in pods] == ["6 1\n"] * 3


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("pass", "world.Abort(7)", "aborted: rank 1 called MPI_Abort with code 7"),
        ("pass", "os._exit(0)", "failed: rank 1 exited without calling MPI_Finalize"),
        ("os._exit(0)", "pass", "failed: rank 1 exited without calling MPI_Init"),
    ],
)
def test_an_abort_or_an_early_exit_fails_every_pod(server, processes, before, after, cause):
    source = f"""
        import os, signal
        if os.environ["RANK"] == "1": {before}
        from mpi4py.MPI import COMM_WORLD as world
        if world.rank == 1: {after}
        signal.pause()
    """
    pods = in_pods(processes, python(source), "--max-restarts=0", count=2)
    assert [pod.main.wait() for pod in pods] == [1, 1]
    pods[0].says(f"job 'job' failed .*{cause}")


def test_a_stray_connection_does_not_take_a_pods_pmi_port(server, processes):
    subprocess.run(["mkfifo", processes.folder / "go"], check=True)
    source = "import os; print(os.environ['PMI_PORT']); open('go').read(); from mpi4py import MPI; print(MPI.Wtime())"
    (pod,) = in_pods(processes, python(source), "--max-restarts=0", count=1)
    address = ("127.0.0.1", int(pod.main.expect(r":(\d+)\n")[1]))
    socket.create_connection(address).close()
    with socket.create_connection(address), socket.create_connection(address) as talker:
        talker.sendall(b"GET / HTTP/1.1\r\n\r\n")
        (processes.folder / "go").write_text("")
        assert len(pod.main.succeeds().splitlines()) == 2


def test_a_second_mpi_program_in_a_pod_is_explained(server, processes, tmp_path):
    program = compiled("mpicc.mpich", tmp_path)
    (pod,) = in_pods(processes, f"{program} && {program}", "--max-restarts=0", count=1)
    assert pod.main.wait() == 1
    pod.says("job 'job' failed .*rank 0 started a second MPI program")


def test_open_mpi_is_refused_by_the_sidecar_with_no_restart(server, processes, tmp_path):
    pods = in_pods(processes, [compiled("mpicc.openmpi", tmp_path)], count=2)
    assert [pod.main.wait() for pod in pods] == [1, 1]
    assert "rank 0 of 1: the sum" not in pods[0].main.stdout
    assert "generation 2" not in pods[0].sidecar.stderr
    pods[0].says("job 'job' failed: .* uses Open MPI")
