"""One run of a large job on a fresh server."""

from __future__ import annotations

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
from rendezvous.server.daemon import collect_garbage_rarely
from rendezvous.server.server import Server
from rendezvous.server.system import new_event_loop


class Result(NamedTuple):
    cpu_microseconds: float  # for each member
    kilobytes: float  # for each member
    seconds: float


class Started(NamedTuple):
    hosts: Hosts
    server: ServerProcess
    start: Phase  # of the server itself


Testbed = Callable[[int, Path | None], AbstractContextManager[Started]]


@contextmanager
def over_sockets(count: int, state_dir: Path | None) -> Iterator[Started]:
    prepare_for(count)
    began_at = time.monotonic()
    with server_process([f"--state-dir={state_dir}"] if state_dir else [], TOKEN) as server:
        start = Phase(time.monotonic() - began_at, server.cpu_seconds(), server.memory_bytes())
        with Driver(server.port, count) as driver:
            yield Started(driver, server, start)


@contextmanager
def in_memory(count: int, state_dir: Path | None) -> Iterator[Started]:
    loop = new_event_loop()
    server = Server(SettingsWithoutDescriptorLimit(port=0, token=SecretStr(TOKEN), state_dir=state_dir))
    hosts = MemoryHosts(loop, server, count)
    collect_garbage_rarely()
    start = phases.measure(ServerProcess(os.getpid(), ":0"), lambda: loop.run_until_complete(server.start()))
    process = ServerProcess(os.getpid(), server.endpoint)
    yield Started(hosts, process, start)


def run(testbed: Testbed, count: int) -> dict[str, Result]:
    """Each part has a process of its own, so that none finds memory that another has freed."""
    with TemporaryDirectory() as folder, get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        state = Path(folder, "state")
        costs = pool.apply(_costs, (testbed, count, phases.life, None))
        costs |= pool.apply(_costs, (testbed, count, phases.stored_start, state))
        empty = pool.apply(_start_server, (testbed, Path(folder, "empty")))
        costs["Restore"] = pool.apply(_restore, (testbed, count, state, empty))
    return {
        name: Result(1e6 * each.cpu_seconds / count, each.memory_bytes / 1000 / count, each.seconds)
        for name, each in costs.items()
    }


def _costs(testbed: Testbed, count: int, make: Callable[[int], Story], state_dir: Path | None) -> Phases:
    story = make(count)
    with testbed(count, state_dir) as started:
        return story(started.hosts, started.server)


def _start_server(testbed: Testbed, state_dir: Path) -> Phase:
    with testbed(0, state_dir) as started:
        return started.start


def _restore(testbed: Testbed, count: int, state_dir: Path, empty: Phase) -> Phase:
    """Until all hosts are back. What a start with no state takes is left out."""
    returns = phases.returns(count)
    with testbed(count, state_dir) as (hosts, server, start):
        back = phases.measure(server, lambda: hosts.run(returns))
    return Phase._make(map(lambda own, more, idle: own + more - idle, start, back, empty))
