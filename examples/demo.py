"""Start a server, and four real processes that form a group on it."""

import os
import subprocess
import sys
from pathlib import Path

import rendezvous

WORKERS = 4

with rendezvous.serve(token=(token := os.urandom(16).hex())) as server:
    print(f"A server at {server.endpoint}, and {WORKERS} processes that join, broadcast and pass barriers:", flush=True)
    command = [sys.executable, str(Path(__file__).with_name("hello.py")), str(WORKERS)]
    environment = os.environ | {"RDZV_ENDPOINT": server.endpoint, "RDZV_TOKEN": token}
    workers = [subprocess.Popen(command, env=environment) for _ in range(WORKERS)]
    if any([worker.wait() for worker in workers]):  # noqa: C419 (wait for them all)
        sys.exit("A worker failed.")
    print("All left through the exit barrier.\n")
