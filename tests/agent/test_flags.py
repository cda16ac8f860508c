"""torchrun's flags and variables, one by one, and what a mistake in each is told."""

import json
import os
import re
import shlex
import signal
import socket
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from rendezvous.agent.launcher import Launcher
from rendezvous.agent.plan import devices
from rendezvous.agent.plan.meeting import Meeting
from rendezvous.cli.run import run
from tests.support.processes import BIN, python

SRUN = {
    "SLURM_JOB_ID": "100",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "4",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NODELIST": "127.0.[3-4,9].[1-2],127.0.0.1",
}
KUBEFLOW = {"PET_NNODES": "2\r", "PET_NODE_RANK": " 1", "PET_MASTER_ADDR": "pod-0.job ", "PET_MASTER_PORT": "29500"}


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """The plan that a line makes, or the message that it gets."""
    made = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Launcher, "main", lambda launcher: made.append(launcher._plan))
    monkeypatch.setattr("rendezvous.agent.launcher.Console", Mock)  # A real one has a thread.
    monkeypatch.setattr("warnings.showwarning", None)
    (tmp_path / "train.py").touch()

    def parse(line, **variables):
        result = CliRunner().invoke(run, shlex.split(line), env=variables, catch_exceptions=False)
        assert result.exit_code == (0 if made else 2)
        return made.pop() if made else result.output

    return parse


@pytest.mark.parametrize(
    ("line", "variables", "meeting"),
    [
        ("", {}, Meeting(None, (1, 1), None, "private")),
        ("--standalone --nnodes 1:4 --rdzv-endpoint h", {"RDZV_ENDPOINT": "x"}, Meeting(None, (1, 1), None, "private")),
        ("--master-addr h", {}, Meeting(None, (1, 1), None, "private")),
        ("--master_port 7", {}, Meeting("127.0.0.1:7", (1, 1), 0, "always", "static")),
        ("--nnode 1:2 --master-addr [::1]", {}, Meeting("[::1]:29500", (2, 2), 0, "always", "static")),
        ("--nnodes 2 --node-rank 1", {}, Meeting("127.0.0.1:29500", (2, 2), 1, "never", "static")),
        ("--nnodes 2 --node-rank 1 --job j", {}, Meeting("127.0.0.1:29400", (2, 2), 1, "never")),
        ("", KUBEFLOW, Meeting("pod-0.job:29500", (2, 2), 1, "never", "static")),
        ("--nnodes 3", KUBEFLOW | {"RDZV_ENDPOINT": "x"}, Meeting("x", (3, 3), 1, "never")),
        (
            "--rdzv-backend C10D --rdzv-endpoint h --node-rank 0",
            {},
            Meeting("h:29400", (1, 1), None, "if local", "c10d"),
        ),
        (
            "--rdzv-backend c10d --rdzv-conf IS_HOST=0,rank=0",
            {},
            Meeting("localhost:29400", (1, 1), 0, "never", "c10d"),
        ),
        ("--rdzv-backend rdzv --rdzv-endpoint h", {}, Meeting("h", (1, 1), None, "never")),
        ("--rdzv-backend rdzv --rdzv-endpoint h --rdzv-conf serve=1", {}, Meeting("h", (1, 1), None, "if local")),
        ("--serve --endpoint h --job j --nnodes 2:3", {}, Meeting("h", (2, 3), None, "if local")),
        ("--nnodes 4", SRUN, Meeting("127.0.3.1:26101", (4, 4), None, "never", "slurm")),
        ("", SRUN, Meeting(None, (1, 1), None, "private")),
        ("--nnodes 4 --master-addr h --spare", {}, Meeting("h:29500", (4, 4), None, "never", "static")),
        ("--nnodes 4 --master-addr h --spare --node-rank 4", {}, Meeting("h:29500", (4, 4), None, "never", "static")),
        ("--nnodes 2:4", SRUN | {"SLURM_NODEID": "0"}, Meeting("127.0.3.1:26101", (2, 4), None, "always", "slurm")),
        (
            "--nnodes 4",
            SRUN | {"SLURMD_NODENAME": "127.0.3.1"},
            Meeting("127.0.3.1:26101", (4, 4), None, "always", "slurm"),
        ),
        (
            "--nnodes 4",
            SRUN | {"SLURM_NODEID": "0", "SLURMD_NODENAME": "127.0.9.1"},  # a heterogeneous step
            Meeting("127.0.3.1:26101", (4, 4), None, "never", "slurm"),
        ),
        ("--endpoint h", SRUN, Meeting("h", (1, 1), None, "never")),
        ("", SRUN | {"SLURM_PTY_PORT": "1"}, Meeting(None, (1, 1), None, "private")),
        ("--rdzv-backend c10d --rdzv-conf serve=0", {}, Meeting("localhost:29400", (1, 1), None, "never", "c10d")),
        ("--nnodes 1", SRUN, Meeting(None, (1, 1), None, "private")),
        ("", SRUN | {"TORCHELASTIC_RUN_ID": "outer"}, Meeting(None, (1, 1), None, "private")),
    ],
)
def test_where_the_agents_meet(parse, line, variables, meeting):
    assert parse(f"{line} train.py", **variables).meeting == meeting


