"""The recipes of docs/frameworks.md: the examples as they are, with two workers."""

import json
import re
import shlex

import pytest

from rdzv.host import free_port
from tests.backends import with_faults
from tests.support.manual import shown
from tests.support.processes import BIN, ROOT

pytestmark = pytest.mark.timeout(600)

PATIENCE = 400  # Each start imports a framework, which takes 10 s on an idle core.
PLACE = ("--no_python", "sh", "-c", 'echo "$TORCHELASTIC_RUN_ID: rank $RANK of $WORLD_SIZE"')
# As under torchrun, a print and its newline are two writes, so another rank's text may follow at once.
CHECKPOINT = r"None|checkpoint-\d+|epoch-\d+|latest\.ckpt"
DOCUMENTED = {
    "hf_trainer.py": shown("frameworks.md", "examples/hf_trainer.py"),
    "lightning_trainer.py": shown("frameworks.md", "examples/lightning_trainer.py"),
    "hf_accelerate.py": shown("frameworks.md", "examples/hf_trainer.py").replacing({"hf_trainer": "hf_accelerate"}),
}


@pytest.fixture(autouse=True)
def no_hub_and_no_saved_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def rdzv_run(processes, *script):
    return [processes.start(BIN / "rdzv", "run", "--max-restarts=3", "--nproc-per-node", 2, "--log-dir=logs", *script)]


def accelerate(processes, *arguments, **env):
    flags = ("--multi_gpu", "--num_processes", 2, "--max_restarts", 3, "--rdzv_backend", "rdzv")
    return processes.start(BIN / "accelerate", "launch", *flags, *arguments, env={"RDZV_JOB": "job"} | env)


def two_machines(processes, *arguments):
    return [accelerate(processes, "--num_machines", 2, "--machine_rank", rank, *arguments) for rank in range(2)]


def accelerate_with_no_server(processes, *script):
    """Here both machines have the address. If the second served first, Accelerate would find its port taken."""
    shared = ("--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), "--rdzv_conf", "serve=1", *script)
    first = accelerate(processes, "--num_machines", 2, "--machine_rank", 0, *shared)
    first.expect("runs the job's server", "stderr", PATIENCE)
    return [first, accelerate(processes, "--num_machines", 2, "--machine_rank", 1, *shared)]


def output(launchers):
    return "".join(launcher.succeeds(PATIENCE) for launcher in launchers)


def results(text):
    return re.findall(r"step \d+: the weights sum to -?\d+\.\d{6}", text)


@pytest.mark.parametrize(
    ("example", "launch", "checkpoints", "cut"),
    [
        ("hf_trainer.py", rdzv_run, ["checkpoint-10", "checkpoint-20"], "checkpoint-30/optimizer.pt"),
        ("lightning_trainer.py", rdzv_run, ["latest.ckpt", "latest.ckpt"], "latest.ckpt.new"),
        ("hf_accelerate.py", accelerate_with_no_server, ["epoch-1", "epoch-2"], "epoch-3/optimizer.bin"),
    ],
    ids=["Trainer", "Lightning", "Accelerate"],
)
def test_kills_in_a_step_and_in_a_save_change_no_result(processes, tmp_path, example, launch, checkpoints, cut):
    """Of 40 steps, every tenth is saved. Worker 1 dies after step 15, and worker 0 in the third save."""
    script = ROOT / "examples" / example
    undisturbed = DOCUMENTED[example].replacing({f"examples/{example} out": f"{script} undisturbed"})
    expected = results(output([undisturbed.start(processes)]))
    assert len(expected) == 2
    assert expected[0].startswith("step 40:")

    text = output(launch(processes, with_faults.__file__, script, "out"))
    assert (tmp_path / "cut").read_text() == f"out/{cut}"
    assert results(text) == expected
    for rank in range(2):
        assert re.findall(rf"rank {rank} starts from \S*?({CHECKPOINT})", text) == ["None", *checkpoints]
        assert (tmp_path / f"steps-{rank}").read_text() == "20"
    if launch is rdzv_run:
        record = json.loads(next(tmp_path.glob("logs/*/record.json")).read_text())
        spans = [(each["first_step"], each["last_step"]) for each in reversed(record["generations"])]
        assert (spans, record["steps_redone"]) == ([(1, with_faults.FAULT_STEP), (11, 30), (21, 40)], 15)


def test_accelerate_on_one_machine_runs_the_server_itself(processes):
    script = {"examples/hf_accelerate.py out": f"--main_process_port 0 {shlex.join(PLACE)}"}
    command = shown("frameworks.md", "accelerate launch").replacing(script)
    launcher = command.start(processes, env={"RDZV_ENDPOINT": f"127.0.0.1:{free_port()}"})
    assert sorted(output([launcher]).splitlines()) == [f"demo: rank {rank} of 2" for rank in range(2)]


def test_accelerate_with_no_main_process_ip_meets_at_the_variables_server(server, processes, monkeypatch):
    monkeypatch.setenv("RDZV_LAUNCH_ID", "run-1")
    launchers = two_machines(processes, "--main_process_port", 0, *PLACE)
    assert sorted(output(launchers).splitlines()) == [f"job: rank {rank} of 2" for rank in range(2)]

    late = ("--num_machines", 2, "--machine_rank", 2, "--rdzv_conf", "host=late,join_timeout=5")
    assert output([accelerate(processes, *late, *PLACE)]) == ""  # It takes the outcome, though its flags differ.
