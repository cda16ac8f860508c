"""Hangs under the sidecar and under the torchrun backend."""

import os
import sys

import pytest

from tests.support import hangs
from tests.support.hangs import WORKER, hang, place, release, suspects
from tests.support.pods import Pod
from tests.support.versions import torchrun_command

pytestmark = [pytest.mark.long, pytest.mark.needs_torch("_dump_fr_trace_json")]


def test_the_sidecar_sees_the_workers_of_a_torchrun_in_the_main_container(server, processes):
    os.mkfifo(processes.folder / "release")
    pods = [Pod(processes, index, "--nnodes=2", "--nproc-per-node=2", "--hang-warning=1") for index in range(2)]
    command = [*torchrun_command(), WORKER, "gloo", "init", "gil"]
    mains = [pod.start_main(command, GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0") for pod in pods]
    for where in (place("held", "hold"), place("with the GIL", "gil")):
        hang(lambda found, where=where: suspects(found) == [(2, "node8", where)])
        release(processes)
    assert [main.wait() for main in mains] == [0, 0]
    assert "the job seems hung" in pods[0].sidecar.stderr


def torchruns(server, processes, conf, restarts, **env):
    os.mkfifo(processes.folder / "release")
    backend = ("--rdzv-backend=rdzv", f"--rdzv-endpoint={server.endpoint}", "--rdzv-id=job")
    sizes = ("--nnodes=2", "--nproc-per-node=2", f"--max-restarts={restarts}")
    worker = ("--no-python", sys.executable, WORKER, "gloo", "asleep")
    return [
        processes.start(*torchrun_command(), *backend, *sizes, f"--rdzv-conf=host=node{n},{conf}", *worker, env=env)
        for n in range(2)
    ]


@pytest.mark.parametrize(("conf", "env"), [("hang_timeout=15", {}), ("hang_warning=60", {"BACKEND_TIMEOUT": 6})])
@pytest.mark.cases(long=["env1"])
def test_torchrun_restarts_with_the_suspect_as_the_cause(server, processes, conf, env):
    agents = torchruns(server, processes, conf, 1, HANGS_ONCE=1, **env)
    assert [agent.wait(hangs.PATIENCE) for agent in agents] == [0, 0]
    hung = hangs.status()["generations"][-1]
    assert (hung["cause"]["kind"], suspects(hung["hang"])) == ("hung", [(2, "node1", place("held", "hold"))])
    assert "it hung: rank 2 on node1" in agents[0].stderr


def test_under_torchrun_a_hang_spends_a_restart(server, processes):
    agents = torchruns(server, processes, "hang_timeout=15", 0)
    assert [agent.wait(hangs.PATIENCE) for agent in agents] == [1, 1]
    assert hangs.status()["outcome"]["reason"].startswith("it hung: ")
    assert "no restarts left (--max-restarts is 0" in agents[0].stderr
