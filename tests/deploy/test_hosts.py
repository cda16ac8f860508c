"""The systemd unit, the Slurm script and the image's command."""

import json
import os
import re
import shlex
import signal
from string import Template

import psutil
import pytest

from tests.deploy.manifests import DEPLOY
from tests.support.network import SUBNET, bridged_hosts, inside
from tests.support.processes import BIN, python
from tests.support.programs import need
from tests.support.slurm import start_slurm
from tests.support.stepping import STEPPER
from tests.support.waiting import wait_until

UNIT = DEPLOY / "systemd/rdzv-server.service"
WORKER = python("""
    import os, rdzv
    with rdzv.join() as group:
        print(group.job, group.all_gather(group.rank), os.environ["RDZV_ENDPOINT"])
""")


def installed_unit():
    """With the paths that it would have if this checkout were the installation."""
    return UNIT.read_text().replace("/opt/rdzv/bin", str(BIN)).replace("/etc/rdzv", str(UNIT.parent))


def serves_another_host(processes, command, env=None):
    need("curl")
    with bridged_hosts(1) as (hub, (host,)):
        server = processes.start(*inside(hub), *command, env=env)
        server.expect("^listening on")
        client = {"RDZV_ENDPOINT": f"{SUBNET}.1:29400", "RDZV_TOKEN": "secret", "RDZV_JOB": "job"}
        processes.start(*inside(host), BIN / "rdzv", "run", "true", env=client).succeeds()
        processes.start(*inside(host), "curl", "--fail", "--noproxy", "*", f"{SUBNET}.1:29401/readyz").succeeds()
        server.signal(signal.SIGTERM)
        return server.wait() == 0 and (processes.folder / "state/state.db").exists()


def test_systemd_finds_nothing_wrong_with_the_unit(processes, tmp_path):
    need("systemd-analyze")
    (tmp_path / UNIT.name).write_text(installed_unit())
    verify = processes.start("systemd-analyze", "verify", tmp_path / UNIT.name)
    verify.succeeds()
    assert "rdzv" not in verify.stderr  # an unknown key is only a warning


def test_the_units_command_serves(processes, tmp_path):
    (tmp_path / "token").write_text("secret\n")
    line = re.search(r"^ExecStart=(.*)", installed_unit().replace("\\\n", " "), re.MULTILINE)[1]
    folders = {"CREDENTIALS_DIRECTORY": tmp_path, "STATE_DIRECTORY": tmp_path / "state"}
    assert serves_another_host(processes, [Template(word).substitute(folders) for word in shlex.split(line)])


def test_the_images_command_serves(processes, tmp_path):
    line = re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    program, *arguments = json.loads(line.replace("/state", "state"))
    assert serves_another_host(processes, [BIN / program, *arguments], {"RDZV_TOKEN": "secret"})


@pytest.mark.long
def test_the_slurm_script(processes, monkeypatch, tmp_path):
    start_slurm(processes, monkeypatch, nodes=2)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")

    def submit(number, *arguments, **variables):
        processes.start("sbatch", "--nodes", 2, DEPLOY / "slurm/train.sbatch", *arguments, env=variables).succeeds()

        def exit_code():
            described = processes.start("scontrol", "show", "job", number).succeeds()
            return re.search(r"JobState=(?:COMPLETED|FAILED).*?ExitCode=(\d+)", described, re.DOTALL)

        return int(wait_until(exit_code)[1]), (tmp_path / f"slurm-{number}.out").read_text()

    code, output = submit(1, "--", *WORKER)
    assert code == 0, output
    assert "for those with RDZV_TOKEN" in output
    port = int(re.search(r"^slurm-1.0 \[0, 1\] 127.0.0.1:(\d+)$", output, re.MULTILINE)[1])
    wait_until(lambda: not [c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port])

    shared = processes.server()
    code, output = submit(2, "--max-restarts", 0, "--", "false", RDZV_ENDPOINT=shared.endpoint)
    assert code == 1, output
    assert "slurm-2.0" in shared.stderr


@pytest.mark.long
def test_the_slurm_script_requeues_a_job_that_was_told_to_stop_and_not_one_that_cannot_work(processes, monkeypatch):
    start_slurm(processes, monkeypatch, nodes=2)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")

    def submit(*command):
        processes.start("sbatch", "--nodes", 2, DEPLOY / "slurm/train.sbatch", "--", *command).succeeds()

    def shows(number, pattern):
        return re.search(pattern, processes.start("scontrol", "show", "job", number).succeeds(), re.DOTALL)

    submit("sh", "-c", "exit 42")
    wait_until(lambda: shows(1, "JobState=FAILED.*Restarts=0.*ExitCode=42:"))

    submit(*STEPPER)
    output = processes.folder / "slurm-2.out"
    wait_until(lambda: output.exists() and output.read_text().count("began at step") == 2)
    processes.start("scancel", "--signal=URG", 2).succeeds()
    wait_until(lambda: shows(2, "JobState=PENDING.*Restarts=1"))
    first, second = re.findall(r"saved step (\d+)", output.read_text())
    assert first == second


@pytest.mark.long
def test_the_slurm_script_does_not_requeue_a_job_that_finished_without_a_node_that_was_stopped(processes, monkeypatch):
    start_slurm(processes, monkeypatch, nodes=2)
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    stops_its_agent = python("""
        import os, time, psutil
        if os.environ["WORLD_SIZE"] == "2":
            os.environ["RANK"] == "1" and psutil.Process().parent().parent().terminate()
            time.sleep(600)
    """)
    script = DEPLOY / "slurm/train.sbatch"
    processes.start("sbatch", "--nodes", 2, script, "--", *stops_its_agent, env={"MIN_NODES": 1}).succeeds()
    wait_until(lambda: "JobState=COMPLETED" in processes.start("scontrol", "show", "job", 1).succeeds())
    assert "left: its agent got SIGTERM" in (processes.folder / "slurm-1.out").read_text()
