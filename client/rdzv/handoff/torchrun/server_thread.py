"""The job's server, for a torchrun agent with `--rdzv-conf serve=1`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from rdzv.agents.join_options import JoinOptions


class ServerThread:
    def __init__(self, join: JoinOptions, is_host: bool, say: Callable[[str], object]) -> None:
        from rendezvous.agent.job_server import JobServer

        self._server = JobServer(join.session, say)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="rdzv-server", daemon=True).start()
        self._run(self._server.start(even_if_not_local=is_host))
        self.own_address = self._server.own_address

    def stop(self, wait_seconds: float) -> None:
        self._run(self._server.wait_for_other_agents(wait_seconds))
        self._run(self._server.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, coroutine: Any) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
