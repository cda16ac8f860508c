"""One run of a large job on a fresh server, with a small job beside it."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydantic import SecretStr

from loadtest.million import phases
from loadtest.million.memory_hosts import MemoryHosts, SettingsWithoutDescriptorLimit
from loadtest.million.phases import Hosts, Phase, Phases, Story
from loadtest.run import prepare_for
from loadtest.server_process import ServerProcess, server_process
from loadtest.side_by_side.driver import Driver
from loadtest.side_by_side.native_scripts import TOKEN
from loadtest.side_by_side.small_job import small_job
from rendezvous.server.daemon import collect_garbage_rarely
from rendezvous.server.server import Server
from rendezvous.server.system import new_event_loop


class Result(NamedTuple):
    cpu_microseconds: float  # for each member
    kilobytes: float  # for each member
    longest_wait_milliseconds: float


class Started(NamedTuple):
    hosts: Hosts
    server: ServerProcess
    start: Phase  # of the server itself
    call: Callable[[Callable[[], object]], object]  # runs a function that waits for the server


Testbed = Callable[[int, Path | None], AbstractContextManager[Started]]


@contextmanager
def over_sockets(count: int, state_dir: Path | None) -> Iterator[Started]:
    prepare_for(count)
    began_at = time.monotonic()
    with server_process([f"--state-dir={state_dir}"] if state_dir else [], TOKEN) as server:
        start = Phase(began_at, time.monotonic(), server.cpu_seconds(), server.memory_bytes())
        with Driver(server.port, count) as driver:
            yield Started(driver, server, start, lambda work: work())


@contextmanager
def in_memory(count: int, state_dir: Path | None) -> Iterator[Started]:
    loop = new_event_loop()
    server = Server(SettingsWithoutDescriptorLimit(port=0, token=SecretStr(TOKEN), state_dir=state_dir))
    hosts = MemoryHosts(loop, server, count)
    collect_garbage_rarely()
    start = phases.measure(ServerProcess(os.getpid(), ":0"), lambda: loop.run_until_complete(server.start()))
    process = ServerProcess(os.getpid(), server.endpoint)
    yield Started(hosts, process, start, lambda work: loop.run_until_complete(asyncio.to_thread(work)))


def run(testbed: Testbed, count: int) -> dict[str, Result]:
    """Each part has a process of its own, so that none finds memory that another has freed.

    The costs are of a run without the small job, whose barriers would count as the large one's.
    """
    with TemporaryDirectory() as folder, get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results: dict[str, Result] = {}
        state = Path(folder, "state")
        for story, state_dirs in ((phases.life, (None, None)), (phases.stored_start, (state, Path(folder, "other")))):
            costs = pool.apply(_costs, (testbed, count, story, state_dirs[0]))
            waits = pool.apply(_longest_waits, (testbed, count, story, state_dirs[1]))
            results |= {name: _result(costs[name], count, waits[name]) for name in costs}
        empty = pool.apply(_start_server, (testbed, Path(folder, "empty")))
        return results | pool.apply(_restore, (testbed, count, state, empty))


def _costs(testbed: Testbed, count: int, make: Callable[[int], Story], state_dir: Path | None) -> Phases:
    story = make(count)
    with testbed(count, state_dir) as started:
        return story(started.hosts, started.server)


def _longest_waits(
    testbed: Testbed, count: int, make: Callable[[int], Story], state_dir: Path | None
) -> dict[str, float]:
    story = make(count)
    with testbed(count, state_dir) as (hosts, server, _, call), small_job(server.endpoint, call) as waits:
        told = story(hosts, server)
    return {name: max(waits(each.began_at, each.ended_at)) for name, each in told.items()}


def _start_server(testbed: Testbed, state_dir: Path) -> Phase:
    with testbed(0, state_dir) as started:
        return started.start


def _restore(testbed: Testbed, count: int, state_dir: Path, empty: Phase) -> dict[str, Result]:
    """A server answers nobody until it has restored all. What a start with no state takes is left out."""
    returns = phases.returns(count)
    with testbed(count, state_dir) as (hosts, server, start, _):
        back = phases.measure(server, lambda: hosts.run(returns))
    cpu = start.cpu_seconds + back.cpu_seconds - empty.cpu_seconds
    memory = start.memory_bytes + back.memory_bytes - empty.memory_bytes
    wait = start.ended_at - start.began_at - (empty.ended_at - empty.began_at)
    return {"Restore": _result(Phase(0, 0, cpu, memory), count, wait)}


def _result(phase: Phase, count: int, wait_seconds: float) -> Result:
    return Result(1e6 * phase.cpu_seconds / count, phase.memory_bytes / 1000 / count, 1000 * wait_seconds)
