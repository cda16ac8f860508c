"""What an agent and its workers take from the launch around them, and what they must not."""

import json

import pytest

from tests.support.processes import BIN, python

PRINT_ENVIRONMENT = python("import json, os; print(json.dumps(dict(os.environ)))")


def environments(agent):
    return sorted(
        (json.loads(line.partition(" ")[2]) for line in agent.succeeds().splitlines()), key=lambda e: e["RANK"]
    )


@pytest.mark.needs_torch("2.10")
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
            "PWD",  # a shell sets it, where the launchers are scripts
            "TORCHELASTIC_ERROR_FILE",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_USE_AGENT_STORE",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING",
        }
        assert own["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"


OUTER_LAUNCHES = {
    "none": {},
    "a batch script": {"SLURM_JOB_ID": 7},
    "a script under srun": {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_TASK_PID": 1},
    "torchrun": {"TORCHELASTIC_RUN_ID": "id", "RANK": 1, "WORLD_SIZE": 2},
    "mpirun": {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": "ns"},
    "rdzv run": {"RDZV_JOB": "outer", "RDZV_GENERATION": 1, "TORCHELASTIC_RUN_ID": "outer"},
}
UNTIL_GO = "until [ -e go ]; do sleep 0.01; done"


@pytest.mark.parametrize("outer", OUTER_LAUNCHES)
def test_launches_of_one_host_with_no_name_all_run(server, processes, outer):
    """wespeaker#171"""
    agents = [processes.agent(worker=f"echo $RDZV_JOB; {UNTIL_GO}", env=OUTER_LAUNCHES[outer]) for _ in range(2)]
    assert len({agent.expect(r"\[0\] (.+)\n")[1] for agent in agents}) == 2
    (processes.folder / "go").touch()
    assert [agent.wait() for agent in agents] == [0, 0]


def test_two_commands_of_several_hosts_in_one_step_do_not_merge(server, processes):
    step = OUTER_LAUNCHES["a script under srun"]
    agents = [processes.agent("--nnodes", 2, worker=f"echo {word} $RDZV_JOB", env=step) for word in "abab"]
    first, second, *again = [agent.succeeds().split()[1:] for agent in agents]
    assert (again, first[1] != second[1]) == ([first, second], True)
    assert f"the job is '{first[1]}', which only hosts with the very same command will join" in agents[0].stderr


def test_workers_do_not_take_their_agents_rank_in_an_outer_mpi_job(processes):
    ranks = {"PMI_RANK": "3", "PMI_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "PMIX_RANK": "3"}
    settings = {"OMPI_MCA_btl": "self", "PMIX_MCA_gds": "hash", "SLURM_PROCID": "3"}
    outer = ranks | settings | {"PMI_FD": "6"}
    for slots, kept in [(2, settings), (1, settings | ranks)]:
        for own in environments(processes.agent("--nproc-per-node", slots, worker=PRINT_ENVIRONMENT, env=outer)):
            assert {name: own[name] for name in outer if name in own} == kept


def test_an_agent_under_an_agent_has_its_own_job_and_probe(processes):
    worker = python("import os; raise ValueError(os.environ['RDZV_JOB'].rpartition('-')[0], os.environ['WORLD_SIZE'])")
    inner = [BIN / "rdzv", "run", "--max-restarts", 0, *worker]
    agent = processes.agent("--max-restarts", 0, "--job", "outer", worker=inner)
    assert agent.wait() == 1
    agent.expect(r"^\[0\] rdzv: job .* exited with code 1: ValueError: \('torchrun-outer', '1'\)$", "stderr")
    agent.expect(r"^rdzv: job 'outer' failed .* exited with code 1 after @record noted job 'torchrun-outer", "stderr")


def test_the_tasks_of_a_step_meet_though_their_commands_differ_and_a_second_launch_in_one_is_refused(server, processes):
    def task(rank, word):
        step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank}
        return processes.agent("--nnodes", 2, worker=f"echo {word} {rank} $RDZV_JOB; {UNTIL_GO}", env=step)

    agents = [task(rank, "first") for rank in range(2)]
    for rank, agent in enumerate(agents):
        agent.expect(f"first {rank} slurm-7.0")
    second = task(0, "second")
    assert (second.wait(), "must have a --job" in second.stderr, "is held by" in second.stderr) == (5, True, True)
    (processes.folder / "go").touch()
    assert [agent.wait() for agent in agents] == [0, 0]
