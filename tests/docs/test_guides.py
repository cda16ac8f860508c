"""The README and the guides, followed step by step."""

import json
import re
import signal
import stat
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rdzv.host import free_port
from rendezvous import saved_jobs
from rendezvous.text.hangs import slow_lines
from tests.support.hangs import watch_status
from tests.support.http import get, http_port_of
from tests.support.manual import shown
from tests.support.processes import ROOT
from tests.support.programs import need
from tests.support.waiting import in_background, wait_until


def ranks(*agents):
    return sorted(re.findall(r"rank \d+ of \d+", "".join(agent.succeeds() for agent in agents)))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(shown("README.md", "torchrun --nnodes"), marks=pytest.mark.long, id="torchrun"),
        pytest.param(shown("README.md", "rdzv run --nnodes"), id="rdzv"),
    ],
)
def test_both_launchers_of_the_readme_start_the_same_ranks(processes, command):
    changes = {"--nnodes 4": "--nnodes 2", "node 8": "node 1", "head": f"127.0.0.1 --master-port {free_port()}"}
    agents = [command.replacing(changes).start(processes, env={"RANK": rank}) for rank in range(2)]
    assert ranks(*agents) == ["rank 0 of 2", "rank 1 of 2"]


def test_the_readmes_program_runs(server, processes):
    workers = [shown("README.md", "rdzv.join").start(processes) for _ in range(4)]
    assert sorted(worker.succeeds() for worker in workers) == [f"{rank} {{'lr': 0.1}}\n" for rank in range(4)]


@pytest.mark.long
def test_a_launch_on_one_host(processes, tmp_path):
    (tmp_path / "train.py").write_text(shown("launch.md", "all_reduce(workers)").text)
    assert shown("launch.md", "--prefix train.py").run(processes).count("counts 2 workers") == 2


def test_a_launch_on_several_hosts(processes, head):
    command = shown("launch.md", "--serve").replacing({"head": head, "2:8": "2:2"})
    assert ranks(command.start(processes), command.start(processes)) == ["rank 0 of 2", "rank 1 of 2"]


def test_a_failure_and_its_record(processes, tmp_path):
    (tmp_path / "flaky.py").write_text(shown("launch.md", "bad batch").text)
    shown("launch.md", "--log-dir").run(processes)
    assert "ValueError: bad batch" in shown("launch.md", "record.txt").run(processes)


@pytest.mark.long
def test_the_script_that_resumes_redoes_only_the_steps_since_its_checkpoint(processes, tmp_path):
    crash = """    optimizer.step()
    if dist.get_rank() == 0:
        print(step)
        assert (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) != (55, "0")
"""
    script = shown("launch.md", "latest.pt").replacing({"    optimizer.step()\n": crash})
    (tmp_path / "resumes.py").write_text(script.text)
    steps = shown("launch.md", "resumes.py").run(processes).split()
    assert list(map(int, steps)) == [*range(56), *range(50, 100)]


def test_watching_a_job(processes, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os; print('loading' + '\\nloss 2.31' * (os.environ['RANK'] == '0')); input()"
    )
    agent = processes.plain_agent("--job=bert-7", "--nproc-per-node=2", "--prefix", worker=["train.py"])
    agent.expect("loss")
    agent.expect("(?s)loading.*loading")
    wait_until(saved_jobs.entries)
    shown("watching.md", "rdzv status").run(processes)
    shown("watching.md", "rdzv status bert").run(processes)
    shown("watching.md", "rdzv logs").run(processes)
    shown("watching.md", "rdzv page").start(processes, env={"BROWSER": "true"}).expect("^http://127.0.0.1.*bert")


def test_telling_a_webhook(processes, tmp_path):
    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    need("curl")
    (tmp_path / "train.py").write_text("raise ValueError('a \"bad\" batch')")
    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        posts, answering = [], in_background(chat.handle_request)
        variables = {"WEBHOOK": f"http://127.0.0.1:{chat.server_port}/", "no_proxy": "127.0.0.1"}
        assert shown("watching.md", "curl").start(processes, env=variables).wait() == 1
        answering.result(10)
    assert [(each["event"], 'a "bad" batch' in each["text"]) for each in posts] == [("job_failed", True)]


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
def test_finding_a_hang(processes, tmp_path, monkeypatch, head):
    monkeypatch.setenv("RDZV_ENDPOINT", head)
    (tmp_path / "stuck.py").write_text(shown("hangs.md", "def load_batch").text)
    launch = shown("hangs.md", "--hang-warning").replacing({"127.0.0.1": head, "warning 5": "warning 1"})
    agent = launch.start(processes)
    agent.expect("seems hung.* in load_batch", "stderr")
    launch.check_output(agent.raw_stderr)
    watch_status(lambda job: job["hang"] and "collective 6" in job["hang"]["text"], "demo")
    shown("hangs.md", "rdzv status").run(processes)
    shown("hangs.md", "rdzv stacks").run(processes)