@pytest.mark.parametrize(
    ("line", "variables", "store", "times"),
    [
        *((line, {}, "agent", (30, 600, 60)) for line in ("", "--job j", "--standalone", "--tee 3", "--endpoint h -m")),
        ("--store RELAY --stop-timeout 5", {"PET_SHUTDOWN_TIMEOUT": "7"}, "relay", (5, 5, 60)),
        ("--shutdown-timeout 2m", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}, "agent", (120, 120, 150)),
        ("--rdzv-conf store=rank0,rejoin_timeout=9", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}, "rank0", (7, 7, 9)),
        *(
            (line, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}, store, (30, 600, 60))
            for line, store in [("", "rank0"), ("--master-port 29555", "agent"), ("--store relay", "relay")]
        ),
    ],
)
def test_the_defaults_are_torchruns_whatever_else_is_on_the_line(parse, line, variables, store, times):
    plan = parse(f"{line} train.py", **variables).agent
    config = plan.join.config
    assert (plan.store, config.job_spec.max_restarts) == (store, 0)
    assert (plan.stop_seconds, config.policy.stop_timeout, config.job_spec.rejoin_timeout) == times


@pytest.mark.parametrize("store", ["agent", "rank0", "relay"])
def test_it_says_if_the_workers_do_not_get_the_master_port_that_was_given(parse, store):
    notices = parse(f"--master-port 29555 --store {store} train.py").notices
    assert any("MASTER_PORT is another port" in each for each in notices) == (store != "agent")


def test_the_keys_of_rdzv_conf_reach_the_join(parse):
    line = "--rdzv-conf 'timeout=9, last_call_timeout=2,keep_alive_interval=1' --local-addr h --rdzv-id j train.py"
    join = parse(line, RDZV_JOB="other", RDZV_TTL="120").agent.join
    assert (join.timeout, join.last_call, join.ttl, join.address, join.job) == (9, 2, 3, "h", "j")


def test_making_a_plan_leaves_the_variables_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(Launcher, "main", lambda launcher: 0)
    monkeypatch.setattr("rendezvous.agent.launcher.Console", Mock)
    monkeypatch.setattr("warnings.showwarning", None)
    for name, value in {"RDZV_GENERATION": "1", "RDZV_JOB": "outer", "RDZV_TLS": "0"}.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    for line in ("true", "--tls --endpoint h true"):
        assert (CliRunner().invoke(run, line.split()).exit_code, dict(os.environ)) == (0, before)


