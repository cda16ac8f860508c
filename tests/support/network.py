"""Hosts in network namespaces of their own, joined by a bridge in another. Nothing leads out of them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

SUBNET = "10.213.0"


def ip(namespace, *arguments):
    subprocess.run(["ip", "-n", namespace, *arguments], check=True)


def inside(namespace):
    return ["ip", "netns", "exec", namespace]


def with_hosts_file(file, text):
    """After `inside`, which gives the command mounts of its own."""
    file.write_text(f"127.0.0.1 localhost\n{text}")
    return ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file]


@contextmanager
def bridged_hosts(count):
    """The hub's namespace, at .1, and those of the hosts, from .10."""
    names = hub, *hosts = [f"rdzv-{os.getpid()}-{name}" for name in ("hub", *range(count))]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", hub], capture_output=True).returncode:
        pytest.skip("making network namespaces needs iproute2 and root")
    try:
        ip(hub, "link", "set", "lo", "up")
        ip(hub, "link", "add", "bridge0", "up", "type", "bridge")
        ip(hub, "address", "add", f"{SUBNET}.1/24", "dev", "bridge0")
        for index, host in enumerate(hosts):
            subprocess.run(["ip", "netns", "add", host], check=True)
            ip(hub, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host)
            ip(hub, "link", "set", f"port{index}", "master", "bridge0", "up")
            ip(host, "address", "add", f"{SUBNET}.{10 + index}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip(host, "link", "set", device, "up")
        yield hub, hosts
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def address_of(index):
    """Of a host, or of the hub for None."""
    return f"{SUBNET}.{1 if index is None else 10 + index}"


def drop_packets(namespace, address, device="eth0"):
    """What it sends there is lost with no error, since it goes to a card that does not exist."""
    ip(namespace, "neigh", "replace", address, "lladdr", "02:00:00:00:00:01", "nud", "permanent", "dev", device)


def pass_packets(namespace, address, device="eth0"):
    ip(namespace, "neigh", "delete", address, "dev", device)


def pids_in(namespace):
    return subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True).stdout.split()
