"""What a large job goes through, as scripts for the light driver or for hosts in memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from loadtest.server_process import ServerProcess
from loadtest.side_by_side import native_scripts
from loadtest.side_by_side.driver import Script
from loadtest.side_by_side.native_scripts import PING, WELCOME
from rdzv.protocol.framing import encode_request, reply_frame, request_frame

_TTL_SECONDS = 600.0  # The heartbeats have a phase of their own.


class Hosts(Protocol):
    @property
    def kept(self) -> list[bytes]: ...
    def run(self, scripts: Iterable[Script], first_host: int = 0) -> None: ...
    def kill(self, count: int) -> None: ...


class Phase(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory_bytes: int  # how much the server grew


Phases = dict[str, Phase]
Story = Callable[[Hosts, ServerProcess], Phases]


def measure(server: ServerProcess, work: Callable[[], object]) -> Phase:
    memory, cpu, began_at = server.memory_bytes(), server.cpu_seconds(), time.monotonic()
    work()
    return Phase(time.monotonic() - began_at, server.cpu_seconds() - cpu, server.memory_bytes() - memory)


def life(count: int) -> Story:
    """The job starts and passes a barrier. Half of its hosts die at once, and the rest rejoin and close."""
    joins, dead = _joins(count), count // 2
    barrier = [[native_scripts.call(2, "barrier", "default", [])]] * count
    hear_of_failure = request_frame(2, 0, encode_request("cancel")), 1  # It gets no reply, so the event ends the step.
    rejoins: list[Script] = [
        [hear_of_failure, (native_scripts.join(count, rank, 3, count - dead), 1)]
        for rank in native_scripts.ranks_of(count)[dead:]
    ]
    close = [[(request_frame(4, 0, encode_request("close", [2])), reply_frame(4, "ok"))]] * (count - dead)

    def story(hosts: Hosts, server: ServerProcess) -> Phases:
        def fail_and_recover() -> None:
            hosts.kill(dead)
            hosts.run(rejoins, first_host=dead)
            hosts.run(close, first_host=dead)

        phases = {"Start": measure(server, lambda: hosts.run(joins))}
        assignments = hosts.kept
        phases["Barrier"] = measure(server, lambda: hosts.run(barrier))
        phases["A heartbeat"] = measure(server, lambda: hosts.run([[PING]] * count))
        phases["Mass failure"] = measure(server, fail_and_recover)
        native_scripts.check_assignments(assignments)
        return phases

    return story


def stored_start(count: int) -> Story:
    joins = _joins(count)
    return lambda hosts, server: {"Start with `--state-dir`": measure(server, lambda: hosts.run(joins))}


def returns(count: int) -> Sequence[Script]:
    """After `stored_start` and a restart, each host resumes its session, and all pass a barrier."""
    barrier = native_scripts.call(2, "barrier", "default", [])
    welcome = WELCOME + reply_frame(0, "waiting", (1, 0))
    ranks = native_scripts.ranks_of(count)
    return [[*native_scripts.greet(rank, _TTL_SECONDS, b"", welcome, attempt=2), barrier] for rank in ranks]


def _joins(count: int) -> list[Script]:
    return native_scripts.joins(count, _TTL_SECONDS, min_size=count - count // 2)
