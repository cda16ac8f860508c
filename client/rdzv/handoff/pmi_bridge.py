"""Carries one MPI process's PMI connection to the server, over a session.

So MPI gets the session's token, and its retries through a lost connection. An agent runs a bridge for each worker.
For `rdzv.handoff.mpi` this module is a program of its own: MPI also speaks PMI while it holds the GIL, and at exit,
when Python's threads are gone.
"""

from __future__ import annotations

import asyncio
import math
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from glob import glob
from itertools import count

from rdzv.aio.link import Link
from rdzv.handoff.lifetime import say
from rdzv.protocol import pmi
from rdzv.protocol.errors import Error, InvalidRequest
from rdzv.session.calls import Operation
from rdzv.session.options import SessionOptions

_UNANSWERED_MAX = 64  # MPI waits for each reply


@dataclass(eq=False)
class Bridge:
    """`on_error` gets each error that leaves MPI without a reply.

    With `reports_waits`, the session's `on_wait` is told what this process waits for. A `mapping` of processes to
    hosts takes the place of the server's.
    """

    link: Link
    generation: int
    rank: int
    connection: socket.socket
    on_error: Callable[[Error], object]
    reports_waits: bool = False
    mapping: str | None = None

    def __post_init__(self) -> None:
        self._reader = pmi.LineReader()
        self._sequence = count()
        self._unanswered: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self.aborted = False
        self.on_shared_memory: Callable[[str], object] = lambda _: None
        self._shared_memory = ""  # a pattern for its files, from MPI's start until it is finalized
        self.connection.setblocking(False)
        self._loop.add_reader(self.connection, self._read)

    def process_succeeded(self) -> None:
        """Report that the process exited with 0. The server decides whether it should have finalized first."""
        while self._read():
            pass
        self._forward(pmi.EXITED)

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._loop.remove_reader(self.connection)
            self.connection.close()
            for file in glob(self._shared_memory):
                with suppress(OSError):
                    os.unlink(file)

    def _read(self) -> bool:
        try:
            data = self.connection.recv(pmi.LINE_BYTES_MAX)
            for line in self._reader.feed(data):
                if len(self._unanswered) == _UNANSWERED_MAX:
                    raise InvalidRequest(f"{_UNANSWERED_MAX} PMI requests were sent with no wait for a reply")
                self._forward(line)
        except BlockingIOError:
            return False
        except InvalidRequest as error:
            self.on_error(error)
            data = b""
        except OSError:
            data = b""
        if not data:
            self.close()
        return bool(data)

    def _forward(self, line: bytes) -> None:
        command, key = map(pmi.decode_line(line).get, ("cmd", "key"))
        if self.mapping is not None and (command, key) == ("get", "PMI_process_mapping"):
            self._write(pmi.encode_line("get_result", rc=0, msg="success", value=self.mapping))
            return
        self.aborted |= command == "abort"
        # MPI may finalize as late as the exit of its process, when the job and even the server are gone.
        is_last = line == pmi.EXITED or command == "finalize"
        if command == "finalize":
            self._shared_memory = ""
            self._write(pmi.FINALIZE_ACK)
        arguments = (self.generation, self.rank, next(self._sequence), line)
        operation = Operation("pmi", arguments, bytes, generation=self.generation, quiet=not self.reports_waits)
        task = self._loop.create_task(self._call_server(operation, wants_reply=not is_last))
        self._unanswered.add(task)
        task.add_done_callback(self._unanswered.discard)

    async def _call_server(self, operation: Operation[bytes], wants_reply: bool) -> None:
        try:
            reply = await self.link.call(operation, math.inf)
        except Error as error:
            if wants_reply:
                self.on_error(error)
        else:
            if wants_reply:
                if reply.startswith(b"cmd=my_kvsname "):
                    self._shared_memory = _shared_memory_of(pmi.decode_line(reply.rstrip())["kvsname"])
                    self.on_shared_memory(self._shared_memory)
                self._write(reply)

    def _write(self, reply: bytes) -> None:
        with suppress(OSError):  # the process has gone, which `_read` will notice
            self.connection.sendall(reply)


def _shared_memory_of(world: str) -> str:
    """MPICH 5 removes these files only when it is finalized. They are named by the FNV-1a hash of the world's name."""
    digest = reduce(lambda so_far, byte: (so_far ^ byte) * 16777619 % 2**32, world.encode(), 2166136261)
    return f"/dev/shm/mpich_*_{digest:x}_*"


async def _serve(options: SessionOptions, generation: int, rank: int, pid: int, descriptor: int) -> None:
    def give_up(error: Error) -> None:
        say(f"MPI cannot go on: {error}")
        if bridge.aborted and os.getppid() == pid:  # MPI_Abort returns, and counts on its process manager for this
            os.kill(pid, signal.SIGKILL)
        bridge.close()

    bridge = Bridge(Link(options), generation, rank, socket.socket(fileno=descriptor), give_up)
    await bridge.closed.wait()


if __name__ == "__main__":
    asyncio.run(_serve(*pickle.load(sys.stdin.buffer)))
