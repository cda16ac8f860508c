"""A pod's command with each `--store`, and with TLS."""

import os
import shutil
import signal

import pytest

from tests.support.certificates import Certificates
from tests.support.gangs import GLOO_WORKER, finish, reduced
from tests.support.pods import Pod
from tests.support.processes import BIN, python

INHERITED = ("GLOO_SOCKET_IFNAME", "RES_OPTIONS", "PYTHONPATH")


def start(processes, command, *options):
    gang = [Pod(processes, index, "--nnodes", 2, *options) for index in range(2)]
    return [pod.start_main(command, **{name: os.getenv(name, "") for name in INHERITED}) for pod in gang]


@pytest.mark.parametrize("store", ["relay", pytest.param("agent", marks=pytest.mark.long)])
@pytest.mark.cases(quick=0, long=1)
def test_a_gang_restarts_on_a_fresh_store(server, processes, store):
    mains = start(processes, GLOO_WORKER, "--store", store)
    pids = [reduced(main, 1, rank, 2) for rank, main in enumerate(mains)]
    os.kill(pids[0], signal.SIGKILL)
    for rank, main in enumerate(mains):
        reduced(main, 2, rank, 2)
    assert finish(processes, mains)


@pytest.mark.long
@pytest.mark.parametrize("store", ["relay", "agent"])
@pytest.mark.cases(long=["agent"])
def test_the_store_outlasts_worker_0(server, processes, store):
    worker = python("""
        import os, time, psutil, torch.distributed as dist
        store, rank, _ = next(dist.rendezvous("env://"))
        if rank == 0:
            store.set("pid", str(os.getpid()))
        else:
            pid = int(store.get("pid"))
            while psutil.pid_exists(pid):
                time.sleep(0.01)
            print(store.add("count", 7))
    """)
    mains = start(processes, worker, "--store", store, "--max-restarts", 0)
    assert [main.succeeds() for main in mains] == ["", "7\n"]


@pytest.mark.long
def test_on_the_relay_a_rank_that_is_ahead_waits_for_the_next_rounds_addresses(server, processes):
    worker = python("""
        import os, time, torch, torch.distributed as dist
        for round in range(3):
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.tensor(1))
            print(total.item())
            dist.destroy_process_group()
            time.sleep(0.5 * (round % 2 == int(os.environ["RANK"])))  # This puts the other rank ahead.
    """)
    mains = start(processes, worker, "--store", "relay", "--max-restarts", 0)
    assert [main.succeeds() for main in mains] == ["2\n2\n2\n"] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "store"),
    [*(("torchrun", store) for store in ("rank0", "relay", "agent")), ("rdzv run", "rank0"), ("rdzv run", "relay")],
)
@pytest.mark.cases(long=["torchrun-rank0", "rdzv run-relay"])
def test_a_bare_launcher_starts_a_pods_workers(server, processes, launcher, store):
    options = ("--store", store, "--nproc-per-node", 2, "--max-restarts", 0)
    program, *words = launcher.split()
    mains = start(processes, [BIN / program, *words, "--no-python", *GLOO_WORKER], *options)
    for rank in range(4):
        mains[rank // 2].expect(f"generation 1: rank {rank} of 4")
    assert finish(processes, mains)


@pytest.mark.long
def test_a_bare_rdzv_run_says_that_the_agents_store_has_its_port(server, processes):
    mains = start(processes, [BIN / "rdzv", "run", "--no-python", "/bin/true"], "--store=agent", "--max-restarts=0")
    assert [main.wait() for main in mains] == [1, 1]
    assert any("TCPStore port" in main.stderr for main in mains)


@pytest.fixture
def behind_tls(processes):
    """A pod whose CA file also holds a private key."""
    files = Certificates(processes.folder / "certificates", ["rdzv.example"])
    files.ca.write_text(files.ca.read_text() + files.client.read_text())
    endpoint = processes.server("--tls-cert", files.server).endpoint
    return Pod(processes, 0, "--endpoint", endpoint, "--tls-ca", files.ca, env={"RDZV_TLS_SERVER_NAME": "rdzv.example"})


def test_a_join_in_the_command_uses_the_sidecars_tls_and_the_volume_has_no_key(behind_tls):
    worker = python("import rdzv\nwith rdzv.join() as group: print(group.size)")
    assert behind_tls.start_main(worker, PYTHONPATH=os.getenv("PYTHONPATH", "")).succeeds() == "1\n"
    assert not [path for path in behind_tls.volume.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]


def test_the_main_containers_own_tls_variables_stand(behind_tls):
    output = behind_tls.start_main([shutil.which("env")], RDZV_TLS_CA="own.pem").succeeds()
    assert [line for line in output.splitlines() if line.startswith("RDZV_TLS")] == ["RDZV_TLS_CA=own.pem"]


def test_behind_tls_a_bare_rdzv_run_works_with_tls_turned_off(behind_tls):
    command = [BIN / "rdzv", "run", "--no-python", "/bin/echo", "ran"]
    assert "ran" in behind_tls.start_main(command, RDZV_TLS=0, PYTHONPATH=os.getenv("PYTHONPATH", "")).succeeds()
