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
from rendezvous.agent.bridges.pmi import PmiConnections
from rendezvous.agent.bridges.relay import Relay
from rendezvous.agent.diagnosis import lost_store
from rendezvous.agent.diagnosis.failures import Failure
from rendezvous.agent.environment import probe_variables, worker_variables
from rendezvous.agent.process import supervisor
from rendezvous.agent.process.console import STDERR, STDOUT, Console
from rendezvous.agent.process.log_files import LogFile, LogFolders
from rendezvous.agent.process.output import PrefixedLines, Sink, Stream
from rendezvous.agent.process.probe.reader import ProbeReader
from rendezvous.agent.process.termination import Termination

_DRAIN_SECONDS = 1.0
_KILL_AGAIN_SECONDS = 0.03


@dataclass(frozen=True)
class Program:
    """What to run in each slot."""

    command: Sequence[str]
    environment: dict[str, str]
    stop_timeout: float
    linger_timeout: float
    logs: LogFolders | None = None
    relay: bool = False  # whether the workers' TCPStore is a relay, or hosted by worker 0
    mpi: bool = False  # whether each worker gets a PMI connection
    probe: bool = True


class _Worker:
    """What the agent keeps of one slot."""

    stderr: Stream

    def __init__(self, rank: int) -> None:
        stem = Path(gettempdir(), f"rdzv-{os.urandom(12).hex()}")
        self.rank = rank
        self.pid: int | None = None
        self.error_file = stem.with_suffix(".json")
        self.probe = ProbeReader(stem.with_suffix(".probe"), lambda: self.pid)
        self.probing: asyncio.Task[None] | None = None
        self.is_stalled = False  # whether it has failed, and is taking too long to exit

    def __str__(self) -> str:
        return f"worker {self.rank} (pid {self.pid})"

    def stop_probing(self) -> None:
        if self.probing is not None:
            self.probing.cancel()


