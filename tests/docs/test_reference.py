"""The snippets of the reference pages. Tests elsewhere run those that need their fixtures, such as an API server."""

import ast
import asyncio
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

import rdzv
import rendezvous
from rendezvous.core.sessions.access import session_id
from tests.support.certificates import Certificates
from tests.support.etcd import PROGRAMS, Etcd
from tests.support.hangs import watch_status
from tests.support.manual import shown
from tests.support.pods import WRAPPER_NEEDS, Pod
from tests.support.processes import ROOT
from tests.support.programs import need
from tests.support.slurm import start_slurm
from tests.support.versions import torchrun_command
from tests.support.waiting import in_background, join_all, on_each, parked, wait_until
from tests.support.wire import Wire, frame


def test_torchruns_flags(processes, tmp_path, head):
    assert shown("torchrun.md", "--standalone").run(processes) == "rank 0 of 1\n"
    (tmp_path / "package").mkdir()
    shutil.move(tmp_path / "train.py", tmp_path / "package")
    command = shown("torchrun.md", "c10d").replacing({"head": head, "2:8": "2:2"})
    agents = [command.start(processes, env={"TMPDIR": tmp_path}) for _ in range(2)]
    assert sorted(agent.succeeds() for agent in agents) == [f"[default0]:rank {rank} of 2\n" for rank in range(2)]


@pytest.mark.long
def test_the_torchrun_backend(server, processes):
    changes = {"torchrun": " ".join(map(str, torchrun_command())), "head:29400": server.endpoint, "2:8": 1}
    assert shown("pytorch.md", "--rdzv-backend=rdzv").replacing(changes).run(processes) == "rank 0 of 1\n"
    assert watch_status(lambda job: job["state"], "bert") == "finished"


@pytest.mark.long
def test_the_init_method(server, processes):
    program = shown("pytorch.md", "rdzv://").replacing({"head:29400": server.endpoint, "world_size=4": "world_size=1"})
    assert processes.python(f"{program.text}print(dist.get_world_size())").succeeds() == "1\n"
    assert watch_status(lambda job: job["state"], "bert") == "finished"


@pytest.mark.long
def test_the_tcpstore_port(processes, head):
    server = shown("tcpstore.md", "rdzv-server").replacing({"29500": 0}).start(processes)
    address = server.expect(r"^TCPStore protocol on \S+:(\d+)\n")[1]
    program = shown("tcpstore.md", "TCPStore(").replacing({"localhost": "127.0.0.1", "29500": address})
    processes.python(f"import torch\n{program.text}store.add('count', 7)").succeeds()
    with rdzv.Store("tcpstore", endpoint=head) as store:
        assert store.get("/count") == b"7"


@pytest.mark.long
def test_the_loop_with_should_stop_saves_at_one_step(server, processes, tmp_path):
    opening = """import time
first_step, steps = 0, 10**6
def train_one_step(): group.barrier(); print("step", step); time.sleep(0.01)
def save_checkpoint(step): print("saved", step)
model, publish = "published", print
"""
    (tmp_path / "train.py").write_text(opening + shown("recovery.md", "group.should_stop").text)
    agent = processes.agent("--job=job", "--nproc-per-node=2", worker=["train.py"])
    agent.expect("step 2")
    agent.process.terminate()
    assert agent.wait() == 143
    first, second = re.findall(r"saved (\d+)", agent.stdout)
    assert (first, "published" in agent.stdout) == (second, False)


async def test_the_asyncio_program(server, capsys):

    exec(shown("api.md", "rdzv.aio").text, scope := {})
    await asyncio.gather(*(scope["main"]() for _ in range(4)))
    assert capsys.readouterr().out == "[0, 1, 2, 3]\n" * 4


def test_the_message_of_a_timeout(server):
    def join(rank):
        return rdzv.join("job", size=4, rank=rank, host=f"node{rank}")

    groups = on_each(range(4), join)
    waits = [in_background(groups[1].store.get, "vocabulary"), in_background(groups[2].barrier, "data-ready")]
    wait_until(lambda: parked(server) == len(waits))
    with pytest.raises(rdzv.Timeout) as raised:
        groups[0].barrier("data-ready", timeout=0.05)
    shown("api.md", "timed out").check_output(str(raised.value))
    on_each(groups, rdzv.Group.leave)