@pytest.mark.long
def test_restarting_on_a_hang(processes, tmp_path):
    """The last test has PyTorch. Here rdzv's own barrier takes its place, which saves six imports."""
    without_torch = {
        "import torch\nimport torch.distributed as dist": "import rdzv\n",
        "dist.get_rank()": "group.rank",
        "torch.ones(8)": "'step'",
        'dist.init_process_group("gloo")': "group = rdzv.join()",
        "dist.all_reduce": "group.barrier",
        "dist.destroy_process_group": "group.close",
    }
    (tmp_path / "stuck.py").write_text(shown("hangs.md", "def load_batch").replacing(without_torch).text)
    shown("hangs.md", "--hang-timeout").replacing({"timeout 10": "timeout 3"}).run(processes)


def test_the_table_of_stragglers():
    """Finding a real straggler takes many samples. tests/gpu/test_hangs.py makes one."""
    straggler = {"rank": 2, "host": "node1", "share": 0.81, "seconds": 97, "of_seconds": 120}
    assert list(slow_lines([straggler])) == shown("hangs.md", "slow:").text.splitlines()


@pytest.mark.long
def test_surviving_a_bad_host(processes, tmp_path, monkeypatch, head):
    def runs_on(generation):
        def hosts(job):
            is_there = (job["state"], job["generation"]) == ("running", generation)
            return is_there and [each["host"] for each in job["generations"][0]["hosts"]]

        return watch_status(hosts, "demo")

    monkeypatch.setenv("RDZV_ENDPOINT", head)
    (tmp_path / "fragile.py").write_text(shown("bad-hosts.md", "ECC error").text)
    shown("bad-hosts.md", "rdzv-server").start(processes).expect("^listening on")
    agents = [shown("bad-hosts.md", "--host node0").start(processes)]
    agents.append(shown("bad-hosts.md", "--host node1").start(processes))
    assert runs_on(1) == ["node0", "node1"]
    agents.append(shown("bad-hosts.md", "--host node2").start(processes))
    watch_status(lambda job: job["spares"], "demo")

    shown("bad-hosts.md", "touch").run(processes)
    assert runs_on(3) == ["node0", "node2"]
    watch_status(lambda job: job["unseated"] == "b", "demo")
    shown("bad-hosts.md", "rdzv status").run(processes)

    shown("bad-hosts.md", "rm node1").run(processes)
    shown("bad-hosts.md", "rdzv uncordon").run(processes)
    shown("bad-hosts.md", "rdzv cordon").run(processes)
    assert runs_on(4) == ["node0", "node1"]
    shown("bad-hosts.md", "rdzv restart").run(processes)
    assert runs_on(5) == ["node0", "node1"]
    assert watch_status(lambda job: job["restarts"], "demo") == 2
    shown("bad-hosts.md", "rdzv abort").run(processes)
    assert [agent.wait() for agent in agents] == [1, 1, 1]


def test_checking_a_host(processes):
    with_no_gpus = {"examples": ROOT / "examples", "8 /scratch 50": "0 . 0"}
    assert shown("bad-hosts.md", "--check").replacing(with_no_gpus).run(processes) == "rank 0 of 1\n"


def test_going_to_production(processes, tmp_path, head):
    need("openssl")
    shown("production.md", "openssl rand").run(processes)
    serve = shown("production.md", "rdzv-server").replacing({"0.0.0.0": "127.0.0.1", "29401": 0})
    server = serve.start(processes)
    assert get(http_port_of(server), "/").status == 200
    serve.check_output(server.stderr)

    shown("production.md", "rdzv token").run(processes)
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("secret", "bert.token")] == [0o600] * 2
    shown("production.md", "rdzv doctor").replacing({"head": head}).run(processes)

    (tmp_path / "train.py").write_text("print('training', flush=True); input(); raise SystemExit(42)")
    agent = shown("production.md", "rdzv run").replacing({"head": head, "--nnodes 16": "--nnodes 1"}).start(processes)
    wait_until(lambda: any(each.read_text() for each in tmp_path.glob("logs/bert_*/attempt_0/0/stdout.log")))
    shown("production.md", "rdzv status").replacing({"head": head}).run(processes)
    agent.tell()
    assert agent.wait() == 42
    server.signal(signal.SIGTERM)
    assert (server.wait(), (tmp_path / "state/state.db").exists()) == (0, True)
