"""Both sides of a stall, with Trainer and Lightning: slow work is none, and a disk that has died is one."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from loadtest.figures import Figures, table
from loadtest.hangs.watching import agent_command, status_of
from loadtest.server_process import server_process
from rendezvous.operations import get_overview

KINDS = {"trainer": "Trainer", "lightning": "Lightning"}
_SECONDS_A_RUN, _TIMEOUT_SECONDS = 60, 5
_PIECE_BYTES = 4096  # each second, from the network and to the disk
_PATIENCE_SECONDS = 600


class Soak(NamedTuple):
    seconds: float  # that it ran as a healthy job
    step: int | None
    alarms: int
    where: str  # the line that was reported once its disk had died
    delay: float  # from then until the job had ended


def benchmark(runs: int) -> Figures:
    with server_process() as server:
        soaks = {kind: soak(server.endpoint, kind, runs * _SECONDS_A_RUN, "inductor") for kind in KINDS}
    rows = [(KINDS[kind], f"{each.seconds:.0f}", str(each.alarms), f"{each.delay:.1f}") for kind, each in soaks.items()]
    titles = f"--hang-timeout {_TIMEOUT_SECONDS}", "Healthy for, s", "False alarms", "Ended after its disk died, s"
    return table(titles, rows), {
        "no healthy job is called stalled": not any(each.alarms for each in soaks.values()),
        "each dead disk is found at its line": all(each.where.endswith(" in main") for each in soaks.values()),
    }


def soak(endpoint: str, kind: str, seconds: int, compiler: str) -> Soak:
    """The network and the disk are played here, so that the worker's own processes show nothing of them."""
    with TemporaryDirectory() as folder, _slow_download(seconds) as url:
        os.mkfifo(checkpoint := Path(folder, "checkpoint"))
        disk = os.open(checkpoint, os.O_RDONLY | os.O_NONBLOCK)
        worker = sys.executable, str(Path(__file__).with_name("quiet_job.py")), kind, url, str(seconds), compiler
        job, command = agent_command(endpoint, f"--hang-timeout={_TIMEOUT_SECONDS}", "--stop-timeout=1", *worker)
        variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "HF_HUB_OFFLINE": "1"}
        began_at = time.monotonic()
        agent = subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)
        try:
            pieces_left, give_up_at = seconds, began_at + 4 * seconds + _PATIENCE_SECONDS
            while pieces_left and agent.poll() is None and time.monotonic() < give_up_at:
                time.sleep(1)
                with suppress(BlockingIOError):
                    pieces_left -= bool(os.read(disk, _PIECE_BYTES))
            died_at, alarms = time.monotonic(), int(pieces_left > 0)
            agent.wait(_PATIENCE_SECONDS)
        finally:
            agent.kill()
            os.close(disk)
        status = status_of(endpoint, job, get_overview)
        hang = status["generations"][0]["hang"]
        where = hang["waiting"][0]["where"] if hang and hang["verdict"] == "stalled" else None
        return Soak(died_at - began_at, status["step"], alarms, where or "", time.monotonic() - died_at)


@contextmanager
def _slow_download(seconds: int) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.end_headers()
            for _ in range(seconds):
                self.wfile.write(bytes(_PIECE_BYTES))
                time.sleep(1)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/weights"
        finally:
            server.shutdown()
