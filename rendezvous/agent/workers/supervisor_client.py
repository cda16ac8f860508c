"""The agent's end of the supervisor. supervisor.py lists their messages."""

from __future__ import annotations

import asyncio
import json
import math
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import psutil

from rendezvous.agent import process_tree
from rendezvous.agent.workers import supervisor
from rendezvous.agent.workers.termination import Signaller

_KILL_AGAIN_SECONDS = 0.03
_WATCH_SECONDS = 1.0

_supervisors: set[int] = set()  # the pids of all in this process: the workers', the standbys' and the check's


class WorkerSpec(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    cpus: list[int] | None
    streams: list[int]  # stdin, stdout and stderr
    inherited: dict[str, int]  # other descriptors, each by the variable that tells the worker its number


class SupervisorClient:
    """Runs one generation at a time. If the supervisor dies, the next generation gets a new one."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        self._on_message: Callable[[list[Any]], None] = lambda message: None
        self._folders: list[str] = []
        self._has_workers = False
        self._lease_ends_at = math.inf
        self._idle = asyncio.Event()  # set while no generation has processes
        self._idle.set()

    async def ensure_running(self) -> None:
        if self._reading is not None and self._writer is not None and not self._writer.is_closing():
            return
        await self.close()
        supervisor.adopt_orphans()  # If the supervisor is killed, its descendants become this process's.
        elders = set(psutil.Process().children())
        self._socket, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.callback(self._socket.close)
            reader, self._writer = await asyncio.open_connection(sock=self._socket)
            on_failure.callback(self._writer.close)
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                supervisor.__file__,
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
            on_failure.pop_all()
        _supervisors.add(process.pid)
        for folder in self._folders:  # The last one has died before their generation began.
            self._send("remove", folder)
        self._reading = asyncio.create_task(self._read(process, reader, self._writer, elders))

    async def start(
        self,
        environment: dict[str, str],
        workers: list[WorkerSpec],
        on_message: Callable[[list[Any]], None],
        are_workers: bool = True,
    ) -> None:
        """Starts a generation. The caller still owns the descriptors.

        `on_message` gets the supervisor's messages, and `["died", PID, CODE]` if the supervisor itself ends. What it
        leaves behind is then killed, but only if these `are_workers`.
        """
        await self.ensure_running()
        assert self._socket is not None
        descriptors = [each for worker in workers for each in (*worker.streams, *worker.inherited.values())]
        try:
            for first in range(0, len(descriptors), supervisor.DESCRIPTORS_PER_MESSAGE):
                socket.send_fds(self._socket, [b" "], descriptors[first : first + supervisor.DESCRIPTORS_PER_MESSAGE])
        except OSError:
            await self.close()  # It may hold some of them, and would give those to the next generation.
            raise
        self._on_message, self._has_workers = on_message, are_workers
        self._idle.clear()
        specs = [(each.command, each.variables, each.cpus, list(each.inherited)) for each in workers]
        self._send("start", environment, specs, self._lease_ends_at)

    def take_over(self, on_message: Callable[[list[Any]], None]) -> None:
        """The processes that it has started are workers from now on."""
        self._on_message, self._has_workers = on_message, True

    async def remove_later(self, folder: str) -> None:
        """After the next stop. Call it before the folder is made, so that it goes whenever this agent is killed."""
        await self.ensure_running()
        self._folders.append(folder)
        self._send("remove", folder)

    def unlink_later(self, pattern: str) -> None:
        """When the generation has stopped, even if this agent is killed."""
        self._send("unlink", pattern)

    def run_until(self, lease_ends_at: float) -> None:
        self._lease_ends_at = lease_ends_at
        self._send("lease", lease_ends_at)

    def forward(self, number: int) -> None:
        self._send("forward", number)

    def stop(self, number: int, seconds: float, spared_pids: Sequence[int | None] = ()) -> None:
        """Sends the signal to the workers but for `spared_pids`, and KILL to all that is left after `seconds`."""
        self._send("stop", number, seconds, spared_pids)

    async def release(self) -> None:
        """Ends the supervisor, and leaves what the workers have started running."""
        self._send("release")
        await self.wait_stopped()
        await self.close()

    async def wait_stopped(self) -> None:
        await self._idle.wait()

    async def close(self) -> None:
        """Ends the supervisor, which first kills any workers."""
        if self._writer is not None:
            self._writer.close()
        if self._reading is not None:
            await asyncio.shield(self._reading)
            self._reading = None

    def _send(self, *message: object) -> None:
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def _read(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        elders: set[psutil.Process],
    ) -> None:
        waking = asyncio.create_task(_keep_awake(process))
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    if (message := json.loads(line)) == ["stopped"]:
                        self._folders.clear()
                        self._idle.set()
                    else:
                        self._on_message(message)
        finally:  # Even after an error in `on_message`, nobody may be left waiting for `stopped`.
            writer.close()
            code = await process.wait()
            waking.cancel()
            _supervisors.discard(process.pid)
            if not self._idle.is_set():
                if self._has_workers:
                    await _kill_orphans(elders)
                supervisor.remove_folders(self._folders)
                self._folders.clear()
                self._idle.set()
                self._on_message(["died", process.pid, code])


async def _keep_awake(process: asyncio.subprocess.Process) -> None:
    """A supervisor that somebody has stopped would report no exit, pause nothing and obey no order."""
    with suppress(psutil.Error):
        watched = psutil.Process(process.pid)
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if process_tree.is_stopped(watched):
                watched.resume()


async def _kill_orphans(elders: set[psutil.Process]) -> None:
    """The agent may have other children, such as the `tee` of its output. No worker is in the agent's session."""

    def orphans() -> list[psutil.Process]:
        children = (each for each in psutil.Process().children() if each not in elders)
        return [each for each in children if each.pid not in _supervisors and not process_tree.shares_session(each)]

    signaller = Signaller()
    while left := orphans():
        signaller.kill(process_tree.with_descendants(left))
        for each in left:
            with suppress(ChildProcessError):
                os.waitpid(each.pid, os.WNOHANG)
        await asyncio.sleep(_KILL_AGAIN_SECONDS)
