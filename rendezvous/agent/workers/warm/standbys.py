"""One standby for each slot of a host, under a supervisor that becomes the next generation's."""

from __future__ import annotations

import asyncio
import json
import os
import re
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rdzv.aio.timeouts import within
from rendezvous.agent.watch.probe import is_python, path_variables
from rendezvous.agent.workers.supervisor import remove_folders
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec
from rendezvous.agent.workers.warm.import_list import ImportList

# Warm workers all reach `init_process_group` at once, and one that finds no store yet sleeps for over half a second.
_HEAD_START_SECONDS = 0.04
_OPTION = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", re.DOTALL)
_TRIAL_SECONDS = 30.0


class Standbys:
    """`on_cold` gets the reason if one is of no use, even after they have become workers."""

    def __init__(self, supervisor: SupervisorClient, temporary_folder: Path, on_cold: Callable[[str], None]) -> None:
        self.supervisor = supervisor
        self._on_cold = on_cold
        self._folder = temporary_folder / f"rdzv-{os.urandom(12).hex()}"  # for each slot's list
        self._listed: dict[int, int] = {}  # for each slot, the number of lines in that
        self._environments: list[dict[str, str]] = []
        self._sockets: list[socket.socket] = []
        self._readers: list[asyncio.Task[None]] = []
        self._pids: dict[int, int] = {}
        self._imported: dict[int, int] = {}  # for each slot, the number of lines that it has got through
        self._endings: list[list[Any]] = []  # the supervisor's messages
        self.has_lost_one = False

    @property
    def can_run(self) -> bool:
        """One that is still importing goes on as a worker, which has lost nothing by that."""
        return len(self._pids) == len(self._sockets) > 0 and not self.has_lost_one

    @property
    def are_ready(self) -> bool:
        return self.can_run and self._imported == self._listed

    def private_bytes(self) -> int:
        """Of the first. What it shares with the workers, such as PyTorch's code, costs nothing more."""
        with suppress(psutil.Error):
            return int(psutil.Process(self._pids[0]).memory_full_info().uss)
        return 0

    async def start(
        self, environment: dict[str, str], specs: list[WorkerSpec], imports: list[ImportList], unknown: tuple[str, ...]
    ) -> None:
        """Each spec has only a stdin. The `unknown` variables must not be read. Raises `OSError`."""
        await self.supervisor.remove_later(str(self._folder))
        self._folder.mkdir(0o700)
        self.catch_up(imports)
        with ExitStack() as their_ends:
            started = []
            for slot, spec in enumerate(specs):
                ours, theirs = socket.socketpair()
                end = their_ends.enter_context(theirs).fileno()
                self._sockets.append(ours)
                self._environments.append(environment | spec.variables)
                self._readers.append(asyncio.create_task(self._read(slot, ours)))
                # Python sets its streams up by their kind, and takes a socket for what it takes a worker's pipes.
                streams, inherited = [*spec.streams, end, end], {"RDZV_STANDBY_SOCKET": end}
                own = {"RDZV_STANDBY_LIST": f"{self._folder}/{slot}", "RDZV_STANDBY_UNKNOWN": " ".join(unknown)}
                own |= path_variables(environment.get("PYTHONPATH"))
                started.append(WorkerSpec(spec.command, spec.variables | own, spec.cpus, streams, inherited))
            await self.supervisor.start(environment, started, self._on_message, are_workers=False)

    def catch_up(self, imports: list[ImportList]) -> None:
        for slot, lines in enumerate(imports):
            if len(lines) != self._listed.get(slot):
                with open(self._folder / str(slot), "a", encoding="utf-8") as file:
                    file.write(lines.text(self._listed.get(slot, 0)))
                self._listed[slot] = len(lines)

    async def run(
        self,
        environment: dict[str, str],
        workers: list[WorkerSpec],
        on_message: Callable[[list[Any]], None],
    ) -> None:
        """In place of `SupervisorClient.start`."""
        self.supervisor.take_over(on_message)
        for slot, pid in self._pids.items():
            on_message(["started", slot, pid])
        for ending in self._endings:  # since `can_run`
            on_message(ending)
        has_waited = False
        for slot, worker in enumerate(workers):
            if _may_outrun_store(worker.variables) and not has_waited:
                has_waited = await asyncio.sleep(_HEAD_START_SECONDS, True)
            changes = dict((environment | worker.variables).items() - self._environments[slot].items())
            with suppress(OSError):  # It has just died, and the supervisor reports that.
                socket.send_fds(self._sockets[slot], [b" "], worker.streams)
                order = json.dumps([worker.command, changes]).encode() + b"\n"
                await asyncio.get_running_loop().sock_sendall(self._sockets[slot], order)

    async def discard(self) -> None:
        self.supervisor.stop(signal.SIGKILL, 0)
        await self.supervisor.wait_stopped()
        remove_folders([str(self._folder)])

    async def _read(self, slot: int, connection: socket.socket) -> None:
        """It ends with the process. Anything else that Python wrote as it started comes here too."""
        connection.setblocking(False)
        unread = b""
        with connection, suppress(ConnectionError):
            while data := await asyncio.get_running_loop().sock_recv(connection, 65536):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    with suppress(ValueError):
                        match json.loads(line):
                            case ["ready", count]:
                                self._imported[slot] = count
                            case ["cold", reason]:
                                self._on_cold(reason)
        self.has_lost_one = True

    def _on_message(self, message: list[Any]) -> None:
        match message:
            case ["started", slot, pid]:
                self._pids[slot] = pid
            case ["exited" | "unstartable" | "died", *_]:
                self._endings.append(message)
                self.has_lost_one = True


def _may_outrun_store(variables: dict[str, str]) -> bool:
    return variables["RANK"] != "0" and variables["TORCHELASTIC_USE_AGENT_STORE"] == "False"


class PythonCommand(NamedTuple):
    interpreter: list[str]  # with its options
    package: str | None  # of the module that -m runs, which counts as the user's own even if it is installed


def parse_python(command: list[str]) -> PythonCommand | None:
    """None for any other program."""
    if not is_python(command):
        return None
    interpreter, arguments = command[:1], iter(command[1:])
    for argument in arguments:
        if not (option := _OPTION.fullmatch(argument)) or argument == "-":
            return None if argument.startswith("-") else PythonCommand(interpreter, None)
        switches, letter, value = option.groups()
        interpreter += [f"-{switches}"] * bool(switches)
        value = value or (next(arguments, "") if letter else "")
        if letter in ("c", "m"):
            return PythonCommand(interpreter, value.partition(".")[0] if letter == "m" else None)
        interpreter += [f"-{letter}", value] * bool(letter)
    return None


async def is_held_by_probe(python: PythonCommand, environment: dict[str, str]) -> bool:
    """A trial with an empty program, since a Python that skips the probe would run the real one too early."""
    with suppress(OSError):
        process = await asyncio.create_subprocess_exec(
            *python.interpreter,
            *("-c", ""),
            env=environment | path_variables(environment.get("PYTHONPATH")) | {"RDZV_STANDBY_SOCKET": ""},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would make it fail
        )
        try:
            output, _ = await within(_TRIAL_SECONDS, process.communicate())
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        return output.endswith(b"standby %d\n" % process.pid)
    return False
