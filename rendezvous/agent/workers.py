"""The worker processes of one host in one generation."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

import rdzv.aio
from rendezvous.agent import keeper
from rendezvous.agent.environment import worker_variables
from rendezvous.agent.failures import Failure, recorded_exception
from rendezvous.agent.output import STDERR, STDOUT, Console, LogFile, PrefixedLines, Stream, log_folder
from rendezvous.agent.relay import Relay

_TAIL_SECONDS = 0.03  # a worker's own children may keep its stderr open
_DRAIN_SECONDS = 10.0


@dataclass(frozen=True)
class Program:
    """What to run in each slot."""

    command: Sequence[str]
    environment: dict[str, str]
    stop_timeout: float
    log_dir: Path | None = None
    relay: bool = False  # whether the workers' TCPStore is a relay, or hosted by worker 0


class Workers:
    """`on_exit` is called once for each slot: with the failure, or with None for a clean exit."""

    _keeper: asyncio.subprocess.Process
    _watching: asyncio.Task[None]

    def __init__(
        self, program: Program, group: rdzv.aio.Group, console: Console, on_exit: Callable[[Failure | None], None]
    ) -> None:
        self._program = program
        self._group = group
        self._console = console
        self._on_exit = on_exit
        self._running = set(range(len(group.worker_ranks)))
        self._streams = [(self._stream(rank, STDOUT), self._stream(rank, STDERR)) for rank in group.worker_ranks]
        self._error_files = [Path(gettempdir(), f"rdzv-{os.urandom(12).hex()}.json") for _ in self._running]
        self._relay: Relay | None = None
        self._successes = 0
        self._stopping = False

    async def start(self) -> None:
        relay_port = None
        if self._program.relay:
            self._relay = Relay(self._group, self._console.say)
            await self._relay.start()
            relay_port = self._relay.port
        writers = [stream.writer for pair in self._streams for stream in pair]
        keeper.adopt_orphans()  # in case the keeper is the one that is killed
        try:
            self._keeper = await asyncio.create_subprocess_exec(
                sys.executable,
                keeper.__file__,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=writers,
                start_new_session=True,
            )
        finally:
            for writer in writers:
                os.close(writer)
        workers = [
            (worker_variables(self._group, slot, self._error_files[slot], relay_port), stdout.writer, stderr.writer)
            for slot, (stdout, stderr) in enumerate(self._streams)
        ]
        self._tell("start", self._program.command, self._program.environment, workers)
        self._watching = asyncio.create_task(self._watch())

    def forward(self, number: signal.Signals) -> None:
        self._tell("forward", number)

    def kill(self) -> None:
        self._tell("stop", signal.SIGKILL, 0)

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Returns when no process that any worker started is left, and their output is out."""
        succeeded = self._successes == len(self._streams)
        if not self._stopping:
            self._stopping = True
            self._tell("stop", number, self._program.stop_timeout)
        await asyncio.shield(self._watching)
        if self._relay is not None:
            await self._relay.stop(drain=succeeded)
        for error_file in self._error_files:
            with suppress(OSError):
                error_file.unlink()
        drained = [asyncio.wrap_future(stream.drained) for pair in self._streams for stream in pair]
        await asyncio.wait(drained, timeout=_DRAIN_SECONDS)

    def _stream(self, rank: int, descriptor: int) -> Stream:
        lines = PrefixedLines(self._console, descriptor, rank)
        if self._program.log_dir is None:
            return Stream(lines)
        folder = log_folder(self._program.log_dir, self._group.job, self._group.generation)
        name = f"rank-{rank}.{'stdout' if descriptor == STDOUT else 'stderr'}"
        return Stream(LogFile(folder / name, self._console, lines))

    def _tell(self, *message: object) -> None:
        assert self._keeper.stdin is not None
        if not self._keeper.stdin.is_closing():
            self._keeper.stdin.write(json.dumps(message).encode() + b"\n")

    async def _watch(self) -> None:
        assert self._keeper.stdout is not None
        reports = []
        async for line in self._keeper.stdout:
            match json.loads(line):
                case ["exited", slot, pid, code] if code:
                    reports.append(asyncio.create_task(self._report_exit(slot, pid, code)))
                case ["exited", slot, _, _]:
                    self._exited(slot, None)
                case ["unstartable", slot, reason]:
                    rank = self._group.worker_ranks[slot]
                    self._exited(slot, Failure("raised", f"worker {rank} could not be started: {reason}"))
        code = await self._keeper.wait()
        await asyncio.gather(*reports)
        if code:
            await _kill_orphans()
            for slot in list(self._running):
                self._exited(slot, Failure("died", f"the workers' keeper (pid {self._keeper.pid}) ended with {code}"))

    async def _report_exit(self, slot: int, pid: int, code: int) -> None:
        _, stderr = self._streams[slot]
        await asyncio.wait([asyncio.wrap_future(stderr.drained)], timeout=_TAIL_SECONDS)
        rank, recorded = self._group.worker_ranks[slot], recorded_exception(self._error_files[slot])
        self._exited(slot, Failure.of_exit(rank, pid, code, stderr.last_lines(), recorded))

    def _exited(self, slot: int, failure: Failure | None) -> None:
        self._running.remove(slot)
        self._successes += failure is None
        if not self._stopping:
            self._on_exit(failure)


async def _kill_orphans() -> None:
    with suppress(ChildProcessError):
        while True:
            keeper.signal_descendants(signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            await asyncio.sleep(_TAIL_SECONDS)
