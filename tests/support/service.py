"""A service that is meant to outlive its processes: one server on a folder, or two on etcd."""

import os
import re
import signal
import socket
from contextlib import suppress

from tests.support.waiting import wait_until


def is_active(server):
    return re.findall(r"INFO active|not active", server.stderr)[-1:] == ["INFO active"]


class Service:
    def __init__(self, processes, *flags, servers=1, **options):
        self._processes, self._flags, self._options = processes, flags, options
        self.servers = [processes.server(*flags, port=unassignable_port(), **options) for _ in range(servers)]
        self.endpoint = ",".join(server.endpoint for server in self.servers)
        self.active()

    def active(self, other_than=None):
        return wait_until(lambda: next((s for s in self.servers if s is not other_than and is_active(s)), None))

    def restart(self, number=signal.SIGKILL):
        """Of the active server. Where there are two, the other takes over, or else this one again."""
        old = self.active()
        old.signal(number)
        old.wait()
        self.servers[self.servers.index(old)] = self._processes.server(*self._flags, port=old.port, **self._options)
        return self.active()

    def pause_past_takeover(self):
        old = self.active()
        old.signal(signal.SIGSTOP)
        self.active(other_than=old)
        return old

    def resume(self, old):
        old.signal(signal.SIGCONT)
        wait_until(lambda: not is_active(old))


def unassignable_port():
    """Below the range from which connections get theirs, so that none takes it while its server is down."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2), "big") % 19_000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
