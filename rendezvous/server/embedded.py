"""A server on a thread of its own, inside a program or a test."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

from rendezvous.server.driver import log
from rendezvous.server.server import Server
from rendezvous.server.settings import Settings
from rendezvous.server.system import new_event_loop


def serve(host: str = "127.0.0.1", port: int = 0, **settings: Any) -> EmbeddedServer:
    """Start a server, by default on a free loopback port. The keywords are the fields of `Settings`."""
    return EmbeddedServer(Settings(host=host, port=port, **settings))


class EmbeddedServer:
    """A running server. Leaving `with`, or `stop()`, sends what is pending and ends it."""

    def __init__(self, settings: Settings) -> None:
        self.server = Server(settings)
        self._loop = new_event_loop()
        self._loop.set_exception_handler(self.server.handle_loop_error)
        self._thread = threading.Thread(target=self._loop.run_forever, name="rdzv-server", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        except BaseException:
            self._end_thread()
            raise

    @property
    def endpoint(self) -> str:
        return self.server.endpoint

    @property
    def port(self) -> int:
        return self.server.address.port

    @property
    def http_port(self) -> int | None:
        address = self.server.http_address
        return None if address is None else address.port

    @property
    def tcpstore_port(self) -> int | None:
        address = self.server.tcpstore_address
        return None if address is None else address.port

    def __enter__(self) -> EmbeddedServer:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self.server.stop(), self._loop).result()
            self._end_thread()

    async def _start(self) -> None:
        await self.server.start()
        self.server.role.failure.add_done_callback(
            lambda failure: log.error("the server has failed: %s", failure.result())
        )

    def _end_thread(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
