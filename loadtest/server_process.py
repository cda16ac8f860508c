"""A server in a process of its own, and what it costs."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from loadtest.processes import processes, read_line

_STOP_SECONDS = 15
_STOCK_SERVER = """
import socket, time, torch.distributed as dist
from rendezvous.server.system import raise_descriptor_limit
raise_descriptor_limit()
listener = socket.create_server(("127.0.0.1", 0), backlog=65535)
store = dist.TCPStore("127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())
print(store.port, flush=True)
time.sleep(600)
"""


class ServerProcess:
    def __init__(self, pid: int, endpoint: str) -> None:
        self.endpoint = endpoint
        self.port = int(endpoint.rpartition(":")[2])
        self._process = psutil.Process(pid)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def cpu_seconds(self) -> float:
        """Exact to the nanosecond on Linux, and elsewhere to the system's clock tick."""
        with suppress(OSError):
            threads = Path(f"/proc/{self._process.pid}/task").iterdir()
            return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9
        times = self._process.cpu_times()
        return times.user + times.system

    def memory_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def descriptors(self) -> int:
        return self._process.num_fds()

    def peak_memory_bytes(self) -> int | None:
        """The high-water mark of resident memory, where the system keeps one (Linux)."""
        try:
            status = Path(f"/proc/{self._process.pid}/status").read_text()
        except OSError:
            return None
        peak = re.search(r"VmHWM:\s*(\d+) kB", status)
        return int(peak[1]) * 1024 if peak else None


@contextmanager
def stock_server() -> Iterator[ServerProcess]:
    """PyTorch's TCPStore, on loopback."""
    with processes([sys.executable, "-c", _STOCK_SERVER]) as (process,):
        yield ServerProcess(process.pid, f"127.0.0.1:{read_line(process).strip()}")


@contextmanager
def agents_store() -> Iterator[ServerProcess]:
    """The workers' store of a plain `rdzv run`."""
    worker = "echo $MASTER_ADDR:$MASTER_PORT; exec sleep 600"
    with processes([sys.executable, "-m", "rendezvous.cli.main", "run", "sh", "-c", worker]) as (agent,):
        yield ServerProcess(agent.pid, read_line(agent).strip())


@contextmanager
def server_process(
    arguments: Sequence[str] = (), token: str | None = None, tree: Path | None = None
) -> Iterator[ServerProcess]:
    """A server on loopback with default settings, which takes only its token from the environment.

    It runs the code of the checkout at `tree`, if that is given.
    """
    command = [sys.executable, "-m", "rendezvous.cli.server", "--port", "0", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RDZV_SERVER_")}
    if token is not None:
        environment["RDZV_TOKEN"] = token
    if tree is not None:
        environment["PYTHONPATH"] = str(tree / "client")
    with subprocess.Popen(
        command, cwd=tree, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout is not None
        try:
            ready = process.stdout.readline()
            if not ready.startswith("listening on "):
                raise ChildProcessError(f"the server did not start: run {' '.join(command)} to see why")
            yield ServerProcess(process.pid, ready.split()[-1])
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
