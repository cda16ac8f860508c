"""A real etcd cluster on loopback."""

import json
import ssl
import urllib.request
from base64 import b64decode, b64encode
from contextlib import suppress

from loadtest.etcd import VARIABLES, cluster_commands
from tests.support.programs import need
from tests.support.waiting import wait_until


class Etcd:
    def __init__(self, processes, members=3, *flags, tls=None):
        """`tls` is a `Certificates`, and then clients must show one too."""
        need("etcd")
        self._processes, self._context = processes, None
        if tls:
            flags += ("--client-cert-auth", f"--trusted-ca-file={tls.ca}")
            flags += (f"--cert-file={tls.server}", f"--key-file={tls.server}")
            self._context = ssl.create_default_context(cafile=tls.ca)
            self._context.load_cert_chain(tls.client)
        commands = cluster_commands(processes.folder, members, "https" if tls else "http")
        self.urls, self._commands = list(commands), [[*command, *flags] for command in commands.values()]
        self.members = [None] * members
        self.start(*range(members))

    @property
    def flag(self):
        return f"--etcd={','.join(self.urls)}"

    def start(self, *indexes):
        for index in indexes:
            self.members[index] = self._processes.start(*self._commands[index], env=VARIABLES)
        for index in indexes:
            wait_until(lambda index=index: self._answers(index))

    def ask(self, method, member=0, **request):
        fields = {
            name: b64encode(value).decode() if isinstance(value, bytes) else value for name, value in request.items()
        }
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._context)
        )
        with opener.open(f"{self.urls[member]}/v3/{method}", json.dumps(fields).encode(), timeout=10) as response:
            return json.load(response)

    def everything(self):
        found = self.ask("kv/range", key=b"\0", range_end=b"\0").get("kvs", ())
        return {b64decode(item["key"]): b64decode(item.get("value", "")) for item in found}

    def leader(self):
        statuses = [self.ask("maintenance/status", member) for member in range(len(self.members))]
        return next(index for index, each in enumerate(statuses) if each["leader"] == each["header"]["member_id"])

    def _answers(self, member):
        assert self.members[member].process.poll() is None, self.members[member].stderr
        with suppress(OSError):
            return self.ask("kv/range", member, key=b"any")
