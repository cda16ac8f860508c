"""A Slurm cluster of one node."""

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
SlurmdPort={ports[1]}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
TopologyPlugin=topology/tree
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node1 Default=YES
"""


def start_slurm(processes, monkeypatch):
    need("munged", "slurmctld", "slurmd", "srun")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    folder = processes.folder
    host, ports = socket.gethostname().partition(".")[0], (first := free_port(), free_port(first))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, ports=ports, folder=folder))
    (folder / "topology.conf").write_text("SwitchName=leaf Nodes=node1\nSwitchName=spine Switches=leaf\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    processes.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists)
    processes.start("slurmctld", "-D")
    processes.start("slurmd", "-D", "-N", "node1")
    wait_until(lambda: subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n")