@pytest.mark.parametrize(
    ("line", "variables", "told"),
    [
        ("train.py", {"PET_NNODES": "two"}, "the variable PET_NNODES: 'two' is not a number of hosts"),
        ("--nnodes two train.py", {"PET_NNODES": "2"}, "--nnodes: 'two' is not a number of hosts"),
        ("train.py", {"PET_STANDALONE": "perhaps"}, "the variable PET_STANDALONE: 'perhaps' is not"),
        (
            "train.py",
            {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "x"},
            "the variable TORCH_ELASTIC_SHUTDOWN_TIMEOUT: 'x' is not",
        ),
        ("train.py", {"PYTHON_EXEC": "absent"}, "the variable PYTHON_EXEC is 'absent'"),
        ("train.py", {"PET_RDZV_CONF": "ttl=soon"}, "PET_RDZV_CONF ttl: 'soon' is not a time"),
        ("train.py", {"PET_NODE_RANK": "2", "PET_MASTER_PORT": "7"}, "PET_NODE_RANK is 2, so --nnodes must be above"),
        ("--nnodes 4 train.py", SRUN | {"SLURM_NODEID": ""}, "the variable SLURM_NODEID is missing"),
        ("--job j train.py", {"PET_NODE_RANK": "0", "PET_NNODES": "1:2"}, "PET_NODE_RANK needs a fixed size, and PET_"),
        ("--master-addr h:7 --nnodes 2 train.py", {}, "--master-addr: 'h:7' has a port"),
        ("--master-port 0 --nnodes 2 train.py", {}, "port 0 in --master-port is for one host"),
        ("--rdzv-conf keep_alive_interval=0 train.py", {}, "--rdzv-conf keep_alive_interval: it must be above 0"),
        ("--rdzv-backend c10d --rdzv-endpoint h train.py", SRUN, "--nnodes is missing: --nnodes 4 makes one job"),
        ("--master-addr h train.py", SRUN, "--nnodes is missing"),
        ("--job j --endpoint h train.py", SRUN, "--nnodes is missing"),
        ("--spare train.py", {}, "--spare is for a job that runs elsewhere"),
        ("--max-restarts -1 train.py", {}, "--max-restarts: '-1' is not a number from 0 up, or 'inf'"),
        ("--address h:29500 train.py", {}, "address must be a host's name or address alone"),
        ("--local-addr [::1]:7 train.py", {}, "address must be a host's name or address alone"),
        ("train.py", {"RDZV_ADDRESS": "tcp://h"}, "address must be a host's name or address alone"),
        ("train.py", {"RDZV_TTL": "1,5"}, "the variable RDZV_TTL: '1,5' is not a time"),
        ("--log-dir train.py train.py", {}, "cannot make --log-dir train.py"),
        ("--tee 4 train.py", {}, "--tee: '4' is not 0, 1 (stdout)"),
        ("--local-ranks-filter a train.py", {}, "--local-ranks-filter: 'a' is not a list of local ranks"),
        ("--rdzv-conf ttl train.py", {}, "--rdzv-conf: 'ttl' is not KEY=VALUE"),
        ("--rdzv-backend etcd-v2 train.py", {}, "--rdzv-backend: agents cannot meet in etcd"),
        ("--rdzv-endpoint a/b train.py", {}, "--rdzv-endpoint: endpoint 'a/b' is not host:port"),
        ("--logs-specs mine train.py", {}, "--logs-specs: 'mine' is a plug-in of torchrun"),
        ("--signals-to-handle term,KILL train.py", {}, "--signals-to-handle: SIGKILL is not a signal that can stop"),
        ("--standalone --nnodes 2 train.py", {}, "--standalone is for one host"),
        ("--endpoint a --master-addr b train.py", {}, "--endpoint and --master-addr both say where"),
        ("--job a --rdzv-id b train.py", {}, "--job and --rdzv-id are one setting"),
        ("--stop-timeout 1 --shutdown-timeout 2 train.py", {}, "--shutdown-timeout and --stop-timeout are one setting"),
        ("-m train", {"PET_NO_PYTHON": "1"}, "--module and PET_NO_PYTHON are two ways to run the command"),
        ("--virtual-local-rank --nproc 2 train.py", {"CUDA_VISIBLE_DEVICES": "0"}, "--virtual-local-rank needs a GPU"),
        ("--numa-binding node train.py", {"PATH": ""}, "--numa-binding: each of 1 workers needs a GPU"),
        ("--rdzv train.py", {}, "No such option"),
        ("--standalone", {}, "there is nothing to run"),
    ],
)
def test_a_mistake_gets_one_line_that_says_where_it_came_from(parse, line, variables, told):
    [message] = parse(line, **variables).splitlines()
    assert message.startswith(f"rdzv: {told}")