def test_the_message_of_a_failure(server):
    groups = on_each(range(2), lambda rank: rdzv.join("bert-7", size=2, name=f"trainer-{rank}", host=f"node{rank}"))
    groups[1].abort("loss is NaN")
    with pytest.raises(rdzv.GroupFailed) as raised:
        groups[0].barrier()
    shown("failures.md", "loss is NaN").check_output(str(raised.value))
    on_each(groups, rdzv.Group.leave)


@pytest.mark.long
def test_the_status_of_a_stuck_job(server, processes):
    shown("operating.md", "stuck_job.py").replacing({"examples": ROOT / "examples", " &": ""}).start(processes)

    def is_stuck(job):
        return job["spares"] == 6 and job["key_waits"] and [each["arrived"] for each in job["barriers"]] == [3997]

    watch_status(is_stuck, "bert-7")
    shown("operating.md", "rdzv status").run(processes)


def test_a_key_from_the_shell(server, processes):
    with rdzv.Store("bert-7") as store:
        shown("operating.md", "rdzv kv set").run(processes)
        assert store.get("lr") == b"0.1"


@pytest.mark.long
def test_the_commands_for_slurm(processes, monkeypatch, tmp_path):
    start_slurm(processes, monkeypatch, nodes=2)
    with_a_gpu = {"rdzv run": "env CUDA_VISIBLE_DEVICES=0 rdzv run"}
    output = shown("launch.md", "srun").replacing(with_a_gpu).run(processes)
    assert sorted(output.splitlines()) == [f"rank {rank} of 2" for rank in range(2)]

    changes = {"16 --gpus-per-node 8": 2, "deploy/": f"{ROOT}/deploy/", "node gpu": "node 1"}
    shown("deploy.md", "sbatch").replacing(changes).run(processes)
    wait_until(lambda: "JobState=COMPLETED" in processes.start("scontrol", "show", "job", 2).succeeds(), pause=0.2)
    assert "rank 1 of 2" in (tmp_path / "slurm-2.out").read_text()

    (tmp_path / "data.tar").touch()
    changes = {"srun": "srun --nodes 2", "/local": "copy-$SLURM_PROCID", "./train": "echo copy-*"}
    staging = shown("operating.md", "rdzv barrier").replacing(changes)
    assert staging.run(processes, env={"RDZV_ENDPOINT": processes.server().endpoint}) == "copy-0 copy-1\n" * 2


def test_the_embedded_server_example_runs(processes):
    assert shown("server.md", "rendezvous.serve").start(processes).wait() == 0


def test_the_settings_file(processes, tmp_path):
    (tmp_path / "server.toml").write_text(shown("server.md", "max-job-bytes").text)
    (tmp_path / "secret").write_text("s3cret")
    server = processes.server("--config", tmp_path / "server.toml", cwd="/")
    with pytest.raises(rdzv.AuthError):
        rdzv.join("job", size=1, endpoint=server.endpoint)
    join_all(1, endpoint=server.endpoint, token="s3cret")[0].close()


def test_a_self_signed_certificate(processes, tmp_path, port):
    need("openssl")
    (tmp_path / "secret").write_text("s3cret")
    shown("security.md", "openssl req").replacing({"DNS:head": "IP:127.0.0.1"}).run(processes)
    shown("security.md", "rdzv-server").replacing({"::": "127.0.0.1"}).start(processes).expect("^listening on")
    report = shown("security.md", "rdzv doctor").replacing({"head": f"127.0.0.1:{port}"}).run(processes)
    assert re.search(r"^ok +TLS +(?!not in use)\S", report, re.MULTILINE)


@pytest.mark.long
def test_a_server_on_etcd_with_its_own_user_and_a_backup(processes, monkeypatch, tmp_path, head):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(PROGRAMS['conda-forge']).parent}")
    need("etcdctl", "openssl")
    files = Certificates(tmp_path)
    etcd = Etcd(processes, 1, tls=files, needs_certificate=False)
    etcd.enable_auth()
    as_root = {"ETCDCTL_ENDPOINTS": etcd.urls[0], "ETCDCTL_CACERT": files.ca, "ETCDCTL_USER": "root:root"}
    for command in (
        shown("etcd.md", "role add"),
        shown("etcd.md", "grant-permission"),
        shown("etcd.md", "openssl rand"),
        shown("etcd.md", "user add"),
        shown("etcd.md", "grant-role"),
    ):
        command.run(processes, env=as_root)

    (tmp_path / "secret").write_text("s3cret")
    changes = {"::": "127.0.0.1", "https://e1:2379,https://e2:2379,https://e3:2379": etcd.urls[0]}
    shown("etcd.md", "rdzv-server").replacing(changes).start(processes).expect("INFO active", "stderr")
    with rdzv.Store("job", endpoint=head, token="s3cret") as store:
        store.set("key", "a value to back up")
    shown("reliability.md", "snapshot save").run(processes, env=as_root)
    assert b"a value to back up" in (tmp_path / "rdzv.snapshot").read_bytes()


