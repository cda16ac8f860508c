"""A server and agents on loopback that run examples/resilient_ddp.py, under `rdzv run` or torchrun."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from loadtest.processes import C10D_CONF, C10D_VARIABLES, LOOPBACK_VARIABLES, kill_tree
from rdzv.host import free_port

SEATS = 2
EXAMPLE = Path(__file__).parents[2] / "examples" / "resilient_ddp.py"
PLAIN_WORKER = Path(__file__).with_name("plain_worker.py")
FIRST_STEP = r"rank (\d+) \(pid (\d+)\) has done step (\d+)"

_PATIENCE_SECONDS, _POLL_SECONDS = 180.0, 0.005
_STOCK_SERVER = (
    "import socket, sys, time, torch.distributed as dist; "
    "listener = socket.create_server(('127.0.0.1', int(sys.argv[1]))); "
    "store = dist.TCPStore('127.0.0.1', int(sys.argv[1]), is_master=True, master_listen_fd=listener.detach()); "
    "print('listening on', flush=True); time.sleep(3600)"
)


class Line(NamedTuple):
    at: float
    source: str  # a host, or "server"
    text: str


class Cluster:
    """`rdzv_flags` is None for torchrun. `worker` is the script and its arguments after the checkpoint."""

    def __init__(self, folder: Path, rdzv_flags: Sequence[str] | None, worker: Sequence[object]) -> None:
        self._folder, self._rdzv_flags, self._port = folder, rdzv_flags, free_port()
        self._worker = [str(worker[0]), str(folder / "model.pt"), *map(str, worker[1:])]
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self.lines: list[Line] = []
        self.listeners: list[Callable[[Line], object]] = []

    @property
    def endpoint(self) -> str:
        return f"127.0.0.1:{self._port}"

    def start_server(self) -> None:
        began_at = time.monotonic()
        if self._rdzv_flags is None:
            self._start("server", "-c", _STOCK_SERVER, str(self._port))
        else:
            self._start(
                "server", "-m", "rendezvous.cli.server", f"--port={self._port}", f"--state-dir={self._folder}/state"
            )
        self.wait_for("^listening on", since=began_at)

    def start_agent(self, host: str) -> None:
        flags = f"--nnodes={SEATS}", "--max-restarts=100"
        if self._rdzv_flags is None:
            place = "--rdzv-id=job", f"--rdzv-endpoint={self.endpoint}", "--local-addr=127.0.0.1"
            self._start(
                host, "-m", "torch.distributed.run", *flags, *place, "--rdzv-backend=c10d", C10D_CONF, *self._worker
            )
        else:
            place = "--job=job", f"--endpoint={self.endpoint}", f"--host={host}"
            self._start(host, "-m", "rdzv", "run", "--prefix", *flags, *place, *self._rdzv_flags, *self._worker)

    def found(self, pattern: str, since: float = 0) -> list[tuple[Line, re.Match[str]]]:
        return [(line, match) for line in self.lines if line.at >= since and (match := re.search(pattern, line.text))]

    def wait_for(self, pattern: str, count: int = 1, since: float = 0) -> list[tuple[Line, re.Match[str]]]:
        give_up_at, searched = time.monotonic() + _PATIENCE_SECONDS, -1
        while time.monotonic() < give_up_at:
            if searched != (searched := len(self.lines)) and len(found := self.found(pattern, since)) >= count:
                return found
            time.sleep(_POLL_SECONDS)
        tail = "\n".join(f"{line.source}: {line.text}" for line in self.lines[-30:])
        raise ChildProcessError(f"no {count} lines like {pattern!r} came. The last were:\n{tail}")

    def worker_of(self, rank: int) -> tuple[str, int]:
        """The host and the pid of the latest."""
        return [(line.source, int(match[2])) for line, match in self.found(FIRST_STEP) if int(match[1]) == rank][-1]

    def _start(self, name: str, *arguments: str) -> None:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RDZV_")}
        variables |= LOOPBACK_VARIABLES | (C10D_VARIABLES if self._rdzv_flags is None else {})
        process = self.processes[name] = subprocess.Popen(
            [sys.executable, *arguments], env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=self._read, args=(name, process), daemon=True).start()

    def _read(self, name: str, process: subprocess.Popen[str]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for text in process.stdout:
                if text.startswith("  | "):  # A cause quotes a worker's last lines, which are no news.
                    continue
                self.lines.append(line := Line(time.monotonic(), name, text.rstrip()))
                for listener in self.listeners:
                    listener(line)


@contextmanager
def running_cluster(rdzv_flags: Sequence[str] | None, worker: Sequence[object], spares: int = 0) -> Iterator[Cluster]:
    """The spares come once the job has done a step."""
    with TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), rdzv_flags, worker)
        try:
            cluster.start_server()
            for index in range(SEATS + spares):
                if index == SEATS:
                    cluster.wait_for(FIRST_STEP, SEATS)
                cluster.start_agent(f"node{index}")
            cluster.wait_for(FIRST_STEP, SEATS)
            yield cluster
        finally:
            for process in cluster.processes.values():
                kill_tree(process)
                process.wait()