def test_a_token_file_in_rdzv_conf_is_used(parse, tmp_path):
    (tmp_path / "token").write_text("secret\n")
    assert parse("--rdzv-conf token_file=token train.py", RDZV_TOKEN="other").agent.join.session.token.text == "secret"


def test_values_as_people_and_scripts_leave_them(parse, tmp_path):
    assert parse("--log-dir '' train.py").output.log_dir is None
    output = parse("-r=3 train.py", PET_LOG_DIR="logs\r").output
    assert (output.routes[0, 1].to_console, str(output.log_dir)) == (False, "logs")
    (home := tmp_path / "home").mkdir()
    (home / "token").write_text("RDZV_TOKEN='secret'")
    plan = parse("--log-dir=~/logs --token-file=~/token --max-restarts inf train.py", HOME=str(home), RDZV_TTL="2m")
    assert (plan.output.log_dir, (tmp_path / "~").exists()) == (home / "logs", False)
    assert (plan.agent.join.token, plan.agent.join.max_restarts, plan.agent.join.ttl) == ("secret", 2**31 - 1, 120)


def test_a_setting_that_has_no_effect_is_named(processes):
    options = ("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--node-rank=3", "--master-addr=h")
    options += ("--rdzv-conf=join_timout=1", "--duplicate-stdout-filters=loss")
    options += ("--exit-barrier-timeout=9", "--log-line-prefix-template=x")
    agent = processes.agent(*options, worker="true", env={"TORCHELASTIC_HEALTH_CHECK_PORT": 1})
    agent.succeeds()
    for told in (
        "--node-rank has no",
        "--master-port have no",
        "mean join_timeout",
        "add --tee 1",
        "CHECK_PORT has no",
        "--exit-barrier-timeout has no",
        "--log-line-prefix-template has no",
    ):
        assert told in agent.stderr


def test_the_help_starts_with_ten_options_and_leaves_none_unsorted():
    sections = re.split(r"\n(?=\S)", CliRunner().invoke(run, ["--help"]).output)[1:]
    flags = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", section, re.MULTILINE) for section in sections]
    assert (len(flags[0]), flags[0][0], flags[-1]) == (10, "--nnodes", ["--help"])


def test_auto_counts_gpus_and_else_cpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,0")
    assert devices.count_workers("auto") == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.count_workers("auto") == devices.count_workers("cpu")


def test_on_rocm_hips_variable_outranks_cudas(parse, monkeypatch):
    plan = parse("--virtual-local-rank --nproc 2 train.py", HIP_VISIBLE_DEVICES="5,3", CUDA_VISIBLE_DEVICES="0")
    assert [slot.variables for slot in plan.slots] == [
        {"LOCAL_RANK": "0", "HIP_VISIBLE_DEVICES": gpu, "CUDA_VISIBLE_DEVICES": gpu} for gpu in "53"
    ]
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,3")
    assert devices.count_workers("gpu") == 2


def test_a_teed_line_may_start_with_its_host(processes):
    options = "--tee=1", "--log-line-prefix-template=${hostname}/${rank}: "
    assert processes.plain_agent(*options, worker=["echo", "hi"]).succeeds() == f"{socket.gethostname()}/0: hi\n"


def test_the_printed_completion_completes_a_flag(processes):
    script = f'''PATH={BIN}:$PATH; eval "$(rdzv run --print-completion bash)"
        COMP_WORDS=(rdzv run --hang-t) COMP_CWORD=2 ; _rdzv_completion rdzv; echo "${{COMPREPLY[@]}}"'''
    assert processes.start("bash", "-c", script).succeeds() == "--hang-timeout\n"


