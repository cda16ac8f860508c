"""A server on a thread of its own, inside a program or a test."""

from __future__ import annotations

from typing import Any

from rendezvous.loop_thread import LoopThread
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
        self._thread = LoopThread(new_event_loop(), "rdzv-server")
        self._thread.loop.set_exception_handler(self.server.handle_loop_error)
        try:
            self._thread.run(self._start())
        except BaseException:
            self._thread.close()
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
        if not self._thread.loop.is_closed():
            self._thread.run(self.server.stop())
            self._thread.close()

    async def _start(self) -> None:
        await self.server.start()
        self.server.role.failure.add_done_callback(
            lambda failure: log.error("the server has failed: %s", failure.result())
        )
