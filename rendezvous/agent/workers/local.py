"""The workers of `rdzv run` in one generation: their processes, their output and their bridges to the server."""

from __future__ import annotations

import asyncio
import math
import os
import re
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rdzv.handoff import open_mpi
from rdzv.protocol.messages import Fault
from rendezvous.agent import process_tree
from rendezvous.agent.bridges.pmi import PmiConnections
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.console import STDOUT, Console
from rendezvous.agent.plan import LaunchPlan
from rendezvous.agent.plan.environment import worker_variables
from rendezvous.agent.private_files import PrivatePath, guarded_folder
from rendezvous.agent.session import AgentSession
from rendezvous.agent.watch import probe
from rendezvous.agent.watch.failures import Failure, OnExit
from rendezvous.agent.watch.memory import MemoryWatch
from rendezvous.agent.watch.monitor import Watched
from rendezvous.agent.watch.probe.reader import ProbeReader
from rendezvous.agent.watch.worker_reports import WorkerProcess
from rendezvous.agent.workers.output import Stream
from rendezvous.agent.workers.routing import Routing
from rendezvous.agent.workers.supervisor import remove_folders
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec
from rendezvous.agent.workers.warm.standbys import Standbys, parse_python

_DRAIN_SECONDS = 1.0
_STDIN = 0
_PROBE_SECONDS = 20.0  # A script may take this long to get to its Python.


def _is_python_with_path(command: list[str]) -> bool:
    """Under -E, -I or -S, nothing would take the probe's folder off PYTHONPATH again."""
    python = parse_python(command)
    return python is not None and not any(re.fullmatch(r"-\w*[EIS]\w*", each) for each in python.interpreter[1:])


class _Worker:
    stdout: Stream | None
    stderr: Stream

    def __init__(self, rank: int, stem: Path) -> None:
        self.rank = rank
        self.pid: int | None = None
        self.code: int | None = None
        self.error_file = stem.with_suffix(".json")
        self.probe = ProbeReader(stem.with_suffix(".probe"), lambda: self.pid)
        self.probing: asyncio.Task[None] | None = None
        self.is_stalled = False  # whether it has failed, and is taking too long to exit

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.pid})"

    def stop_probing(self) -> None:
        if self.probing is not None:
            self.probing.cancel()