class Workers:
    """`on_exit` is called for each worker that ends of itself: with the failure, or with None for a clean exit."""

    def __init__(
        self, program: Program, console: Console, group: rdzv.aio.Group, on_exit: Callable[[Failure | None], None]
    ) -> None:
        self._program = program
        self._group = group
        self._console = console
        self._on_exit = on_exit
        self._workers = [_Worker(rank) for rank in group.worker_ranks]
        self._files = [file for worker in self._workers for file in (worker.error_file, worker.probe.path)]
        self._streams: list[Stream] = []
        self._relay: Relay | None = None
        self._pmi = PmiConnections(group, self._exited) if program.mpi else None
        self._given_away: list[int] = []  # the workers' ends of pipes and sockets
        self._to_keeper: asyncio.StreamWriter | None = None
        self._watching: asyncio.Task[None] | None = None
        self._store_reports: list[asyncio.Task[None]] = []
        self._announcement: asyncio.Task[None] | None = None  # It outlasts a stop, since other hosts may need it.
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
        self._tell("stop", signal.SIGKILL, 0, [])

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Returns when no process that any worker started is left."""
        if not self._stopping:
            self._stopping = True
            spared = [worker.pid for worker in self._workers if worker.is_stalled]
            self._tell("stop", number, self._program.stop_timeout, spared)
        if self._watching is not None:
            await asyncio.shield(self._watching)
        if self._to_keeper is not None:
            self._to_keeper.close()
        if self._relay is not None:
            await self._relay.stop(drain=self._successes == len(self._workers))
        if self._pmi is not None:
            self._pmi.close()
        for worker in self._workers:
            worker.stop_probing()
        for task in self._store_reports:
            task.cancel()
        for file in self._files:
            with suppress(OSError):
                file.unlink()
        for stream in self._streams:
            stream.finish()
        if self._streams:  # for the order of lines only: what is slower still comes out later
            await asyncio.wait([asyncio.wrap_future(each.drained) for each in self._streams], timeout=_DRAIN_SECONDS)

    async def _start(self) -> None:
        logs = self._program.logs
        log_folder = await asyncio.to_thread(logs.choose, self._group) if logs else None
        if self._program.relay:
            relay = Relay(self._group, self._console.say)
            await relay.start()
            self._relay = relay
        workers = [self._prepare(slot, log_folder) for slot in range(len(self._workers))]

        supervisor.adopt_orphans()  # in case the keeper is the one that is killed
        ours, theirs = socket.socketpair()
        with theirs:
            from_keeper, self._to_keeper = await asyncio.open_connection(sock=ours)
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                supervisor.__file__,
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                pass_fds=self._given_away,
                start_new_session=True,
            )
        self._tell("start", self._program.command, self._program.environment, workers, list(map(str, self._files)))
        self._watching = asyncio.create_task(self._watch(process, from_keeper))

    def _prepare(self, slot: int, log_folder: Path | None) -> tuple[object, ...]:
        """Returns the worker's own variables, and then its descriptors."""
        worker = self._workers[slot]
        variables = worker_variables(self._group, slot, self._relay.port if self._relay else None)
        variables["TORCHELASTIC_ERROR_FILE"] = str(worker.error_file)
        if self._program.probe:
            variables |= probe_variables(worker.probe.path)
        stdout, worker.stderr = (self._open_stream(worker.rank, each, log_folder) for each in (STDOUT, STDERR))
        descriptors = [self._open_stdin(), stdout.writer, worker.stderr.writer]
        if self._pmi is not None:
            descriptors.append(self._give_away(self._pmi.open(worker.rank)))
            variables |= self._pmi.variables(worker.rank, descriptors[-1])
        return variables, *descriptors

    def _open_stdin(self) -> int:
        """Several workers would each get a random part of a pipe or a file. A person types for the one that asks."""
        is_shared = sys.stdin is not None and (self._group.world_size == 1 or sys.stdin.isatty())
        return self._give_away(os.dup(sys.stdin.fileno()) if is_shared else os.open(os.devnull, os.O_RDONLY))

    def _open_stream(self, rank: int, descriptor: int, log_folder: Path | None) -> Stream:
        sink: Sink = PrefixedLines(self._console, descriptor, rank)
        if log_folder is not None:
            name = f"rank-{rank}.{'stdout' if descriptor == STDOUT else 'stderr'}"
            sink = LogFile(log_folder / name, self._console, sink)
        self._streams.append(stream := Stream(self._console, sink))
        self._give_away(stream.writer)
        return stream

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
            case ["started", slot, pid]:
                worker = self._workers[slot]
                worker.pid = pid
                if self._program.probe:
                    worker.probing = asyncio.create_task(self._report_stalled_exit(worker))
            case ["exited", slot, code]:
                self._worker_exited(self._workers[slot], code)
            case ["unstartable", slot, reason]:
                self._exited(Failure("raised", f"worker {self._workers[slot].rank} could not be started: {reason}"))
            case ["unreached", slot, number]:
                name = signal.Signals(number).name
                self._console.say(f"{self._workers[slot]} is a script in which nothing handles {name}, so it got none")
            case ["killing", pids]:
                self._console.say(f"killing what is still running, and waiting for it: pid {', '.join(map(str, pids))}")

    async def _report_stalled_exit(self, worker: _Worker) -> None:
        ending = await worker.probe.watch(seconds := self._program.linger_timeout)
        worker.is_stalled = True
        self._exited(Failure.of_stalled_exit(str(worker), ending, seconds, worker.stderr.tail()))

    def _worker_exited(self, worker: _Worker, code: int) -> None:
        worker.stop_probing()
        if not code:
            if self._pmi is not None and not self._stopping:
                self._pmi.worker_succeeded(worker.rank)
            if worker.rank == 0 and self._group.world_size > 1 and self._relay is None and not self._stopping:
                self._announcement = asyncio.create_task(lost_store.announce_exit(self._group))
            self._successes += 1
            self._exited(None)
        elif self._pmi is not None and open_mpi.has_refused(worker.stderr.tail().decode(errors="replace")):
            self._exited(Failure("raised", open_mpi.NEEDS_MPIRUN, final=True))
        else:
            failure = Failure.of_exit(str(worker), code, worker.stderr.tail(), worker.probe, worker.error_file)
            if failure.lost_store and self._relay is None and not self._stopping:
                self._store_reports.append(asyncio.create_task(self._report_lost_store(failure)))
            else:
                self._exited(failure)

    async def _report_lost_store(self, failure: Failure) -> None:
        self._exited(await lost_store.explain(failure, self._group))

    def _exited(self, failure: Failure | None) -> None:
        if not self._stopping:
            self._on_exit(failure)


async def _kill_orphans() -> None:
    termination = Termination()
    with suppress(ChildProcessError):
        while True:
            termination.kill()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            await asyncio.sleep(_KILL_AGAIN_SECONDS)
