"""A bare `rdzv.join()` under other launchers."""

import pytest

from rdzv import launchers
from rdzv.host import free_port
from tests.support.processes import BIN, python
from tests.support.programs import need
from tests.support.slurm import start_slurm

WORKER = python("""
    import os, sys, rdzv
    with rdzv.join() as group:
        assert group.rank == int(os.environ[sys.argv[1]])
        os.write(1, f"{group.job} {group.all_gather(group.rank)} {rdzv.launchers.topology()}\\n".encode())
""")


def told(launch):
    """The one line that all three workers printed."""
    lines = launch.succeeds().splitlines()
    assert (len(lines), len(set(lines))) == (3, 1)
    return lines[0]


@pytest.mark.parametrize(
    ("launcher", "variable"),
    [
        ([BIN / "torchrun", "--nproc-per-node=3", "--master-port=PORT", "--no-python"], "RANK"),
        (
            ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 3],
            "OMPI_COMM_WORLD_RANK",
        ),
        (["mpirun.mpich", "-n", 3, "sh", "-c", '"$@"; exit', "wrapper"], "PMI_RANK"),
    ],
    ids=["torchrun", "Open MPI", "MPICH"],
)
@pytest.mark.cases(quick=1)
def test_two_launches_at_once_form_two_jobs(server, processes, launcher, variable):
    need(launcher[0])
    launches = []
    for index in range(2):
        (scratch := processes.folder / str(index)).mkdir()
        command = [str(part).replace("=PORT", f"={free_port()}") for part in launcher]
        launches.append(processes.start(*command, *WORKER, variable, env={"OMPI_MCA_orte_tmpdir_base": scratch}))
    first, second = map(told, launches)
    assert first != second
    assert first.endswith(" [0, 1, 2] []")


def test_under_slurm(server, processes, monkeypatch):
    start_slurm(processes, monkeypatch)
    assert told(processes.start("srun", "-n", 3, *WORKER, "SLURM_PROCID")) == "slurm-1.0 [0, 1, 2] ['spine', 'leaf']"
    agents = processes.start("srun", "-n", 3, BIN / "rdzv", "run", "--nnodes", 3, "--", *WORKER, "RANK")
    assert sorted(agents.succeeds().splitlines()) == ["slurm-2.0 [0, 1, 2] ['spine', 'leaf']"] * 3


SLURM = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "ns"}
TORCHRUN = {"RANK": " 5", "WORLD_SIZE": "6\r", "TORCHELASTIC_RUN_ID": "id"}


@pytest.mark.parametrize(
    ("variables", "place", "job"),
    [
        ({}, None, None),
        (SLURM, None, "slurm-7"),
        (SLURM | {"SLURM_STEP_ID": "0"}, (1, 2), "slurm-7.0"),
        (SLURM | {"SLURM_STEP_ID": "0"} | MPI, (3, 4), "mpirun-ns"),
        (SLURM | {"SLURM_STEP_ID": "0"} | MPI | TORCHRUN, (5, 6), "torchrun-id"),
    ],
    ids=["none", "a batch script", "srun", "mpirun in srun", "torchrun in both"],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, place, job):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (launchers.rank_and_size(), launchers.job_name()) == (place, job)


@pytest.mark.parametrize(
    ("address", "pattern", "path"),
    [
        ("node7", "node", []),
        ("b1.node7", "block.node", ["b1"]),
        ("s0.s4.n.example", "switch.switch.node", ["s0", "s4"]),
    ],
)
def test_slurms_topology(monkeypatch, address, pattern, path):
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", address)
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", pattern)
    assert launchers.topology() == path
