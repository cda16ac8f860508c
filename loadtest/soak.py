"""`python -m loadtest.soak`: one large job fails again and again, and the server must not grow."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from statistics import median
from typing import NamedTuple

import click

import rdzv
import rdzv.aio
from loadtest.figures import Figures, at_most, report, table
from loadtest.hosts import CheckFailed
from loadtest.processes import processes
from loadtest.run import prepare_for, run_on_new_loop
from loadtest.server_process import ServerProcess, server_process

_TOKEN = os.urandom(16).hex()
_TIMEOUT_SECONDS = 120
_PARTS = 5
_GROWTH_MAX = 1.05
_SMALL_JOB_SIZE = 4

# Rank 0 is a process of its own. These are the ways to end it, each with the failure kind that others must see.
_FAULTS = {signal.SIGKILL: "died", signal.SIGSTOP: "died", signal.SIGINT: "raised", signal.SIGTERM: "left"}
_VICTIM = """
import signal, sys, time, rdzv
signal.signal(signal.SIGINT, signal.default_int_handler)
with rdzv.join("job", size=int(sys.argv[1]), endpoint=sys.argv[2], host="a", ttl=2) as group:
    signal.signal(signal.SIGTERM, lambda *_: group.leave())
    group.broadcast(bytes(10_000))
    group.barrier()
    time.sleep(600)
"""


class Sample(NamedTuple):
    memory_bytes: int
    descriptors: int


@click.command()
@click.option("--hosts", type=click.IntRange(min=2), default=4000, show_default=True)
@click.option("--minutes", type=click.FloatRange(min=0), default=15, show_default=True)
@click.argument("server_options", nargs=-1)
def main(hosts: int, minutes: float, server_options: tuple[str, ...]) -> None:
    """Exit with 1 if memory or descriptors grow, or a member is told anything wrong. The server's options follow --."""
    try:
        prepare_for(hosts + _SMALL_JOB_SIZE)
        with server_process(server_options, _TOKEN) as server:
            samples = run_on_new_loop(_soak(server, hosts, 60 * minutes))
    except (rdzv.Error, CheckFailed, ChildProcessError) as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if report(figures_of(samples)) else 1)


def figures_of(samples: Sequence[Sample]) -> Figures:
    """The first part is left out of the verdict, since the server is still filling its histories."""
    parts = [samples[len(samples) * n // _PARTS : len(samples) * (n + 1) // _PARTS] for n in range(_PARTS)]
    megabytes = [median(sample.memory_bytes for sample in part) / 1e6 for part in parts]
    descriptors = [median(sample.descriptors for sample in part) for part in parts]
    rows = [
        ("Failures", *(str(len(part)) for part in parts)),
        ("Server memory, MB", *(f"{each:.1f}" for each in megabytes)),
        ("Server descriptors", *(f"{each:.0f}" for each in descriptors)),
    ]
    return table(("Fifth of the soak", *map(str, range(1, _PARTS + 1))), rows), {
        **at_most("the last memory over the second", megabytes[-1] / megabytes[1], _GROWTH_MAX),
        **at_most("the growth in descriptors", descriptors[-1] - descriptors[1], 0),
    }


async def _soak(server: ServerProcess, hosts: int, seconds: float) -> list[Sample]:
    join = partial(rdzv.aio.join, endpoint=server.endpoint, token=_TOKEN, timeout=_TIMEOUT_SECONDS)
    start_victim = partial(
        processes, [sys.executable, "-c", _VICTIM, str(hosts), server.endpoint], variables={"RDZV_TOKEN": _TOKEN}
    )
    ends_at, ends, samples = time.monotonic() + seconds, cycle(_FAULTS), list[Sample]()
    groups: list[rdzv.aio.Group] = []
    while time.monotonic() < ends_at or len(samples) < _PARTS:
        with start_victim() as (victim,):
            groups = await asyncio.gather(
                *(group.rejoin() for group in groups)
                if groups
                else (join("job", size=hosts, host=f"node{rank}") for rank in range(1, hosts))
            )
            await asyncio.gather(*(_work(group, rank) for rank, group in enumerate(groups, 1)))
            samples.append(Sample(server.memory_bytes(), server.descriptors()))
            small = await asyncio.gather(
                *(join(f"small-{len(samples)}", size=_SMALL_JOB_SIZE) for _ in range(_SMALL_JOB_SIZE))
            )
            await asyncio.gather(*(group.close() for group in small))
            await _fail(victim, next(ends), groups)
        click.echo(f"{len(samples)} failures, {samples[-1].memory_bytes / 1e6:.1f} MB", err=True)
    await asyncio.gather(*(group.leave() for group in groups))
    return samples


async def _work(group: rdzv.aio.Group, rank: int) -> None:
    if group.rank != rank:
        raise CheckFailed(f"rank {rank} became {group.rank} in generation {group.generation}")
    await group.broadcast(None)
    await group.store.set(f"key of {rank}", "value")
    await group.barrier()


async def _fail(victim: subprocess.Popen[str], end: signal.Signals, groups: Sequence[rdzv.aio.Group]) -> None:
    waits = asyncio.gather(*(group.barrier("never") for group in groups), return_exceptions=True)
    victim.send_signal(end)
    for told in await waits:
        if not isinstance(told, rdzv.GroupFailed) or (told.rank, told.kind) != (0, _FAULTS[end]):
            raise CheckFailed(f"after {end.name} to rank 0, a member was told: {told!r}")


if __name__ == "__main__":
    main(prog_name="python -m loadtest.soak")
