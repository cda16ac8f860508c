"""The CPUs near each worker's GPU, for `--numa-binding`. The modes are torchrun's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from rendezvous.agent.plan.devices import output_of, pci_addresses, visible_gpus

MODES = ("node", "socket", "exclusive", "core-complex")

SYSFS = Path("/sys")


def cpus_by_slot(mode: str, slots: int) -> list[list[int]]:
    """Raises `ValueError` if a worker would have no GPU or no CPU."""
    try:
        nodes = [_node_of(bus_id) for bus_id in pci_addresses() or _addresses_from_nvidia_smi()]
        if len(nodes) < slots:
            raise ValueError(f"each of {slots} workers needs a GPU, and PyTorch or nvidia-smi shows {len(nodes)}")
        chosen = [
            _cpus(mode, node, nodes[:slot].count(node), nodes.count(node)) for slot, node in enumerate(nodes[:slots])
        ]
        if [] in chosen:
            raise ValueError(f"this process may use too few of the CPUs near GPU {chosen.index([])}")
    except (OSError, ValueError) as problem:
        raise ValueError(f"--numa-binding: {problem}") from None
    return chosen


def _addresses_from_nvidia_smi() -> list[str]:
    """For workers with no PyTorch, or an old one. Its indexes follow the bus, and CUDA's do only among equal GPUs."""
    listing = output_of("nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader")
    gpus = [fields for line in listing.splitlines() if len(fields := line.replace(",", " ").split()) == 3]
    described = re.findall(r"(?m)^GPU (\d+): (.*) \(UUID.*((?:\n +MIG .*)*)", output_of("nvidia-smi", "-L"))
    instances = {index: re.findall(r"MIG-[^)\s]+", lines) for index, _, lines in described}
    visible = visible_gpus()
    names = [index for index, _, _ in gpus] if visible is None else visible
    is_in_bus_order = (
        len({model for _, model, _ in described}) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    )
    if not is_in_bus_order and any(map(str.isdigit, names)):
        raise ValueError("the GPUs differ, so CUDA may number them otherwise: set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return [
        address
        for name in names
        for index, uuid, address in gpus
        if name == index or any(each.startswith(name) for each in (uuid, *instances.get(index, ())))
    ]


def _node_of(bus_id: str) -> int:
    """nvidia-smi writes the domain with eight digits. A machine of one node has -1."""
    domain, _, rest = bus_id.lower().partition(":")
    return max(int((SYSFS / f"bus/pci/devices/{int(domain, 16):04x}:{rest}/numa_node").read_text()), 0)


def _cpus(mode: str, node: int, position: int, gpus: int) -> list[int]:
    """For the GPU at `position` among the `gpus` of its node."""
    allowed = os.sched_getaffinity(0)
    near = sorted(_cpu_list(SYSFS / f"devices/system/node/node{node}/cpulist") & allowed)
    if mode == "node" or not near:
        return near
    if mode == "socket":
        return [cpu for cpu in sorted(allowed) if _socket_of(cpu) == _socket_of(near[0])]
    if mode == "core-complex":
        complexes = sorted(_grouped(near, _last_cache_of), key=len, reverse=True)
        return complexes[position % len(complexes)]
    cores = _grouped(near, lambda cpu: _cpu_folder(cpu) / "topology/thread_siblings_list")
    each, extra = divmod(len(cores), gpus)
    first = position * each + min(position, extra)
    return sorted(cpu for core in cores[first : first + each + (position < extra)] for cpu in core) if each else []


def _grouped(cpus: list[int], list_of_peers: Callable[[int], Path]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(min(_cpu_list(list_of_peers(cpu))), []).append(cpu)
    return [groups[first] for first in sorted(groups)]


def _last_cache_of(cpu: int) -> Path:
    caches = {int((each / "level").read_text()): each for each in (_cpu_folder(cpu) / "cache").glob("index*")}
    return caches[max(caches)] / "shared_cpu_list"


def _socket_of(cpu: int) -> int:
    return int((_cpu_folder(cpu) / "topology/physical_package_id").read_text())


def _cpu_folder(cpu: int) -> Path:
    return SYSFS / f"devices/system/cpu/cpu{cpu}"


def _cpu_list(file: Path) -> set[int]:
    """It reads as `0-3,8`."""
    spans = (span.split("-") for span in file.read_text().replace(",", " ").split())
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
