"""One rank of a test:  worker.py ROUTE BACKEND FAULT SIZE

It prints the sum of all ranks' numbers. With a fault, the last rank of the first attempt kills itself once the others
wait for it. They tell it so through files, which work whatever has become of the library under test.
"""

import math
import os
import signal
import sys
import time
from pathlib import Path

os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import rdzv

ROUTE, BACKEND, FAULT, SIZE = *sys.argv[1:4], int(sys.argv[4])
DEVICE = torch.device("cuda", 0) if BACKEND == "nccl" else torch.device("cpu")
BOUND = {"device_id": DEVICE} if BACKEND == "nccl" else {}
GRACE = 10
ATTEMPTS = 5

if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)  # or a DeviceMesh would take the GPU of LOCAL_RANK


def reach(place, rank):
    if FAULT == "none" or place != FAULT or Path("killed").exists():
        return
    Path(f"reached-{rank}").touch()
    if rank == SIZE - 1:
        while len(list(Path().glob("reached-*"))) < SIZE:
            time.sleep(0.01)
        time.sleep(0.5)  # nothing shows that they have entered the call, and the test holds either way
        Path("killed").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)


def reach_connection_before(owner, name):
    """Both functions that connect take the rank second."""
    connect = getattr(owner, name)

    def connect_or_die(size, rank, *rest, **options):
        reach("connection", rank)
        return connect(size, rank, *rest, **options)

    setattr(owner, name, connect_or_die)


def numbers(rank):
    return torch.full([1000], rank + 1.0).to(DEVICE)  # On the stand-in, only copies are real.


def reduce_with_pytorch():
    rank, groups = dist.get_rank(), [None]
    if FAULT == "new_group":  # the last rank is waited for by a member and by one that is none
        reach(FAULT, rank)
        pair = dist.new_group([1, SIZE - 1])
        if rank:
            dist.all_reduce(numbers(rank), group=pair)
    if FAULT == "sub-mesh":  # rank 0 shares neither group with the last rank
        mesh = init_device_mesh(DEVICE.type, (2, SIZE // 2))
        groups = [mesh.get_group(1), mesh.get_group(0)]
    for place in (None, FAULT):  # the first round makes the connections
        total = numbers(rank)
        reach(place, rank)
        for group in groups:
            dist.all_reduce(total, group=group)
        values = set(total.tolist())
    return rank, values


def report(rank, values):
    os.write(1, f"<rank {rank}: {values}, {'after' if Path('killed').exists() else 'with no'} failure>\n".encode())


def by_environment():
    dist.init_process_group(BACKEND, **BOUND)
    result = reduce_with_pytorch()
    dist.barrier()
    report(*result)
    dist.destroy_process_group()


def by_url():
    import rdzv.handoff.torch  # noqa: F401

    errors = []
    for _ in range(ATTEMPTS):
        try:
            dist.init_process_group(BACKEND, f"rdzv:///job?failure_grace={GRACE}", world_size=SIZE, **BOUND)
            result = reduce_with_pytorch()
            dist.barrier()
            return report(*result)
        except RuntimeError as error:
            print(error, file=sys.stderr)
            errors.append(error)  # as many scripts do, which keeps the failed call's variables alive
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    sys.exit("no attempt succeeded")


def by_group(group):
    from rdzv.handoff.torch import init_process_group

    bound = BOUND if FAULT == "sub-mesh" else {}  # so that the mesh is made by splits
    init_process_group(group, BACKEND, failure_grace=GRACE, **bound)
    result = reduce_with_pytorch()
    assert not any(map(math.isnan, result[1])) or os._exit(3)  # the stand-in's undefined data
    group.barrier()
    dist.destroy_process_group()
    return result


def by_communicator(group):
    from nccl.core import SUM

    from rdzv.handoff import nccl

    with nccl.communicator(group, failure_grace=GRACE) as communicator:
        for place in (None, FAULT):
            total = numbers(group.rank)
            reach(place, group.rank)
            communicator.allreduce(total, total, SUM)
            values = set(total.tolist())
    return group.rank, values


def in_elastic_loop(reduce):
    with rdzv.join("job", size=SIZE) as group:
        for _ in range(ATTEMPTS):
            try:
                report(*reduce(group))
                return group.close()
            except Exception as error:
                print(repr(error), file=sys.stderr)
                group = group.rejoin()
        sys.exit("no attempt succeeded")


if ROUTE == "communicator":
    from nccl.core import Communicator

    reach_connection_before(Communicator, "init")
    in_elastic_loop(by_communicator)
else:
    reach_connection_before(dist.distributed_c10d, "_new_process_group_helper")
    {"env": by_environment, "url": by_url, "group": lambda: in_elastic_loop(by_group)}[ROUTE]()