def test_another_device_is_counted_by_pytorch_in_a_process_of_its_own(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("print('a banner')\nclass xpu: device_count = lambda: 6")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert devices.count_workers("xpu") == 6


def test_run_path_outranks_no_python_and_the_scripts_flags_are_its_own(processes):
    (processes.folder / "main").write_text("import sys; print(__name__, sys.argv)")
    agent = processes.start(BIN / "rdzv", "run", "--run_path", "--no_python", "main", "--tee", "-m", "--", "x")
    assert agent.succeeds() == "__main__ ['main', '--tee', '-m', '--', 'x']\n"


@pytest.mark.parametrize("flags", [(), ("--job=job",), ("--standalone",)])
def test_dollars_are_read_as_torchrun_reads_them_on_any_line(parse, flags):
    assert parse(f"{' '.join(flags)} echo '$$' '$local_rank' '$HOME'").slots[0].command == ["echo", "$", "0", "$HOME"]


def test_a_listed_signal_stops_the_agent_and_its_workers(processes):
    worker = python(
        "import signal, time; signal.signal(10, lambda *_: exit(print('saved'))); print('up'); time.sleep(99)"
    )
    agent = processes.plain_agent("--signals-to-handle", "sigterm, usr1", worker=worker)
    agent.expect("up")
    agent.signal(signal.SIGUSR1)
    assert (agent.wait(), agent.stdout) == (128 + signal.SIGUSR1, "up\nsaved\n")


def test_tee_and_the_filter_work_with_our_own_flags(processes):
    options = ("--job", "job", "--nproc-per-node", 2, "--log-dir", "logs", "--tee", 1, "--local-ranks-filter", 1)
    agent = processes.agent(*options, worker="echo out $RANK; echo err $RANK >&2")
    assert (agent.succeeds(), re.findall(".*err .*", agent.stderr)) == ("[1] out 1\n", ["[1] err 1"])
    files = {path.parts[-2:]: path.read_text() for path in processes.folder.glob("logs/job_*/attempt_0/*/*")}
    assert files == {(f"{rank}", "stdout.log"): f"out {rank}\n" for rank in (0, 1)}


def test_a_start_has_one_summary_whose_command_works_and_each_line_has_a_time(processes):
    agent = processes.plain_agent(
        "--tee", 3, "--nproc-per-node", 2, worker="echo $RANK; sleep 99", env={"TMPDIR": processes.folder}
    )
    summary = r"starting ranks 0-1 of 2 on \S+ \(node rank 0 of 1\); logs in (\S+); to look: rdzv (.*)\n"
    folder, command = agent.expect(summary, "stderr").groups()
    assert re.fullmatch(r"rdzv: \d{4}-\d\d-\d\d \d\d:\d\d:\d\d generation 1 of job 'local': .*\n", agent.raw_stderr)
    assert "running" in processes.start(BIN / "rdzv", *shlex.split(command)).succeeds()
    agent.expect(r"^\[default1\]:1")
    assert (processes.folder / folder / "attempt_0/1/stdout.log").read_text() == "1\n"


@pytest.mark.long
def test_each_attempt_has_its_folder_and_the_cause_goes_to_the_agents_error_file(processes):
    worker = python("""
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: 1 / 0)()
    """)
    options = ("--rdzv-id", "../id", "-r", 2, "--log-dir", "logs", "--max-restarts", 1)
    assert processes.agent(*options, worker=worker, env={"TORCHELASTIC_ERROR_FILE": "agent.json"}).wait() == 1
    [folder] = (processes.folder / "logs").iterdir()
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*/*.*"))
    assert "ZeroDivisionError" in (folder / "record.txt").read_text()
    assert files == [f"attempt_{attempt}/0/{name}" for attempt in (0, 1) for name in ("error.json", "stderr.log")]
    assert "ZeroDivisionError" in json.loads((processes.folder / "agent.json").read_text())["message"]["message"]
