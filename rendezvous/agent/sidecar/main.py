"""The sidecar's process: the volume, the HTTP port and the pod's agent, until the kubelet stops it."""

from __future__ import annotations

import asyncio
import signal
from contextlib import suppress

from rendezvous.agent.lifecycle import Interrupted
from rendezvous.agent.sidecar.http import serve_http
from rendezvous.agent.sidecar.pod import PodAgent
from rendezvous.agent.workers.stop_signals import handle_stop_signals


def run_sidecar(agent: PodAgent) -> None:
    """Raises `CannotListen`, or another `OSError` if the volume cannot be used."""
    try:
        asyncio.run(_main(agent))
    finally:
        agent.console.close(wait_for_reader=False)


async def _main(agent: PodAgent) -> None:
    plan, stopped = agent.plan, asyncio.Event()

    def stop(number: signal.Signals) -> None:
        stopped.set()
        agent.interrupt(number)

    handle_stop_signals((signal.SIGTERM, signal.SIGINT), stop, agent.kill_workers, agent.console)
    agent.volume.prepare()  # The main container starts once a probe has passed, and needs the wrapper then.
    async with serve_http(plan.http_port, plan.probe_address, lambda: agent.running_group) as url:
        agent.console.say(f"listening on {url}")
        agent.variables["RDZV_SIDECAR_URL"] = url
        await _serve_job(agent, stopped)
        await stopped.wait()  # The kubelet would restart a sidecar that exits.


async def _serve_job(agent: PodAgent, stopped: asyncio.Event) -> None:
    """Passes the job's outcome to the wrapper, unless the sidecar is stopped first."""
    if agent.volume.last_order()[1] == "exit":
        agent.console.say("this pod's part in the job is already over")
        return
    while not stopped.is_set():
        with suppress(Interrupted):  # The agent leaves when the main container ends, and joins when that is back.
            code = await agent.serve()
            agent.volume.order(code, "exit")
            agent.console.say(f"the main container is to exit with code {code}")
            return
