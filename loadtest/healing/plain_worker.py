"""examples/resilient_ddp.py for a launcher that has no snapshots and no planned stops."""

from __future__ import annotations

import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

# Under torchrun only this ends a hang. It must also cover the differences between the workers' starts.
GLOO_SECONDS = 15

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    example = import_module("resilient_ddp")
    dist.init_process_group("gloo", timeout=timedelta(seconds=GLOO_SECONDS))
    example.train(lambda **_: SimpleNamespace(restore=lambda: None, save=lambda step: None), lambda step: False)
    dist.destroy_process_group()
