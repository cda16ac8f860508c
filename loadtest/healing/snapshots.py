"""The benchmark of snapshots: for how long `save` blocks, and how much memory the agents hold.

Two agents on loopback have one worker each, which is this file as a script.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import rdzv
from loadtest.figures import Figures, at_most, spread, table
from loadtest.healing.cluster import SEATS, running_cluster
from rdzv.blocking.link import Link
from rdzv.session.options import session_options
from rendezvous.operations import get_summary

_LAYERS, _WARM_UPS = 100, 2  # Each of the first two snapshots takes a slot.
_RESULT = r"result (.*)"


def benchmark(runs: int, state_bytes: int = 10**9) -> Figures:

    with running_cluster([], (__file__, runs, state_bytes)) as cluster:
        results = [json.loads(match[1]) for _, match in cluster.wait_for(_RESULT, SEATS)]
        held = max(_slot_bytes(cluster.processes[f"node{index}"].pid) for index in range(SEATS))
    times = {name: [seconds for each in results for seconds in each["times"][name]] for name in results[0]["times"]}
    save, copy, dcp, _ = map(median, times.values())
    size = results[0]["bytes"]
    rows = [
        *((f"{name}, s", spread(each, 3)) for name, each in times.items()),
        ("An agent's slots, GB", f"{held / 1e9:.3f}"),
    ]
    return table((f"{size / 1e9:.3f} GB for each rank", "Result"), rows), {
        **at_most("the time of save over a plain copy's", save / copy, 1.3),
        **at_most("the time of save over that of dcp.save", save / dcp, 1 / 5),
        **at_most("a host's memory over its state, to two decimals,", round(held / size, 2), 4),
    }


def _slot_bytes(pid: int) -> int:
    total = 0
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            total += 512 * each.stat().st_blocks * ("rdzv-snapshot" in os.readlink(each))
    return total


def _wait_until_safe(job: str, step: int) -> None:
    with closing(Link(session_options(job, None, None, None, 30)._replace(is_operator=True))) as link:
        while not (safe := link.call(get_summary(), None)["snapshots"]) or safe["safe_from_lost_host"] != step:
            time.sleep(0.02)


def _work(group: rdzv.Group, runs: int, state_bytes: int) -> None:
    """Both ranks do each thing at the same time, with nothing else running."""
    import torch
    from torch.distributed.checkpoint.state_dict_saver import save

    from rdzv.handoff.torch import Snapshots

    model = torch.nn.ParameterList(torch.randn(state_bytes // (12 * _LAYERS)) for _ in range(_LAYERS))
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model.parameters():
        weight.grad = weight.detach()
    optimizer.step()
    tensors = [*model.state_dict().values(), *(each for state in optimizer.state.values() for each in state.values())]
    targets = [each.clone() for each in tensors]
    snapshots = Snapshots(group, every=1, model=model, optimizer=optimizer)
    snapshots.restore()
    print(f"rank {group.rank} (pid {os.getpid()}) has done step 0", flush=True)

    def copy() -> None:
        for target, source in zip(targets, tensors, strict=True):
            target.copy_(source)

    def to_tmpfs() -> float:
        with TemporaryDirectory(dir="/dev/shm") as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            return timed(partial(save, state, checkpoint_id=folder, no_dist=True))

    def timed(work: Callable[[], object]) -> float:
        group.barrier()
        began_at = time.perf_counter()
        work()
        return time.perf_counter() - began_at

    rows = []
    for step in range(_WARM_UPS + runs):
        blocked, safe = timed(partial(snapshots.save, step)), timed(partial(_wait_until_safe, group.job, step))
        rows.append((blocked, timed(copy), to_tmpfs(), safe))
    names = "`save` blocks", "A plain copy", "`dcp.save` to tmpfs", "Then until it is safe from a lost host"
    times = dict(zip(names, zip(*rows[_WARM_UPS:], strict=True), strict=True))
    print("result", json.dumps({"times": times, "bytes": sum(each.nbytes for each in tensors)}), flush=True)
    time.sleep(600)  # for the look at the agents


if __name__ == "__main__":
    with rdzv.join() as its_group:
        _work(its_group, *map(int, sys.argv[2:]))