@dataclass
class LocalWorkers:
    plan: LaunchPlan
    environment: dict[str, str]
    store: WorkersStore
    supervisor: SupervisorClient
    routing: Routing
    console: Console
    session: AgentSession
    on_exit: OnExit
    on_parents_signal: Callable[[signal.Signals], None]
    standbys: Standbys | None  # under that supervisor

    def __post_init__(self) -> None:
        self.group = self.session.group
        folder = guarded_folder(self.plan.probes_folder) / f"rdzv-{os.urandom(12).hex()}"
        self._workers = [_Worker(rank, folder / f"rank-{rank}") for rank in self.group.worker_ranks]
        self._streams: list[Stream] = []
        self._pmi = PmiConnections(self.session, self._fail) if self.plan.agent.mpi else None
        self._worker_ends = ExitStack()  # closes this process's copies of the workers' descriptors
        self._looking: asyncio.Task[None] | None = None
        self._log_folder: PrivatePath | None = None
        self._stopping = False
        self._memory = MemoryWatch()
        self._following_memory = self.console.in_background(self._memory.follow(), "watching the memory")
        self.watched = Watched(folder, self.group.worker_ranks, self._process_of)
        self.import_logs = [self.watched.folder / f"imports-{slot}" for slot in range(len(self._workers))]  # for --warm

    async def start(self) -> None:
        try:
            await self.supervisor.remove_later(str(self.watched.folder))
            log_folder = self._log_folder = await asyncio.to_thread(self._make_folders)
            if self._stopping:  # `kill` has come meanwhile.
                remove_folders([str(self.watched.folder)])
                return
            with self._worker_ends:
                specs = [self._prepare(slot, log_folder) for slot in range(len(self._workers))]
                start = self.supervisor.start if self.standbys is None else self.standbys.run
                await start(self.environment, specs, self._on_message)
        except (OSError, RuntimeError) as error:  # The second is for a thread that cannot start.
            remove_folders([str(self.watched.folder)])
            self._fail(f"the workers could not be started: {error}")
        if self.plan.agent.has_probe and not self.group.restarts:
            self._looking = self.console.in_background(self._look_for_python_without_probe(), "the probe's check")

    async def stop(self, number: signal.Signals) -> None:
        self._stopping = True
        spared = [worker.pid for worker in self._workers if worker.is_stalled]
        self.supervisor.stop(number, self.plan.agent.stop_seconds, spared)
        await self.supervisor.wait_stopped()
        await self._finish(has_heirs=False)

    async def release(self) -> None:
        self._stopping = True
        await self.supervisor.release()
        await self._finish(has_heirs=True)

    def run_until(self, lease_ends_at: float) -> None:
        self.supervisor.run_until(lease_ends_at)

    def kill(self) -> None:
        self._stopping = True
        self.supervisor.stop(signal.SIGKILL, 0)

    async def _finish(self, has_heirs: bool) -> None:
        self._following_memory.cancel()
        if self._looking is not None:
            self._looking.cancel()
        if self._pmi is not None:
            self._pmi.close()
        for worker in self._workers:
            worker.stop_probing()
        for stream in self._streams:
            stream.finish(has_heirs)
        if self._log_folder is not None:
            await asyncio.to_thread(self.routing.take_over_error_files, self._log_folder, len(self._workers))
        if self._streams:  # This only keeps the lines in order. Output that takes longer still comes out later.
            await asyncio.wait([asyncio.wrap_future(each.drained) for each in self._streams], timeout=_DRAIN_SECONDS)

    def _make_folders(self) -> PrivatePath | None:
        with suppress(OSError):  # The workers then run without the probe's thread.
            self.watched.folder.mkdir(0o700)
        return self.routing.attempt_folder(self.group)

    def _process_of(self, rank: int) -> WorkerProcess:
        worker = self._workers[rank - self._workers[0].rank]
        if worker.pid is None:
            return WorkerProcess(None, None, b"")
        latest = max(worker.stdout or worker.stderr, worker.stderr, key=lambda stream: stream.written_at)
        return WorkerProcess(worker.pid, worker.code, latest.tail())

    def _prepare(self, slot: int, log_folder: PrivatePath | None) -> WorkerSpec:
        worker, (command, own_variables, cpus) = self._workers[slot], self.plan.slots[slot]
        variables = worker_variables(self.group, slot) | self.store.variables | own_variables
        if log_folder is not None:
            worker.error_file = Path(str(log_folder / str(slot) / "error.json"))
        variables |= {"TORCHELASTIC_ERROR_FILE": str(worker.error_file), "TORCHELASTIC_RUN_ID": self.plan.run_id}
        if self.plan.agent.has_probe:
            variables |= probe.variables(self.watched.folder)
            variables |= {"RDZV_PROBE_FILE": str(worker.probe.path), "RDZV_PROBE_RANK": str(worker.rank)}
            if self.standbys is None and _is_python_with_path(command):
                variables |= probe.path_variables(self.environment.get("PYTHONPATH"))
        if self.plan.warm:
            variables["RDZV_PROBE_IMPORTS"] = str(self.import_logs[slot])
        opened = list(map(self._own, self.routing.open_streams(log_folder, slot, worker.rank, self.group.generation)))
        worker.stderr, worker.stdout = opened[0], opened[1] if len(opened) > 1 else None
        inherited = {}
        if self._pmi is not None:
            inherited["PMI_FD"] = self._close_after_start(self._pmi.open(worker.rank, self.supervisor.unlink_later))
            variables |= self._pmi.variables(worker.rank)
        streams = [_STDIN, STDOUT if worker.stdout is None else worker.stdout.writer, worker.stderr.writer]
        return WorkerSpec(command, variables, cpus, streams, inherited)

    def _own(self, stream: Stream) -> Stream:
        if stream not in self._streams:
            self._streams.append(stream)
            self._close_after_start(stream.writer)
        return stream

    def _close_after_start(self, descriptor: int) -> int:
        self._worker_ends.callback(os.close, descriptor)
        return descriptor

    def _on_message(self, message: list[Any]) -> None:
        match message:
            case ["started", slot, pid]:
                worker = self._workers[slot]
                worker.pid = pid
                if self.plan.agent.has_probe:
                    worker.probing = self.console.in_background(self._report_stalled_exit(worker), f"watching {worker}")
            case ["exited", slot, code]:
                self._worker_exited(self._workers[slot], code)
            case ["unstartable", slot, reason]:
                self._fail(f"rank {self._workers[slot].rank} could not be started: {reason}")
            case ["unhandled", slot, number]:
                name = signal.Signals(number).name
                self.console.say(f"{self._workers[slot]} is a script in which nothing handles {name}, so it got none")
            case ["signalled", number]:
                self.on_parents_signal(signal.Signals(number))
            case ["killing", pids]:
                self.console.say(f"killing what is still running, and waiting for it: pid {', '.join(map(str, pids))}")
            case ["died", pid, code]:
                self.on_exit(Failure(Fault("died", f"the workers' supervisor (pid {pid}) ended with code {code}")))

    def _fail(self, reason: str) -> None:
        self.on_exit(Failure.of_agent(reason))

    async def _report_stalled_exit(self, worker: _Worker) -> None:
        error = await worker.probe.wait_for_stalled_exit(seconds := self.plan.agent.linger_seconds)
        worker.is_stalled = True
        self.on_exit(Failure.of_stalled_exit(str(worker), error, seconds, worker.stderr.tail()))

    async def _look_for_python_without_probe(self) -> None:
        worker = self._workers[0]
        for _ in range(math.ceil(min(_PROBE_SECONDS, *self.plan.agent.hang_times))):
            await asyncio.sleep(1)
            if worker.probe.python_has_run() or any(self.watched.folder.glob("*.process")):  # A cleaner may come.
                return
        if worker.pid is not None and worker.code is None:
            commands = await asyncio.to_thread(process_tree.commands_under, worker.pid)
            if python := next(filter(probe.is_python, commands), None):
                self.console.say(
                    f"{worker} runs {python[0]} without the probe, so its hangs are not seen: install rdzv for that "
                    "Python, or make it the command itself, and drop -E, -I and -S"
                )

    def _worker_exited(self, worker: _Worker, code: int) -> None:
        worker.stop_probing()
        worker.code = code
        if self._stopping:
            return
        if code == 0:
            if self._pmi is not None:
                self._pmi.worker_succeeded(worker.rank)
            if worker.rank == 0:
                self.store.rank_0_succeeded(self.group)
            self.on_exit(None)
        elif self._pmi is not None and open_mpi.has_refused(worker.stderr.tail().decode(errors="replace")):
            self.on_exit(Failure.of_agent(open_mpi.NEEDS_MPIRUN, final=True))
        else:
            evidence = worker.stderr.tail(), worker.probe, worker.error_file, self._memory.shortage()
            self.on_exit(replace(Failure.of_exit(str(worker), code, *evidence), rank=worker.rank))
