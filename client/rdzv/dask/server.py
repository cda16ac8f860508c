"""The server that a gang meets at: the user's, or a private one inside Dask's scheduler.

The scheduler is the one process that every worker reaches and that outlives them all. The driver may be a laptop that
is cut off from both the workers and this server, so it speaks through Dask alone.
"""

from __future__ import annotations

import asyncio
import secrets
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any

from distributed import SchedulerPlugin
from distributed.comm import get_address_host, parse_address

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.tokens import narrowed
from rdzv.tls import TlsArgument


@dataclass(frozen=True)
class Server:
    endpoint: str
    token: str | None = field(repr=False)  # Dask logs the arguments of a task that fails
    tls: TlsArgument  # read on each worker, where the files must be
    private_port: int | None = None  # only for the server inside the scheduler
    insecure: bool = False

    def for_job(self, job: str) -> Server:
        """Workers get their job's token only."""
        return replace(self, token=self.token and narrowed(self.token, job))

    def endpoint_from(self, worker: Any) -> str:
        """Try this worker's name for the scheduler first. It may be a proxy for Dask's port only, so list both."""
        if self.private_port is None or (known_as := network_host(worker.scheduler.address)) is None:
            return self.endpoint
        return f"{Endpoint(known_as, self.private_port)},{self.endpoint}"


def network_host(dask_address: str) -> str | None:
    """None for a cluster that lives in one process."""
    return None if parse_address(dask_address)[0] == "inproc" else str(get_address_host(dask_address))


@contextmanager
def private_server(client: Any) -> Iterator[Server]:
    name = f"rdzv-server-{uuid.uuid4().hex}"
    try:
        endpoint, token, port = client.run_on_scheduler(_start_server, name, client.id)
        yield Server(endpoint, token, False, port)
    finally:
        if client.status == "running":
            with suppress(OSError):  # a scheduler that has lost this client stops the server itself
                client.run_on_scheduler(_stop_server, name)


async def _start_server(name: str, client_id: str, dask_scheduler: Any) -> tuple[str, str, int]:
    serve = entry_points(group="rdzv")["serve"].load()
    token = secrets.token_urlsafe(32)  # made here, since Dask logs the arguments of a call that fails
    interface = network_host(dask_scheduler.listen_address) or "127.0.0.1"
    server = await asyncio.to_thread(serve, interface, token=token)
    dask_scheduler.add_plugin(_ServerOwner(name, client_id, server), name=name)
    return str(Endpoint(network_host(dask_scheduler.address) or interface, server.port)), token, server.port


async def _stop_server(name: str, dask_scheduler: Any) -> None:
    if owner := dask_scheduler.plugins.get(name):
        dask_scheduler.remove_plugin(name)
        await owner.close()


class _ServerOwner(SchedulerPlugin):  # type: ignore[misc]
    """Ends the server with the scheduler, or when the driver disconnects without stopping it."""

    def __init__(self, name: str, client_id: str, server: Any) -> None:
        self.name = name
        self._client_id = client_id
        self._server = server

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client_id:
            self._stopping = asyncio.create_task(_stop_server(self.name, scheduler))

    async def close(self) -> None:
        await asyncio.to_thread(self._server.stop)
