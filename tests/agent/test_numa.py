"""`--numa-binding`, on a made-up machine of 2 sockets, 4 nodes, 8 caches, 16 cores and 32 threads."""

import os

import pytest

from rendezvous.agent.plan import numa
from tests.support.processes import python

GPU_NODES = (1, 1, 1, 2)
# What `nvidia-smi -L` printed on a host with one MIG instance, from a public guide to MIG.
LISTING = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-42db43a1-526e-626d-ff2d-456bf26d9df0)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-143a66c4-bd69-7559-8898-26f9886a2a56)
  MIG 3g.20gb     Device  0: (UUID: MIG-b065e8ea-01ff-598f-83fd-3eea1f2869b9)
GPU 2: NVIDIA A100-SXM4-40GB (UUID: GPU-7d9ad99b-3d06-cf12-bab8-e1f31672e01f)
GPU 3: NVIDIA A100-SXM4-40GB (UUID: GPU-7cf6fcb8-d173-0224-618c-4813e24a3383)"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def install_gpus(folder, monkeypatch, nodes):
    lines = [f"{index}, GPU-{index}abc, 00000000:1{'ABCD'[index]}:00.0" for index in range(len(nodes))]
    write(
        folder / "nvidia-smi",
        f'#!/bin/sh\n[ "$1" = -L ] && exec cat {folder}/listing\n' + "".join(f"echo {line}\n" for line in lines),
    )
    write(folder / "listing", LISTING)
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for index, node in enumerate(nodes):
        write(folder / f"bus/pci/devices/0000:1{'abcd'[index]}:00.0/numa_node", node)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    install_gpus(tmp_path, monkeypatch, GPU_NODES)
    for node in range(4):
        write(
            tmp_path / f"devices/system/node/node{node}/cpulist",
            f"{4 * node}-{4 * node + 3},{4 * node + 16}-{4 * node + 19}",
        )
    for cpu in range(32):
        core, folder = cpu % 16, tmp_path / f"devices/system/cpu/cpu{cpu}"
        write(folder / "topology/thread_siblings_list", f"{core},{core + 16}")
        write(folder / "topology/physical_package_id", core // 8)
        for level, cores in ((1, [core]), (3, [core & ~1, core | 1])):
            write(folder / f"cache/index{level}/level", level)
            write(folder / f"cache/index{level}/shared_cpu_list", ",".join(f"{each},{each + 16}" for each in cores))
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    monkeypatch.setenv("PYTHON_EXEC", "false")  # It has no PyTorch. `tests/gpu` has the case that does.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))


def with_siblings(*slots):
    return [[*cores, *(core + 16 for core in cores)] for cores in slots]


@pytest.mark.parametrize(
    ("mode", "cores"),
    [
        ("node", [range(4, 8)] * 3 + [range(8, 12)]),
        ("socket", [range(8)] * 3 + [range(8, 16)]),
        ("exclusive", [(4, 5), (6,), (7,), range(8, 12)]),
        ("core-complex", [(4, 5), (6, 7), (4, 5), (8, 9)]),
    ],
)
def test_each_mode(machine, mode, cores):
    assert numa.cpus_by_slot(mode, 4) == with_siblings(*cores)


def test_only_visible_gpus_and_allowed_cpus_count(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3a, 0")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 6, 9})
    assert numa.cpus_by_slot("exclusive", 2) == [[9], [5, 6]]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {9})
    with pytest.raises(ValueError, match="--numa-binding: this process may use too few of the CPUs near GPU 1"):
        numa.cpus_by_slot("node", 2)


def test_a_mig_instance_is_where_its_gpu_is(machine, monkeypatch, tmp_path):
    install_gpus(tmp_path, monkeypatch, (0, 3, 0, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-b065e8ea-01ff-598f-83fd-3eea1f2869b9")
    assert numa.cpus_by_slot("node", 1) == with_siblings(range(12, 16))


def test_an_index_is_not_trusted_among_gpus_that_differ(machine, monkeypatch, tmp_path):
    write(tmp_path / "listing", LISTING.replace("SXM4", "PCIE", 1))
    with pytest.raises(ValueError, match="set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        numa.cpus_by_slot("node", 1)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert numa.cpus_by_slot("node", 1) == with_siblings(range(4, 8))


def test_a_worker_starts_on_its_cpus(processes, monkeypatch):
    install_gpus(processes.folder, monkeypatch, [-1])
    write(processes.folder / "devices/system/node/node0/cpulist", cpu := max(os.sched_getaffinity(0)))
    launcher = """
        import pathlib, rendezvous.agent.plan.numa, rendezvous.cli.main
        rendezvous.agent.plan.numa.SYSFS = pathlib.Path()
        rendezvous.cli.main.main()
    """
    worker = python("import os; print(os.sched_getaffinity(0))")
    assert processes.python(launcher, "run", "--numa-binding", "NODE", *worker).succeeds() == f"{{{cpu}}}\n"
