"""A stand-in for the kubelet, the Job and StatefulSet controllers and the cluster's DNS.

A pod has its own network and host name. A container has its own mounts, is process 1 of its own namespace, and runs
as its manifest's user with only its manifest's variables. Its image is this machine's files.
"""

import base64
import os
import re
import shlex
import signal
import subprocess
import uuid
from pathlib import Path

import psutil

from tests.deploy.manifests import NAMESPACE, of_kind
from tests.support.network import SUBNET, inside
from tests.support.processes import BIN
from tests.support.programs import need
from tests.support.waiting import wait_until

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# The kubelet adds these for a Service named rdzv-server, unless a pod opts out. Here no pod can.
SERVICE_LINKS = {
    "RDZV_SERVER_PORT": "tcp://10.0.0.7:29400",
    "RDZV_SERVER_PORT_29400_TCP": "tcp://10.0.0.7:29400",
    "RDZV_SERVER_SERVICE_HOST": "10.0.0.7",
    "RDZV_SERVER_SERVICE_PORT": "29400",
}
IMAGE = {"PATH": f"{BIN}:{SYSTEM_PATH}", "PYTHONPATH": os.getenv("PYTHONPATH", ""), "PYTHONUNBUFFERED": "1"}
# The checkout may be in a folder that only root can enter, so a container may read what it likes, but not write.
READ_ANYTHING = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")


class Cluster:
    """`objects` are the chart's. Containers start in `workdir`, which all of them share."""

    def __init__(self, processes, network, objects):
        need("unshare", "setpriv", "curl")
        self.processes, self.objects = processes, objects
        self.hub, hosts = network
        self._vacant = [(host, f"{SUBNET}.{10 + index}") for index, host in enumerate(hosts)]
        self.workdir = self.new_folder("workdir")
        self.hosts_file = processes.folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")

    def start_servers(self):
        (servers,) = of_kind(self.objects, "StatefulSet")
        spec, pods = servers["spec"], []
        for index in range(spec["replicas"]):
            pod = Pod(self, f"{servers['metadata']['name']}-{index}", spec["template"], *self._vacant.pop())
            for claim in spec.get("volumeClaimTemplates", ()):
                pod.volumes[claim["metadata"]["name"]] = self.new_folder("claim")
            for service in of_kind(self.objects, "Service"):
                assert service["spec"]["selector"].items() <= pod.labels.items()
                assert all(pod.port(pod.main_spec, p["targetPort"]) == p["port"] for p in service["spec"]["ports"])
                name = service["metadata"]["name"]
                self.add_name(pod, f"{pod.name}.{name}" if name == spec["serviceName"] else name, f".{NAMESPACE}.svc")
            pods.append(pod.start())
        return pods

    def start_job(self, job):
        self._job, self._uid = job, str(uuid.uuid4())
        return [self._job_pod(index, *self._vacant.pop()) for index in range(job["spec"]["parallelism"])]

    def replace(self, pod):
        """With a pod of the same index, at another address."""
        return self._job_pod(int(pod.injected["JOB_COMPLETION_INDEX"]), *self._vacant.pop())

    def _job_pod(self, index, namespace, address):
        name = self._job["metadata"]["name"]
        pod = Pod(self, f"{name}-{index}", self._job["spec"]["template"], namespace, address)
        pod.labels |= {"batch.kubernetes.io/job-name": name, "batch.kubernetes.io/controller-uid": self._uid}
        pod.injected["JOB_COMPLETION_INDEX"] = str(index)
        self.add_name(pod, pod.name)
        if subdomain := self._job["spec"]["template"]["spec"].get("subdomain"):
            self.add_name(pod, f"{pod.name}.{subdomain}")
        return pod.start()

    def add_name(self, pod, name, domain=""):
        others = [line for line in self.hosts_file.read_text().splitlines() if line.split()[1] != name + domain]
        self.hosts_file.write_text("\n".join([*others, f"{pod.address} {name}{domain}", ""]))

    def data(self, kind, name, optional=False):
        found = [each["data"] for each in of_kind(self.objects, kind) if each["metadata"]["name"] == name]
        (data,) = found or [{}] * optional
        return {key: base64.b64decode(value).decode() if kind == "Secret" else value for key, value in data.items()}

    def add_secret(self, name, files):
        data = {key: base64.b64encode(text.encode()).decode() for key, text in files.items()}
        self.objects.append({"kind": "Secret", "metadata": {"name": name}, "data": data})

    def new_folder(self, purpose):
        (folder := self.processes.folder / f"{purpose}-{uuid.uuid4()}").mkdir()
        folder.chmod(0o777)
        return folder


