"""The hosts of one run, and what can be done to them."""

import asyncio
import ctypes
import math
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import rdzv
from rdzv.aio.link import Link
from rdzv.session.options import session_options
from tests.support.network import address_of, drop_packets, inside, pass_packets
from tests.support.processes import BIN, Child

TTL = 4
TOKEN, PORT = "chaos", 29400
HUB = None  # in place of a host's index


@dataclass
class Life:
    """Of one agent."""

    index: int
    child: Child
    began_at: float
    ended_at: float = math.inf  # if a fault has ended it
    frozen: list = field(default_factory=list)  # each time as [from, until]


class Cluster:
    """`server` is `lasting`, `forgetful`, or `in agent` for one that the first host runs."""

    def __init__(self, processes, hub, hosts, server, size):
        self.processes, self.folder = processes, processes.folder
        self.namespaces = {HUB: hub, **dict(enumerate(hosts))}
        self.hosts = list(range(len(hosts)))
        self.kind, self.size = server, size
        self.server_host = 0 if server == "in agent" else HUB
        self.endpoint = f"{address_of(self.server_host)}:{PORT}"
        self.lives, self.agents, self.server = [], {}, None
        self.harmed = []  # (host, from, until): when a cause may name it
        self.outages = []  # when each fault of the server has ended, which puts its verdicts off
        self.cordons = []  # (host, from, until)
        self.thaws = []  # (host, when): a whole machine that was frozen runs for a moment before it can know
        self.unclean = set()  # the hosts that lost power, and so could not clean up
        self.story, self.ended_at = [], math.inf
        self._cuts = Counter()
        os.mkfifo(self.folder / "clock")

    def note(self, text):
        self.story.append(f"{time.strftime('%H:%M:%S')}.{int(time.time() * 10) % 10} {text}")

    def start_server(self):
        flags = ["--host", address_of(HUB), "--port", PORT, *["--state-dir", "state"] * (self.kind == "lasting")]
        command = [*inside(self.namespaces[HUB]), BIN / "rdzv-server", *flags]
        self.server = self.processes.start(*command, env={"RDZV_TOKEN": TOKEN})

    def start_agent(self, index):
        (temporary := self.folder / f"tmp{index}").mkdir(exist_ok=True)
        flags = ["--job", "job", "--endpoint", self.endpoint, "--nnodes", self.size, "--host", f"h{index}"]
        flags += ["--ttl", TTL, "--last-call", 1, "--stop-timeout", 5, "--max-restarts", 100, "--no-bench"]
        flags += ["--final-exit-codes", 42, *["--serve"] * (self.server_host is not HUB)]
        worker = ["bash", Path(__file__).with_name("worker.bash")]
        variables = {"RDZV_TOKEN": TOKEN, "RDZV_LAUNCH_ID": "one", "TMPDIR": temporary}
        child = self.processes.plain_agent(*flags, worker=worker, before=inside(self.namespaces[index]), env=variables)
        self.agents[index] = Life(index, child, time.time())
        self.lives.append(self.agents[index])

    def cut(self, pairs):
        for source, target in pairs:
            if not self._cuts[source, target]:
                drop_packets(self.namespaces[source], address_of(target), _device(source))
            self._cuts[source, target] += 1

    def mend(self, pairs):
        for source, target in pairs:
            self._cuts[source, target] -= 1
            if not self._cuts[source, target]:
                pass_packets(self.namespaces[source], address_of(target), _device(source))

    def ways_of(self, index):
        others = [each for each in (HUB, *self.hosts) if each != index]
        return [(index, each) for each in others] + [(each, index) for each in others]

    def ask(self, operation):
        """As an operator beside the server. Returns None if that refuses, and `Unavailable` if it is away."""

        async def call():
            link = Link(session_options("job", self.endpoint, TOKEN, None, 1))
            try:
                return await link.call(operation, None)
            except rdzv.InvalidRequest:
                return None
            except (rdzv.Unavailable, rdzv.Timeout, rdzv.StateLost):
                return rdzv.Unavailable
            finally:
                await link.close()

        def in_namespace():
            with open(f"/run/netns/{self.namespaces[self.server_host]}") as file:
                assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0  # for this thread alone
            return asyncio.run(call())

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(in_namespace).result()


def send(processes, number=signal.SIGCONT):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _device(index):
    return "bridge0" if index is HUB else "eth0"