def test_the_systemd_files_go_where_the_unit_looks(processes, tmp_path):
    need("openssl")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    (units := tmp_path / "etc/systemd/system").mkdir(parents=True)
    for command in (shown("deploy.md", "install -D"), shown("deploy.md", "openssl"), shown("deploy.md", "cp deploy")):
        command.replacing({" /etc/": " etc/"}).run(processes)
    wanted = set(re.findall(r"etc/rdzv/\w+(?:\.\w+)?", (units / "rdzv-server.service").read_text()))
    modes = {path: stat.S_IMODE((tmp_path / path).stat().st_mode) for path in wanted}
    assert modes == {"etc/rdzv/server.toml": 0o644, "etc/rdzv/token": 0o600}


def test_the_scrape_job(processes, tmp_path):
    need("promtool")
    shutil.copy(ROOT / "deploy/prometheus/alerts.yaml", tmp_path)
    (tmp_path / "rdzv-token").touch()
    config = shown("deploy.md", "scrape_configs").replacing({"/etc/prometheus": tmp_path})
    (tmp_path / "prometheus.yaml").write_text(config.text)
    assert "rules found" in processes.start("promtool", "check", "config", "prometheus.yaml").succeeds()


def test_a_barrier_through_the_sidecar(server, processes):
    command = shown("kubernetes.md", "curl").text
    main = Pod(processes, 0, "--nnodes", 1).start_main(command, programs=("curl", *WRAPPER_NEEDS))
    assert '"barrier": "data-ready"' in main.succeeds()


def test_the_whole_session_of_the_protocol():
    secret = session_id(session_id(bytes(16)) + b"1")
    placeholders = {"<16 bytes>": repr(bytes(16)), "nil": "None", "false": "False", "<secret>": repr(secret)}
    with rendezvous.serve(insecure=True) as server, Wire(server.port) as wire:
        for line in shown("protocol.md", '"hello"').replacing(placeholders).text.splitlines():
            message = ast.literal_eval(line[2:])
            if line.startswith("→"):
                wire.socket.sendall(frame(*message))
                continue
            received = wire.read()
            assert received == message
        assert wire.read_to_end() == []


def test_choosing_one_of_several_servers():
    exec(shown("server.md", "zlib.crc32").text, scope := {})
    assert scope["endpoint"] in scope["servers"]


# Each of these blocks quotes an example, so the test that runs the example runs the block's lines.
EXCERPTS = [
    (shown("api.md", "init_process_group"), "ddp.py"),
    (shown("failures.md", "group.rejoin"), "elastic_loop.py"),
    (shown("frameworks.md", "class MarkComplete"), "hf_trainer.py"),
    (shown("frameworks.md", "lightning.Trainer"), "lightning_trainer.py"),
    (shown("backends.md", "mpi.init"), "mpi_allreduce.py"),
    (shown("backends.md", "oneccl.communicator"), "oneccl_allreduce.py"),
    (shown("backends.md", "initialize(group)"), "jax_psum.py"),
    (shown("dask.md", "run_gang"), "dask_xgboost.py"),
    (shown("dask.md", "read_ahead"), "dask_partial_fit.py"),
    (shown("xgboost.md", "communicator"), "xgboost_training.py"),
]


@pytest.mark.parametrize(("excerpt", "example"), EXCERPTS, ids=[example for _, example in EXCERPTS])
def test_an_excerpt_has_the_lines_of_an_example_that_is_run(excerpt, example):
    def code(text):
        return [line for each in text.splitlines() if (line := each.partition("  # ")[0].strip())]

    ast.parse(excerpt.text)
    remaining = iter(code((ROOT / "examples" / example).read_text()))
    assert [line for line in code(excerpt.text) if line not in remaining] == []  # `in` consumes, so order counts.
    others = (path for path in (ROOT / "tests").rglob("test_*.py") if path.parent != Path(__file__).parent)
    assert any(example in path.read_text() for path in others)