class Pod:
    def __init__(self, cluster, name, template, namespace, address):
        self._cluster, self._namespace, self._spec = cluster, namespace, template["spec"]
        self.name, self.address, self.labels = name, address, dict(template["metadata"]["labels"])
        self.injected = {}
        (self.main_spec,) = self._spec["containers"]
        self.sidecar_spec = self.sidecar = None
        self.volumes = {volume["name"]: self._make_volume(volume) for volume in self._spec.get("volumes", ())}

    def start(self):
        if "initContainers" in self._spec:
            (self.sidecar_spec,) = self._spec["initContainers"]
            assert self.sidecar_spec["restartPolicy"] == "Always"
            self.sidecar = self.run(self.sidecar_spec)
        self.main = self.run(self.main_spec)
        return self

    def run(self, container):
        """Returns when its startup probe has passed."""
        variables = SERVICE_LINKS | self._variables(container)
        words = container["command"] + container.get("args", [])
        command = [expand(word, variables) for word in words]
        user = (self._spec["securityContext"] | container["securityContext"])["runAsUser"]
        child = self._cluster.processes.start(
            *inside(self._namespace),
            *(
                "unshare",
                "--mount",
                "--ipc",
                "--uts",
                "--pid",
                "--fork",
                "sh",
                "-ec",
                self._set_up(container),
                "set-up",
            ),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs", *READ_ANYTHING),
            *("env", "-i", "-C", "/workdir", *map("=".join, (IMAGE | variables).items()), *command),
        )

        def has_started():
            assert child.process.poll() is None, child.stderr
            return self.passes(container, "startupProbe")

        if "startupProbe" in container:
            wait_until(has_started)
        return child

    def passes(self, container, probe):
        request = container[probe]["httpGet"]
        return self.status(self.port(container, request["port"]), request["path"], request.get("scheme", "HTTP")) == 200

    def status(self, port, path, scheme="HTTP"):
        """As asked from the node. Like the kubelet, it checks no certificate and shows none."""
        curl = ["curl", "--silent", "--noproxy", "*", "--output", "/dev/null", "--write-out", "%{http_code}"]
        url = f"{scheme.lower()}://{self.address}:{port}{path}"
        return int(subprocess.run([*inside(self._cluster.hub), *curl, "--insecure", url], capture_output=True).stdout)

    def port(self, container, port):
        return {each["name"]: each["containerPort"] for each in container["ports"]}.get(port, port)

    def delete(self):
        """The sidecar is told last. Returns the main container's exit code."""
        for container in filter(None, (self.main, self.sidecar)):
            if container.process.poll() is None:
                signal_container(container, signal.SIGTERM)
            container.wait()
        return self.main.wait()

    def _make_volume(self, volume):
        folder = self._cluster.new_folder("volume")
        for field, kind, name in (("secret", "Secret", "secretName"), ("configMap", "ConfigMap", "name")):
            if source := volume.get(field):
                data = self._cluster.data(kind, source[name], source.get("optional", False))
                for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                    (folder / item["path"]).write_text(data[item["key"]])
        return folder

    def _variables(self, container):
        fields = {"spec.nodeName": f"node-{self.address}", "status.podIP": self.address}
        fields |= {f"metadata.labels['{label}']": value for label, value in self.labels.items()}
        index = self.injected.get("JOB_COMPLETION_INDEX")
        fields["metadata.annotations['batch.kubernetes.io/job-completion-index']"] = index
        variables = {}
        for variable in container.get("env", ()):
            match variable.get("valueFrom"):
                case None:
                    variables[variable["name"]] = expand(variable["value"], variables)
                case {"fieldRef": {"fieldPath": path}}:
                    variables[variable["name"]] = fields[path]
                case {"configMapKeyRef": source} | {"secretKeyRef": source}:
                    kind = "Secret" if "secretKeyRef" in variable["valueFrom"] else "ConfigMap"
                    data = self._cluster.data(kind, source["name"], optional := source.get("optional", False))
                    if source["key"] in data or not optional:
                        variables[variable["name"]] = data[source["key"]]
        return variables | self.injected

    def _set_up(self, container):
        """A script that makes a root of this machine's folders and the container's volumes, and enters it."""
        root = self._cluster.new_folder("root")
        mounts = {mount["mountPath"]: self.volumes[mount["name"]] for mount in container.get("volumeMounts", ())}
        mounts["/workdir"] = self._cluster.workdir
        steps = [["hostname", self.name], ["mount", "-t", "tmpfs", "-o", "mode=755", "root", root]]
        for entry in Path("/").iterdir():
            if entry.is_symlink():
                steps.append(["ln", "-s", entry.readlink(), f"{root}{entry}"])
            elif entry.is_dir() and str(entry) not in ("/proc", *mounts):
                steps += [["mkdir", f"{root}{entry}"], ["mount", "--rbind", entry, f"{root}{entry}"]]
        for path, folder in mounts.items():
            steps += [["mkdir", "-p", f"{root}{path}"], ["mount", "--bind", folder, f"{root}{path}"]]
        steps += [["mkdir", root / "proc"], ["mount", "-t", "proc", "proc", root / "proc"]]
        steps.append(["mount", "--bind", self._cluster.hosts_file, root / "etc/hosts"])
        if container["securityContext"].get("readOnlyRootFilesystem"):
            steps.append(["mount", "-o", "remount,bind,ro", root / "tmp"])
        lines = [shlex.join(map(str, step)) for step in steps]
        return "\n".join([*lines, f'exec chroot {shlex.quote(str(root))} "$@"'])


def expand(text, variables):
    """In Kubernetes, a variable that is set later, or not at all, stays as it was written. Here that is a mistake."""
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


def signal_container(container, number):
    (first,) = psutil.Process(container.pid).children()
    first.send_signal(number)
