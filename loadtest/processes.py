"""The processes that a benchmark starts."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

# Everything stays on loopback. PyTorch's store looks up the name of each address, and that must cost it nothing.
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0", "OMP_NUM_THREADS": "1"}
# The best settings known for torchrun's c10d backend.
C10D_CONF = "--rdzv-conf=is_host=0,keep_alive_interval=1,last_call_timeout=10"
C10D_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


@contextmanager
def processes(
    *commands: list[str], variables: Mapping[str, str] | None = None
) -> Iterator[list[subprocess.Popen[str]]]:
    environment = {**os.environ, **LOOPBACK_VARIABLES, **(variables or {})}
    started = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        for command in commands
    ]
    try:
        yield started
    finally:
        for process in started:
            kill_tree(process)
            process.communicate()


def kill_tree(process: subprocess.Popen[str]) -> None:
    """Kill a process and all its descendants, as when a machine is lost."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        root.suspend()
        for each in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()


def report_of(hosts: int, *options: str) -> dict[str, float]:
    """Of the load test, in a fresh process."""
    command = [sys.executable, "-m", "loadtest", f"--hosts={hosts}", "--barriers=0", "--json", "--quiet", *options]
    return dict(json.loads(subprocess.check_output(command)))


def read_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    if not (line := process.stdout.readline()):
        raise ChildProcessError(f"this exited too early: {process.args!r}")
    return str(line)
