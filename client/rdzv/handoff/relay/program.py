"""The relay of one PyTorch hand-off, as a program of its own.

PyTorch calls its store from C++ threads that must not wait for the GIL, and makes some calls while it holds the GIL.
So no thread of the worker could serve it. `handoff/torch/store_source.py` is the other end.

The two exchange lines. The relay first writes its address, and then:

    flush           the worker is about to exit, and gets `flushed` once its writes have reached the server
    guard SECONDS   after a failure, ask `running?` again and again, and kill a worker that takes so long to answer
    running         the worker's answer, which it can give only if the GIL is free
    unguard         the answer of a worker that has left PyTorch
"""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress

from rdzv.aio.timeouts import within
from rdzv.blocking.link import Link
from rdzv.handoff.lifetime import say
from rdzv.handoff.relay.listener import RelayListener
from rdzv.handoff.relay.merging import Ticket
from rdzv.handoff.relay.tunnel import PrefixTunnel
from rdzv.protocol.errors import Error, GroupFailed
from rdzv.protocol.tcpstore import Bounds, Command
from rdzv.session.options import SessionOptions

_NO_BOUNDS = Bounds(*[sys.maxsize] * 4)  # the server applies its own, and names the flag that raises each
_UNWRITTEN_KEY = b"/rdzv-guard"
_FLUSH_POLL_SECONDS = 0.002
_ASK_SECONDS = 1.0
_DRAIN_SECONDS = 2.0  # short, since the relay holds the worker's stderr open meanwhile
# Launchers send these to all of a job's processes, and a worker that catches one may still need its store.
_IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class WorkerRelay(RelayListener):
    def report(self, error: Error) -> None:
        self._warn(f"PyTorch's store has closed: {error}")

    async def flush(self) -> None:
        await asyncio.sleep(_FLUSH_POLL_SECONDS)  # the writes may be unread yet
        while any(connection.is_writing for connection in self.connections):
            await asyncio.sleep(_FLUSH_POLL_SECONDS)

    async def wait_for_clients(self) -> None:
        """Wait until all clients have gone, then up to `_DRAIN_SECONDS` more for their last writes."""
        has_clients = True
        while has_clients and self.connections:
            has_clients = not all(connection.is_draining for connection in self.connections)
            with suppress(TimeoutError):
                await within(_DRAIN_SECONDS, self.idle.wait())


async def _guard(
    relay: WorkerRelay, worker: int, grace: float, lines: asyncio.StreamWriter, ran: asyncio.Event
) -> None:
    """After a failure, kill a worker that stops answering. Some of NCCL's waits hold the GIL, so it cannot exit."""
    ended: asyncio.Queue[Ticket] = asyncio.Queue()  # nobody writes the key, so the watch ends with the generation
    relay.forward(Command("watch", [_UNWRITTEN_KEY], []), ended.put_nowait, relay)
    cause = (await ended.get()).error
    while isinstance(cause, GroupFailed) and os.getppid() == worker:
        ran.clear()
        lines.write(b"running?\n")
        try:
            await within(max(grace, _ASK_SECONDS), ran.wait())
        except TimeoutError:
            if os.getppid() == worker:
                say(f"ending this process, as it is stuck in native code that holds the GIL: {cause}")
                os.kill(worker, signal.SIGKILL)
            return
        await asyncio.sleep(_ASK_SECONDS)


def _open_port() -> tuple[socket.socket, str]:
    """Returns the listener, and the host name that a client should use.

    PyTorch looks up the name of the address that it connects to, which can take seconds. `::` leads to loopback, and
    is the one address whose name the C library does not ask DNS for.
    """
    with suppress(OSError):
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
        socket.create_connection(("::", listener.getsockname()[1])).close()
        return listener, "::"
    return socket.create_server(("127.0.0.1", 0)), "127.0.0.1"


async def _serve(
    options: SessionOptions, generation: int, timeout: float, prefix: bytes, worker: int, descriptor: int
) -> None:
    relay = WorkerRelay(PrefixTunnel(Link(options), generation, timeout, prefix), _NO_BOUNDS, say, not options.token)
    listener, host = _open_port()
    await relay.listen(listener)
    requests, replies = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    replies.write(f"{host} {relay.port}\n".encode())
    guard: asyncio.Future[None] = asyncio.Future()
    ran = asyncio.Event()
    with suppress(ConnectionError):
        async for line in requests:
            match line.split():
                case [b"flush"]:
                    guard.cancel()  # no thread answers while Python is finalizing
                    with suppress(TimeoutError):
                        await within(_DRAIN_SECONDS, relay.flush())
                    replies.write(b"flushed\n")
                case [b"guard", grace]:
                    guard = asyncio.create_task(_guard(relay, worker, float(grace), replies, ran))
                case [b"running"]:
                    ran.set()
                case [b"unguard"]:
                    guard.cancel()
    guard.cancel()
    await relay.wait_for_clients()


if __name__ == "__main__":
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_serve(*pickle.load(sys.stdin.buffer)))
