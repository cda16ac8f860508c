"""The worker processes of one host in one generation."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import rdzv.aio
from rdzv.handoff import open_mpi
from rendezvous.agent import keeper
from rendezvous.agent.console import STDERR, STDOUT, Console
from rendezvous.agent.environment import worker_variables
from rendezvous.agent.failures import Failure, last_lines_of, recorded_exception
from rendezvous.agent.log_files import LogFile, LogFolders
from rendezvous.agent.output import PrefixedLines, Sink, Stream
from rendezvous.agent.pmi import PmiConnections
from rendezvous.agent.relay import Relay

_DRAIN_SECONDS = 1.0
_KILL_AGAIN_SECONDS = 0.03


@dataclass(frozen=True)
class Program:
    """What to run in each slot."""

    command: Sequence[str]
    environment: dict[str, str]
    stop_timeout: float
    logs: LogFolders | None = None
    relay: bool = False  # whether the workers' TCPStore is a relay, or hosted by worker 0
    mpi: bool = False  # whether each worker gets a PMI connection


class Workers:
    """`on_exit` is called for each worker that ends of itself: with the failure, or with None for a clean exit."""

    def __init__(
        self, program: Program, console: Console, group: rdzv.aio.Group, on_exit: Callable[[Failure | None], None]
    ) -> None:
        self._program = program
        self._group = group
        self._console = console
        self._on_exit = on_exit
        self._ranks = group.worker_ranks
        self._error_files = [Path(gettempdir(), f"rdzv-{os.urandom(12).hex()}.json") for _ in self._ranks]
        self._streams: list[Stream] = []  # each slot's stdout, then its stderr
        self._relay: Relay | None = None
        self._pmi = PmiConnections(group, self._exited) if program.mpi else None
        self._given_away: list[int] = []  # the workers' ends of pipes and sockets
        self._to_keeper: asyncio.StreamWriter | None = None
        self._watching: asyncio.Task[None] | None = None
        self._successes = 0
        self._stopping = False

    async def start(self) -> None:
        try:
            await self._start()
        except OSError as error:
            self._on_exit(Failure("raised", f"the workers could not be started: {error}"))
        finally:
            for descriptor in self._given_away:
                os.close(descriptor)

    def forward(self, number: signal.Signals) -> None:
        self._tell("forward", number)

    def kill(self) -> None:
        self._tell("stop", signal.SIGKILL, 0)

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Returns when no process that any worker started is left."""
        if not self._stopping:
            self._stopping = True
            self._tell("stop", number, self._program.stop_timeout)
        if self._watching is not None:
            await asyncio.shield(self._watching)
        if self._to_keeper is not None:
            self._to_keeper.close()
        if self._relay is not None:
            await self._relay.stop(drain=self._successes == len(self._ranks))
        if self._pmi is not None:
            self._pmi.close()
        for error_file in self._error_files:
            with suppress(OSError):
                error_file.unlink()
        for stream in self._streams:
            stream.finish()
        if self._streams:  # for the order of lines only: what is slower still comes out later
            await asyncio.wait([asyncio.wrap_future(each.drained) for each in self._streams], timeout=_DRAIN_SECONDS)

    async def _start(self) -> None:
        log_folder = self._program.logs and await asyncio.to_thread(self._program.logs.choose, self._group)
        if self._program.relay:
            relay = Relay(self._group, self._console.say)
            await relay.start()
            self._relay = relay
        relay_port = self._relay.port if self._relay else None
        workers = []
        for slot, rank in enumerate(self._ranks):
            variables = worker_variables(self._group, slot, relay_port)
            variables["TORCHELASTIC_ERROR_FILE"] = str(self._error_files[slot])
            descriptors = [
                self._open_stdin(),
                *(self._open_stream(rank, each, log_folder) for each in (STDOUT, STDERR)),
            ]
            if self._pmi is not None:
                descriptors.append(self._give_away(self._pmi.open(rank)))
                variables |= self._pmi.variables(rank, descriptors[-1])
            workers.append((variables, *descriptors))

        keeper.adopt_orphans()  # in case the keeper is the one that is killed
        ours, theirs = socket.socketpair()
        with theirs:
            from_keeper, self._to_keeper = await asyncio.open_connection(sock=ours)
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                keeper.__file__,
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                pass_fds=self._given_away,
                start_new_session=True,
            )
        self._tell("start", self._program.command, self._program.environment, workers)
        self._watching = asyncio.create_task(self._watch(process, from_keeper))

    def _open_stdin(self) -> int:
        """Several workers would each get a random part of a pipe or a file. A person types for the one that asks."""
        is_shared = sys.stdin is not None and (self._group.world_size == 1 or sys.stdin.isatty())
        return self._give_away(os.dup(sys.stdin.fileno()) if is_shared else os.open(os.devnull, os.O_RDONLY))

    def _open_stream(self, rank: int, descriptor: int, log_folder: Path | None) -> int:
        sink: Sink = PrefixedLines(self._console, descriptor, rank)
        if log_folder is not None:
            name = f"rank-{rank}.{'stdout' if descriptor == STDOUT else 'stderr'}"
            sink = LogFile(log_folder / name, self._console, sink)
        self._streams.append(Stream(self._console, sink))
        return self._give_away(self._streams[-1].writer)

    def _give_away(self, descriptor: int) -> int:
        self._given_away.append(descriptor)
        return descriptor

    def _tell(self, *message: object) -> None:
        if self._to_keeper is not None and not self._to_keeper.is_closing():
            self._to_keeper.write(json.dumps(message).encode() + b"\n")

    async def _watch(self, process: asyncio.subprocess.Process, from_keeper: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            async for line in from_keeper:
                self._hear(json.loads(line))
        if code := await process.wait():
            await _kill_orphans()
            self._exited(Failure("died", f"the workers' keeper (pid {process.pid}) ended with code {code}"))

    def _hear(self, message: list[Any]) -> None:
        match message:
            case ["exited", slot, _, 0]:
                if self._pmi is not None and not self._stopping:
                    self._pmi.worker_succeeded(self._ranks[slot])
                self._successes += 1
                self._exited(None)
            case ["exited", slot, pid, code]:
                stderr = self._streams[2 * slot + 1].tail().decode(errors="replace")
                last_lines = last_lines_of(stderr)
                recorded = recorded_exception(self._error_files[slot])
                if self._pmi is not None and open_mpi.has_refused(stderr):
                    self._exited(Failure("raised", open_mpi.NEEDS_MPIRUN, final=True))
                else:
                    self._exited(Failure.of_exit(f"worker {self._ranks[slot]} (pid {pid})", code, last_lines, recorded))
            case ["unstartable", slot, reason]:
                self._exited(Failure("raised", f"worker {self._ranks[slot]} could not be started: {reason}"))
            case ["killing", pids]:
                self._console.say(f"killing what is still running, and waiting for it: pid {', '.join(map(str, pids))}")

    def _exited(self, failure: Failure | None) -> None:
        if not self._stopping:
            self._on_exit(failure)


async def _kill_orphans() -> None:
    with suppress(ChildProcessError):
        while True:
            keeper.signal_descendants(signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            await asyncio.sleep(_KILL_AGAIN_SECONDS)
