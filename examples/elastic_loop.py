"""Elastic training with no launcher. Start `rdzv-server`, run `python examples/elastic_loop.py CHECKPOINT` three or
four times at once, and kill one."""

import sys
from pathlib import Path

from elastic_ddp import train_from_checkpoint

import rdzv
from rdzv.handoff.torch import init_process_group

with rdzv.join("elastic-loop", size=(2, 4)) as group:
    for retries_left in reversed(range(5)):
        try:
            init_process_group(group, "gloo")  # replaces the last one
            weights = train_from_checkpoint(Path(sys.argv[1]))
            group.close()
            break
        except (rdzv.GroupFailed, RuntimeError):  # gloo may notice a death first
            if not retries_left:
                raise
            group = group.rejoin()
            print(group.history()[-1])

print("weights", weights)
