"""The benchmark of stored state: its cost in a large job's start, and the time to recover from a killed server."""

from __future__ import annotations

import asyncio
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import rdzv.aio
from loadtest import etcd
from loadtest.figures import Figures, spread, table
from loadtest.hosts import CheckFailed
from loadtest.processes import processes, report_of
from loadtest.run import prepare_for, run_on_new_loop
from loadtest.server_process import ServerProcess, server_process

_HOSTS = 4000
_RATIO_TARGET, _RESTART_TARGET, _FAILOVER_TARGET = 1.3, 3.0, 6.0


def benchmark(runs: int) -> Figures:
    if not shutil.which("etcd"):
        raise SystemExit("this benchmark needs etcd on PATH, such as Debian's etcd-server")
    prepare_for(_HOSTS)
    cases: dict[str, Callable[[], float]] = {
        "Start-up in memory": partial(_start_up, _memory),
        "Start-up with `--state-dir`": partial(_start_up, _folder),
        "Start-up with `--etcd`": partial(_start_up, _etcd),
        "From `kill -9` and a restart until all are served": _restart,
        "From `kill -9` of the leader until all are served": _failover,
    }
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(runs):
        for name, measure in cases.items():
            samples[name].append(measure())
    in_memory, in_folder, _, restart, failover = map(median, samples.values())
    ratio = in_folder / in_memory
    return table((f"{_HOSTS} hosts", "Seconds"), [(name, spread(each)) for name, each in samples.items()]), {
        f"--state-dir takes at most {_RATIO_TARGET:g} of the time in memory ({ratio:.2f})": ratio <= _RATIO_TARGET,
        f"all are back within {_RESTART_TARGET:g} s of a restart": restart <= _RESTART_TARGET,
        f"all are back within {_FAILOVER_TARGET:g} s of a leader's death": failover <= _FAILOVER_TARGET,
    }


@contextmanager
def _memory() -> Iterator[list[str]]:
    yield []


@contextmanager
def _folder() -> Iterator[list[str]]:
    with TemporaryDirectory(dir=".") as folder:  # the system's temporary folder may be in memory
        yield [f"--state-dir={folder}"]


@contextmanager
def _etcd() -> Iterator[list[str]]:
    with TemporaryDirectory(dir=".") as folder:
        commands = etcd.cluster_commands(Path(folder))
        with processes(*commands.values(), variables=etcd.VARIABLES):
            yield [f"--etcd={','.join(commands)}"]


@contextmanager
def _active_server(flags: list[str]) -> Iterator[ServerProcess]:
    with server_process(flags) as server:
        with rdzv.Store("ready", endpoint=server.endpoint, timeout=60) as store:
            store.keys()
        yield server


def _start_up(storage: Callable[[], AbstractContextManager[list[str]]]) -> float:
    with storage() as flags, _active_server(flags) as server:
        return report_of(_HOSTS, f"--endpoint={server.endpoint}")["seconds"]


def _restart() -> float:
    with _folder() as flags, _active_server(flags) as server, ExitStack() as stack:

        def restart() -> None:
            server.kill()
            stack.enter_context(server_process([*flags, f"--port={server.port}"]))

        return run_on_new_loop(_time_to_come_back(server.endpoint, restart))


def _failover() -> float:
    with _etcd() as flags, _active_server(flags) as leader, server_process(flags) as standby:
        return run_on_new_loop(_time_to_come_back(f"{leader.endpoint},{standby.endpoint}", leader.kill))


async def _time_to_come_back(endpoint: str, fault: Callable[[], None]) -> float:
    join = partial(rdzv.aio.join, "job", size=_HOSTS, endpoint=endpoint, timeout=60)
    groups = await asyncio.gather(*(join(host=f"node{index}") for index in range(_HOSTS)))
    await groups[0].store.set("key", b"kept")
    began = time.perf_counter()
    await asyncio.to_thread(fault)
    values = await asyncio.gather(*(group.store.get("key") for group in groups))
    seconds = time.perf_counter() - began
    if set(values) != {b"kept"}:
        raise CheckFailed("a value was lost")
    await asyncio.gather(*(group.close() for group in groups))
    return seconds
