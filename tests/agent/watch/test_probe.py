"""The probe as a guest in the worker's Python."""

import glob
import os
import subprocess
import sys

import pytest

from tests.support.processes import python

OTHER_PYTHONS = glob.glob("/usr/bin/python3") + sorted(
    glob.glob(os.path.expanduser("~/.pyenv/versions/3.*/bin/python"))
)


def test_a_python_that_prints_at_its_start_does_not_confuse_the_agent(processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('welcome to the cluster')")
    assert "[0] fine" in processes.agent(worker="echo fine", env={"PYTHONPATH": tmp_path}).succeeds()


def test_the_users_own_sitecustomize_is_the_one_that_the_program_sees(processes, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("CLUSTER = 'ours'")
    worker = python("import sitecustomize, sys; print(sitecustomize.CLUSTER, sys.path); 1 / 0")
    plain = processes.start(*worker, env={"PYTHONPATH": site})
    agent = processes.agent("--max-restarts", 0, worker=worker, env={"PYTHONPATH": site})
    assert (agent.wait(), plain.wait(), agent.stdout) == (1, 1, f"[0] {plain.stdout}")
    assert "exited with code 1: ZeroDivisionError" in agent.stderr


def test_a_fault_in_the_users_sitecustomize_still_shows(processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")
    agent = processes.agent(worker=f"PYTHONPATH=$PYTHONPATH:{tmp_path} {sys.executable} -c pass")
    agent.succeeds()
    assert "No module named 'absent'" in agent.stderr


@pytest.mark.parametrize(
    "interpreter", [pytest.param(path, marks=[pytest.mark.long] * bool(i)) for i, path in enumerate(OTHER_PYTHONS)]
)
def test_it_works_in_a_python_without_rdzv(processes, tmp_path, interpreter):
    assert subprocess.run([interpreter, "-c", "import rdzv"], capture_output=True, cwd=tmp_path).returncode
    (tmp_path / "train.py").write_text("""if True:
        import os, sys
        generation = os.environ["RDZV_GENERATION"]
        if generation == "1":
            raise ValueError("real")
        if generation == "2":
            sys.exit("no data")
        try:
            sys.exit("handled")
        except SystemExit:
            pass
        raise SystemExit(generation == "3")
    """)
    agent = processes.agent(worker=[interpreter, "train.py"])
    agent.succeeds()
    causes = [line.partition("exited with code 1")[2] for line in agent.stderr.splitlines() if " ended: " in line]
    assert (causes, "sitecustomize" in agent.stderr) == ([": ValueError: real", ": no data", ""], False)


def test_no_probe_puts_nothing_into_the_workers(processes, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert processes.agent("--no-probe", worker="env | grep -e ^PYTHONPATH -e ^RDZV_PROBE || true").succeeds() == ""


def test_a_worker_runs_when_the_probe_cannot_write(processes):
    agent = processes.agent(worker=f"RDZV_PROBE_FILE=/dev/full {sys.executable} -c 'print(1)'")
    assert (agent.succeeds(), "[0]" in agent.stderr) == ("[0] 1\n", False)


@pytest.mark.parametrize(("line", "code"), [("PYTHONPATH=$PYTHONPATH:/opt/more", 0), ("", 1)])
def test_a_script_that_extends_an_unset_pythonpath_still_gets_the_working_directory(processes, monkeypatch, line, code):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (processes.folder / "tools").mkdir()
    (processes.folder / "tools/train.py").write_text("import model")
    (processes.folder / "model.py").touch()
    script = f"{line} {sys.executable} tools/train.py"
    assert [processes.start("sh", "-c", script).wait(), processes.agent("--max-restarts=0", worker=script).wait()] == [
        code
    ] * 2


def test_sys_exit_still_serves_as_a_class_attribute_and_in_a_pickle(processes):
    source = "import pickle, sys; type('App', (), {'exit': pickle.loads(pickle.dumps(sys.exit))})().exit(0)"
    processes.agent("--max-restarts=0", worker=[sys.executable, "-c", source]).succeeds()


@pytest.mark.parametrize("line", ["PYTHONPATH=/opt/more", "PYTHONPATH=${PYTHONPATH:-src}", "unset PYTHONPATH;"])
def test_it_survives_a_script_that_sets_pythonpath(processes, line):
    agent = processes.plain_agent(worker=f"{line} {sys.executable} -c '1 / 0'")
    assert (agent.wait(), "a Python command ended with ZeroDivisionError" in agent.stderr) == (1, True)


@pytest.mark.parametrize("value", [None, "", "src"])
@pytest.mark.parametrize("option", ["-u", "-E"])
def test_a_python_worker_sees_the_pythonpath_that_the_agent_had(processes, monkeypatch, value, option):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    worker = [sys.executable, option, "-c", "import os; print(repr(os.environ.get('PYTHONPATH')))"]
    env = {} if value is None else {"PYTHONPATH": value}
    assert processes.plain_agent(worker=worker, env=env).succeeds() == f"{value!r}\n"


def test_the_agent_says_when_a_script_runs_a_python_that_has_no_probe(processes):
    agent = processes.plain_agent("--hang-warning=2", worker=f"{sys.executable} -I -c 'input()'; exit")
    agent.expect(r"rank 0 \(pid \d+\) runs \S+ without the probe, so its hangs are not seen", "stderr")
