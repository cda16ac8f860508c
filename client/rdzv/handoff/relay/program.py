"""The relay of one PyTorch hand-off, as a program of its own.

PyTorch calls its store from C++ threads that must not wait for the GIL, and makes some calls while it holds the GIL.
So no thread of the worker could serve it. `handoff/torch/store_source.py` is the other end.
"""

from __future__ import annotations

import asyncio
import pickle
import signal
import socket
import sys
from contextlib import suppress

from rdzv.blocking.link import Link
from rdzv.handoff.lifetime import say
from rdzv.handoff.relay.listener import RelayListener
from rdzv.handoff.relay.tunnel import PrefixTunnel
from rdzv.protocol.errors import Error
from rdzv.protocol.tcpstore import Bounds, Command
from rdzv.session.options import SessionOptions

_NO_BOUNDS = Bounds(*[sys.maxsize] * 4)  # the server applies its own, and names the flag that raises each
_FLUSH_POLL_SECONDS = 0.002
# Launchers send these to all of a job's processes, and a worker that catches one may still need its store.
_IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class WorkerRelay(RelayListener):
    def known_reply(self, command: Command) -> bytes | None:
        """Every new client pings, and each split of a process group makes one."""
        return command.values[0] if command.name == "ping" else super().known_reply(command)

    def report(self, error: Error) -> None:
        self._complain(f"PyTorch's store has closed: {error}")


def _open_port() -> tuple[socket.socket, str]:
    """With the host that a client should name.

    PyTorch looks up the name of the address that it connects to, which can take seconds. `::` leads to loopback, and
    is the one address whose name the C library does not ask DNS for.
    """
    with suppress(OSError):
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
        socket.create_connection(("::", listener.getsockname()[1])).close()
        return listener, "::"
    return socket.create_server(("127.0.0.1", 0)), "127.0.0.1"


async def _serve(options: SessionOptions, generation: int, timeout: float, prefix: bytes, descriptor: int) -> None:
    relay = WorkerRelay(PrefixTunnel(Link(options), generation, timeout, prefix), _NO_BOUNDS, say)
    listener, host = _open_port()
    await relay.listen(listener)
    requests, replies = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    replies.write(f"{host} {relay.port}\n".encode())
    with suppress(ConnectionError):
        while await requests.readline():  # the worker is about to exit, and asks when its writes have arrived
            await asyncio.sleep(_FLUSH_POLL_SECONDS)  # they may be unread yet
            while any(connection.is_writing for connection in relay.connections):
                await asyncio.sleep(_FLUSH_POLL_SECONDS)
            replies.write(b"\n")
    await relay.idle.wait()


if __name__ == "__main__":
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_serve(*pickle.load(sys.stdin.buffer)))
