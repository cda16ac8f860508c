"""An agent's relay for a blocking group, on a thread of its own."""

import asyncio

from rdzv.handoff.relay.tunnel import Tunnel
from rendezvous.agent.bridges.relay import HOST, Relay
from rendezvous.loop_thread import LoopThread


def tunnel_of(group):
    return Tunnel(group._link, group.generation)


class RelayThread:
    def __init__(self, group, on_error):
        async def start():
            await (relay := Relay(tunnel_of(group), on_error, is_open=False)).start()
            return relay

        self._thread = LoopThread(asyncio.new_event_loop(), "relay")
        self._relay = self._thread.run(start())
        self.address = HOST, self._relay.port

    def stop(self):
        self._thread.run(self._relay.stop())
        self._thread.close()
