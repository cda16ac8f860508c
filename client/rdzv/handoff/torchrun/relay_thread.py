"""A relay for an agent that has no event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

import rdzv


class RelayThread:
    def __init__(self, group: rdzv.Group, on_error: Callable[[str], object]) -> None:
        self._started: Future[tuple[str, int]] = Future()
        self._stopping: Future[None] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(group, on_error)), daemon=True)
        self._thread.start()
        self.address = self._started.result()

    def stop(self) -> None:
        self._stopping.set_result(None)
        self._thread.join()

    async def _serve(self, group: rdzv.Group, on_error: Callable[[str], object]) -> None:
        try:
            from rendezvous.agent.bridges.relay import HOST, Relay

            relay = Relay(group, on_error)
            await relay.start()
        except Exception as error:
            self._started.set_exception(error)
            return
        self._started.set_result((HOST, relay.port))
        await asyncio.wrap_future(self._stopping)
        await relay.stop()
