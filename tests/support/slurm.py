"""A Slurm cluster whose nodes are all this machine."""

import os
import socket
import subprocess

import pytest

from rdzv.host import free_port
from tests.support.programs import need
from tests.support.waiting import wait_until

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
TopologyPlugin=topology/tree
{nodes}
PartitionName=all Nodes=ALL Default=YES OverSubscribe=YES
"""


def start_slurm(processes, monkeypatch, nodes=1):
    need("munged", "slurmctld", "slurmd", "srun")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    folder = processes.folder
    host, ports = socket.gethostname().partition(".")[0], set()
    while len(ports) <= nodes:
        ports.add(free_port())
    ports = list(ports)
    names = [f"node{index}" for index in range(1, nodes + 1)]
    lines = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=4"
        for name, port in zip(names, ports[1:], strict=True)
    ]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, ports=ports, folder=folder, nodes="\n".join(lines)))
    (folder / "topology.conf").write_text(f"SwitchName=leaf Nodes={','.join(names)}\nSwitchName=spine Switches=leaf\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    processes.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists)
    processes.start("slurmctld", "-D")
    for name in names:
        processes.start("slurmd", "-D", "-N", name)
    wait_until(lambda: subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n")
