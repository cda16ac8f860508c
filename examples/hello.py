"""The smallest worker. Start `rdzv-server`, then run `python examples/hello.py 4` in four terminals."""

import os
import sys

import rdzv

size = int(sys.argv[1]) if len(sys.argv) > 1 else 1

with rdzv.join("hello", size=size) as group:
    config = group.broadcast({"lr": 0.1, "chosen_by": os.getpid()} if group.rank == 0 else None)
    group.barrier("config-read", timeout=30)
    pids = group.all_gather(os.getpid())
    sys.stdout.write(f"rank {group.rank} of {group.size}: config {config}, peers {pids}\n")
