"""A real etcd cluster on loopback."""

import json
import re
import ssl
import urllib.request
from base64 import b64decode, b64encode
from contextlib import suppress

from loadtest.etcd import VARIABLES, cluster_commands
from tests.support.processes import ROOT
from tests.support.programs import need
from tests.support.waiting import wait_until

NO_GATEWAY = "--enable-grpc-gateway=false"
PROGRAMS = {"system": "etcd", "conda-forge": str(ROOT / ".tools/etcd/bin/etcd")}  # .ci/run installs both


class Etcd:
    def __init__(self, processes, members=3, *flags, tls=None, needs_certificate=True, program="etcd"):
        """`tls` is a `Certificates`, and `needs_certificate` whether clients must then show one too."""
        need(program)
        self._processes, self._context = processes, None
        self._has_auth, self._has_gateway = False, NO_GATEWAY not in flags
        if tls:
            flags += ("--client-cert-auth", f"--trusted-ca-file={tls.ca}") if needs_certificate else ()
            flags += (f"--cert-file={tls.server}", f"--key-file={tls.server}")
            self._context = ssl.create_default_context(cafile=tls.ca)
            self._context.load_cert_chain(tls.client)
        commands = cluster_commands(processes.folder, members, "https" if tls else "http")
        self.urls, self._commands = list(commands), [[program, *each[1:], *flags] for each in commands.values()]
        self.members, self._own_logins = [None] * members, [0] * members
        self.start(*range(members))

    @property
    def flag(self):
        return f"--etcd={','.join(self.urls)}"

    def start(self, *indexes):
        for index in indexes:
            self.members[index] = self._processes.start(*self._commands[index], env=VARIABLES)
            self._own_logins[index] = 0
        for index in indexes:
            wait_until(lambda index=index: self._answers(index))

    def ask(self, method, member=0, **request):
        fields = {
            name: b64encode(value).decode() if isinstance(value, bytes) else value for name, value in request.items()
        }
        headers = {}
        if self._has_auth:
            login = self._fetch(member, "v3/auth/authenticate", {"name": "root", "password": "root"})
            headers["Authorization"] = json.loads(login)["token"]
            self._own_logins[member] += 1
        return json.loads(self._fetch(member, f"v3/{method}", fields, headers))

    def add_user(self, name, password, prefix, permission="READWRITE"):
        """With a role of the same name, which covers the keys under `prefix` and no others."""
        self.ask("auth/user/add", name=name, password=password)
        self.ask("auth/role/add", name=name)
        self.ask("auth/user/grant", user=name, role=name)
        self.grant(name, prefix, permission)

    def grant(self, role, prefix, permission):
        start, end = (b64encode(f"{prefix}{last}".encode()).decode() for last in "/0")
        self.ask("auth/role/grant", name=role, perm={"permType": permission, "key": start, "range_end": end})

    def enable_auth(self):
        """From here on, `ask` acts as root."""
        self.add_user("root", "root", "")
        self.ask("auth/enable")
        self._has_auth = True

    def disable_auth(self):
        self.ask("auth/disable")
        self._has_auth = False

    def logins(self, member=0):
        """How many others have tried to log in at this member since it started."""
        metrics = self._fetch(member, "metrics")
        count = re.search(r'^grpc_server_started_total{grpc_method="Authenticate".* (\d+)$', metrics, re.MULTILINE)[1]
        return int(count) - self._own_logins[member]

    def everything(self):
        found = self.ask("kv/range", key=b"\0", range_end=b"\0").get("kvs", ())
        return {b64decode(item["key"]): b64decode(item.get("value", "")) for item in found}

    def leader(self):
        statuses = [self.ask("maintenance/status", member) for member in range(len(self.members))]
        return next(index for index, each in enumerate(statuses) if each["leader"] == each["header"]["member_id"])

    def _answers(self, member):
        assert self.members[member].process.poll() is None, self.members[member].stderr
        with suppress(OSError):
            return self.ask("kv/range", member, key=b"any") if self._has_gateway else self._fetch(member, "version")

    def _fetch(self, member, path, body=None, headers=()):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._context)
        )
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.urls[member]}/{path}", data, dict(headers))
        with opener.open(request, timeout=10) as response:
            return response.read().decode()
