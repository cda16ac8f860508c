"""Where workers reach their agent about snapshots. `rdzv.handoff.torch.snapshots.channel` has the messages."""

from __future__ import annotations

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from rdzv.local_users import is_own
from rdzv.protocol.snapshots import MESSAGE_BYTES_MAX

_CREDENTIALS = struct.Struct("3i")


class WorkerChannel:
    """Nothing here waits or raises: the end of a worker is noticed elsewhere."""

    def __init__(self, connection: socket.socket, on_message: Callable[[WorkerChannel, list[Any]], object]) -> None:
        self._socket, self.on_message = connection, on_message
        connection.setblocking(False)
        asyncio.get_running_loop().add_reader(connection, self.read)

    def send(self, *message: object, descriptor: int | None = None) -> None:
        with suppress(OSError):
            socket.send_fds(self._socket, [msgpack.packb(message)], [] if descriptor is None else [descriptor])

    def read(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                message = msgpack.unpackb(self._socket.recv(MESSAGE_BYTES_MAX))
            except BlockingIOError:
                return None
            except ConnectionResetError:  # The worker has left a message unread. Its own are still to come.
                continue
            except (OSError, ValueError):
                return self.close()
            self.on_message(self, message)
        return None

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()


class WorkersPort:
    """With no `path`, it has an abstract name and admits only this user. Otherwise the path's folder guards it."""

    def __init__(self, path: Path | None, on_message: Callable[[WorkerChannel, list[Any]], object]) -> None:
        """Raises `OSError`."""
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._path, self._on_message = path, on_message
        self.name = f"@rdzv-{os.urandom(12).hex()}" if path is None else str(path)
        if path is None:
            self._listener.bind(f"\0{self.name[1:]}")
        else:
            path.unlink(missing_ok=True)
            folder = os.open(path.parent, os.O_RDONLY)  # A socket's path may have only 107 bytes.
            try:
                self._listener.bind(f"/proc/self/fd/{folder}/{path.name}")
            finally:
                os.close(folder)
            path.chmod(0o666)  # The main container may run as any user.
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            connection = self._listener.accept()[0]
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if self._path is not None or is_own(_CREDENTIALS.unpack(credentials)[1]):
                WorkerChannel(connection, self._on_message)
            else:
                connection.close()
