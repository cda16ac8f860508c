"""An etcd cluster on loopback."""

from __future__ import annotations

from pathlib import Path

from rdzv.host import free_port

VARIABLES = {"ETCD_UNSUPPORTED_ARCH": "arm64"}  # etcd 3.4 runs there only if it is told that it may


def cluster_commands(folder: Path, members: int = 3, scheme: str = "http") -> dict[str, list[str]]:
    """Each member's command, by the URL for its clients."""
    ports: set[int] = set()
    while len(ports) < 2 * members:
        ports.add(free_port())
    peers = {f"etcd{index}": f"http://127.0.0.1:{ports.pop()}" for index in range(members)}
    commands = {}
    for name, peer in peers.items():
        url = f"{scheme}://127.0.0.1:{ports.pop()}"
        flags = {
            "name": name,
            "data-dir": folder / name,
            "initial-cluster": ",".join(map("=".join, peers.items())),
            **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), url),
            **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peer),
        }
        commands[url] = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
    return commands
