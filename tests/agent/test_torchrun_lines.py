"""The same launch lines through torchrun and through `rdzv run`: the workers, their output and their files agree."""

import json
import re
import shlex

import pytest

from rendezvous.cli.run import run
from tests.support.processes import BIN
from tests.support.service import unassignable_port

WORKER = """
import json, os, sys
rank = os.environ["RANK"]
facts = {"python": sys.executable, "options": sys.orig_argv[1:], "argv": sys.argv[1:], "env": dict(os.environ)}
with open(f"worker-{rank}.json", "w") as file:
    json.dump(facts, file)
os.write(1, f"said: loss on {rank}\\nsaid: step, on {rank}\\n".encode())
os.write(2, f"said: warning on {rank}\\n".encode())
"""
STATIC = "--nnodes=2 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port} --node_rank={node}"
KUBEFLOW = {
    "PET_NNODES": "2",
    "PET_NPROC_PER_NODE": "auto",
    "PET_NODE_RANK": "{node}",
    "PET_MASTER_ADDR": "localhost",
    "PET_MASTER_PORT": "{port}",
}
# For each: the number of hosts, the arguments, the variables, and the workers' variables that are new in each launch.
LINES = {
    "torchtitan": (
        1,
        '--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint="localhost:0" --local-ranks-filter 0 --role rank '
        "--tee 3 --log-dir logs -m package.train --job.config_file a.toml --steps 9",
        {},
        {"MASTER_ADDR", "MASTER_PORT"},
    ),
    "plain": (
        1,
        "--nproc-per-node 2 --log-dir logs train.py '$$'",
        {},
        {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
    ),
    "kubeflow": (2, "train.py --epochs 3", KUBEFLOW, set()),
    "skypilot": (2, f"{STATIC} train.py 50 '$$' --device=cuda:${{{{local_rank}}}}", {}, set()),
    "slurm": (
        2,
        "--nnodes 2 --nproc_per_node 1 --rdzv_id 4711 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} train.py 50",
        {},
        {"MASTER_ADDR", "MASTER_PORT"},
    ),
    "logs": (
        1,
        "--standalone --nproc-per 3 -r 0:3,1:1 -t 1:2,2:3 --log_dir logs --duplicate-stdout-filters 'step,,,nothing' "
        "--duplicate_stderr_filters warning --virtual-local-rank --signals-to-handle SIGTERM,SIGUSR1 no-suffix",
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${{rank}} ${{role_name}}>", "CUDA_VISIBLE_DEVICES": "5,3,4"},
        {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
    ),
    "program": (
        1,
        f"--master-port {{port}} --rdzv-id x --no-python {BIN}/python train.py '$local_rank'",
        {"PET_NPROC_PER_NODE": "2", "PET_LOCAL_RANKS_FILTER": "1", "PET_MONITOR_INTERVAL": "1"},
        set(),
    ),
}
QUICK = ("torchtitan", "plain")
# Those that we add, and PWD, which a shell sets where the launchers are scripts.
MAY_DIFFER = re.compile(
    r"PWD|RDZV_\w+|PYTHONFAULTHANDLER|GLOO_ENABLE_STORE_V2_API|TORCH_FR_BUFFER_SIZE|TORCH_NCCL_ASYNC_ERROR_HANDLING"
)
OUR_FILES = re.compile(r"record\.(txt|json)|agent-.*\.log")


def launch(processes, launcher, line, port):
    hosts, arguments, variables, _ = LINES[line]
    folder = processes.folder / launcher[0].name
    (folder / "package").mkdir(parents=True)
    for name in ("train.py", "package/train.py", "no-suffix"):
        (folder / name).write_text(WORKER)
    agents = []
    for node in range(hosts):
        env = {name: value.format(node=node, port=port) for name, value in variables.items()} | {"PYTHONUNBUFFERED": ""}
        typed = shlex.split(arguments.format(node=node, port=port))
        agents.append(processes.start(*launcher, *typed, env=env, cwd=folder))
    for agent in agents:
        agent.succeeds()

    def said(text):
        return sorted(line for line in text.splitlines() if "said: " in line)

    def in_logs(path):
        return re.sub(r"^[^/]+_\w{8}/", "RUN/", str(path).partition("logs/")[2])

    workers = [json.loads(file.read_text()) for file in sorted(folder.glob("worker-*.json"))]
    for env in (worker["env"] for worker in workers):
        env["TORCHELASTIC_ERROR_FILE"] = in_logs(env["TORCHELASTIC_ERROR_FILE"])
    paths = (path for path in folder.glob("logs/*/**/*") if not OUR_FILES.fullmatch(path.name))
    files = {in_logs(path): path.is_file() and said(path.read_text()) for path in paths}
    return workers, files, [said("".join(getattr(each, name) for each in agents)) for name in ("stdout", "stderr")]


@pytest.mark.needs_torch("2.10")
@pytest.mark.parametrize("line", [pytest.param(each, marks=[pytest.mark.long] * (each not in QUICK)) for each in LINES])
def test_both_launchers_start_the_same_workers(processes, monkeypatch, line):
    monkeypatch.delenv("OMP_NUM_THREADS")
    port = unassignable_port()
    their_workers, their_files, their_output = launch(processes, [BIN / "torchrun"], line, port)
    workers, files, output = launch(processes, [BIN / "rdzv", "run"], line, port)
    assert (files, output) == (their_files, their_output)
    assert output[0]
    assert bool(files) == ("logs" in LINES[line][1])
    assert len(workers) == len(their_workers) == int(workers[0]["env"]["WORLD_SIZE"])
    for ours, theirs in zip(workers, their_workers, strict=True):
        own, other = ours.pop("env"), theirs.pop("env")
        assert ours == theirs
        differing = {name for name in own | other if own.get(name) != other.get(name)}
        assert other.keys() <= own.keys()
        assert {name for name in differing if not MAY_DIFFER.fullmatch(name)} <= LINES[line][3]


def test_every_flag_and_variable_of_the_installed_torchrun_is_taken():
    from torch.distributed.argparse_util import check_env, env
    from torch.distributed.run import get_args_parser

    ours = {flag: option for option in run.params for flag in option.opts}
    actions = [each for each in get_args_parser()._actions if each.option_strings and each.dest != "help"]
    assert len(actions) > 20
    for action in actions:
        [option] = {ours[flag.replace("_", "-")] for flag in action.option_strings}
        assert option.is_flag == (action.nargs == 0)
        assert not isinstance(action, (env, check_env)) or option.envvar == f"PET_{action.dest.upper()}"


def test_the_store_outlasts_worker_0_and_is_at_the_master_port(processes):
    """inference#4421, with a script that names the port itself."""
    (processes.folder / "train.py").write_text("""
import os, sys, time, torch.distributed as dist
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=int(os.environ["RANK"]), world_size=2)
store = dist.distributed_c10d._get_default_store()
if dist.get_rank() == 0:
    store.set("pid", str(os.getpid()))
    store.get("pid")
else:
    pid = int(store.get("pid"))
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.01)
    print(store.add("after", 7))
""")
    line = ("--nnodes", 2, "--master-port", port := unassignable_port(), "--max-restarts", 0)
    agents = [processes.start(BIN / "rdzv", "run", *line, "--node-rank", rank, "train.py", port) for rank in (1, 0)]
    assert [agent.succeeds() for agent in agents] == ["7\n", ""]
