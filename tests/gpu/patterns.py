"""An `env://` script for three ranks: `patterns.py BACKEND PATTERN...`. It runs each pattern in turn.

A pattern is one step of training. Most have a `hold()`, where rank 2 stops in the second step until the FIFO `release`
is written to. The healthy ones go on until a file of their name is there.
"""

import ctypes
import io
import os
import sys
import threading
import time
from datetime import timedelta
from functools import cache
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

BACKEND, *PATTERNS = sys.argv[1:]
RANK, SIZE = int(os.environ["RANK"]), 3
SECOND = 10**9  # roughly, in a GPU's cycles
is_armed = False


def hold():
    if is_armed and RANK == 2:
        print(f"holding in {pattern}")
        with open("release") as fifo:  # held
            fifo.read()


def ones(*shape):
    return torch.ones(shape or 3).cuda()


def reduce(group=None):
    dist.all_reduce(total := ones(), group=group)
    return total[0].item()


@cache
def group_of(*ranks, backend=None, which=0):
    group = dist.new_group(list(ranks) or None, backend=backend)
    if not ranks or RANK in ranks:
        dist.all_reduce(torch.ones(1) if backend else ones(), group=group)
    return group


def ring():
    operations = [dist.P2POp(dist.isend, ones(), (RANK + 1) % SIZE), dist.P2POp(dist.irecv, ones(), (RANK - 1) % SIZE)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    torch.cuda.synchronize()


@cache
def graph_of(group=None):
    reduce(group)
    graph, total = torch.cuda.CUDAGraph(), ones()
    with torch.cuda.graph(graph):
        dist.all_reduce(total, group=group)
    return graph, total


# Rank 2 holds the others up.


def plain():
    hold()
    reduce()


def after_a_batch():
    ring()
    plain()


def batch():
    hold()
    ring()


def chain_of_sends():
    """There are more collectives than sends, so a count of sends is below that of collectives."""
    hold()
    if RANK < 2:
        dist.recv(ones(), RANK + 1)
    if RANK > 0:
        dist.send(ones(), RANK - 1)
    torch.cuda.synchronize()


def coalesced():
    hold()
    with dist._coalescing_manager(device=torch.device("cuda", 0)):
        dist.all_reduce(first := ones())
        dist.all_reduce(ones())
    first[0].item()


def receive_posted_ahead():
    work = dist.irecv(ones(), 1) if RANK == 2 and is_armed else None
    plain()
    if RANK == 1:
        dist.send(ones(), 2)
    elif RANK == 2:
        (work or dist.irecv(ones(), 1)).wait()


def a_waiter_saves():
    hold()
    dist.all_reduce(total := ones())
    torch.save(total, io.BytesIO()) if RANK == 0 else total[0].item()


def a_waiter_holds_the_gil():
    hold()
    dist.all_reduce(total := ones())
    ctypes.PyDLL(None).cudaDeviceSynchronize() if RANK == 0 else total[0].item()


def first_use_of_a_group():
    """With no `device_id`, it connects before it records anything."""
    group = dist.new_group()
    hold()
    nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda(), process_group=group)


def functional_collective():
    hold()
    functional.all_reduce(ones(), "sum", dist.group.WORLD).wait().cpu()


def gather():
    hold()
    dist.gather(ones(), [ones() for _ in range(SIZE)] if RANK == 0 else None)


def all_to_all():
    hold()
    dist.all_to_all_single(received := ones(), ones())
    received.tolist()


def barrier():
    hold()
    dist.barrier()


def polling():
    hold()
    work = dist.all_reduce(ones(), async_op=True)
    while not work.is_completed():
        time.sleep(0.01)


def another_thread():
    hold()
    (thread := threading.Thread(target=reduce)).start()
    thread.join()


def through_gloo_and_a_subgroup():
    side, pair = group_of(backend="gloo"), group_of(1, 2)
    hold()
    if RANK:
        reduce(pair)
    dist.barrier(side)


def replayed_graph():
    graph, _ = graph_of()
    hold()
    graph.replay()
    torch.cuda.synchronize()


@cache
def model_for(kind):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).cuda(), dist.init_device_mesh("cuda", (SIZE,))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(kind):
    model, optimizer = model_for(kind)
    hold()
    (loss := model(ones(2, 6)).sum()).backward()
    optimizer.step()
    loss.item()


def ddp():
    train("ddp")


def fsdp2():
    train("fsdp2")


def tensor_parallel():
    train("tensor parallel")


@cache
def schedule():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(
        nn.Linear(2, 2).cuda(), RANK, SIZE, torch.device("cuda", 0), *[ones(1, 2).requires_grad_()] * 2
    )
    return Schedule1F1B(stage, SIZE, loss_fn=lambda output, _: output.sum())


def pipeline():
    steps, side = schedule(), group_of(backend="gloo")
    hold()
    # The stages exchange their shapes once, as objects, whose sizes the stand-in cannot compute.
    send, receive = dist.send_object_list, dist.recv_object_list
    with patch.multiple(
        dist,
        send_object_list=lambda objects, dst, **_: send(objects, dst, side),
        recv_object_list=lambda objects, src, **_: receive(objects, src, side),
    ):
        steps.step(*[ones(SIZE, 2)] * (RANK == 0), target=ones(SIZE, 2) if RANK == 2 else None)
    torch.cuda.synchronize()


# These never go on.


def opposite_orders():
    groups = [group_of(which=1), group_of(which=2)]
    for group in groups[:: -1 if is_armed and RANK == 2 else 1]:
        dist.all_reduce(total := ones(), group=group)
    total[0].item()


def stuck_network():
    """Rank 2's GPU never gets to a collective that all have begun."""
    torch.cuda._sleep(600 * SECOND * (is_armed and RANK == 2))
    dist.all_reduce(total)
    total[0].item()


def stuck_gpu():
    torch.cuda._sleep(600 * SECOND * (is_armed and RANK == 2))
    reduce()


def culprit_holds_the_gil():
    if is_armed and RANK == 2:
        ctypes.PyDLL(None).sleep(600)
    reduce()


# The job is healthy.


def goes_on():
    print(f"healthy in {pattern}") if is_armed else None
    return is_armed and not os.path.exists(pattern)


def beside_gloo(step):
    """Rank 2 waits on gloo while the others train. They take no other way to agree on the end."""
    side, pair, go = group_of(backend="gloo"), group_of(0, 1), ones(1)
    while RANK < 2:
        go.copy_(torch.tensor([float(RANK == 0 and goes_on())]))
        if not step(go, pair):
            break
        time.sleep(0.1)
    dist.barrier(side)


def healthy_evaluation():
    beside_gloo(lambda go, pair: dist.all_reduce(go, group=pair) or go.item())


def healthy_sends():
    def step(go, pair):
        dist.batch_isend_irecv([dist.P2POp(dist.irecv if RANK else dist.isend, go, 1 - RANK, pair)])[0].wait()
        return go.item()

    beside_gloo(step)


def healthy_replays():
    def step(go, pair):
        graph, total = graph_of(pair)
        total[:1].copy_(go)
        graph.replay()
        return total[0].item()

    beside_gloo(step)


def healthy_pause():
    """With a batch behind it, and operations that are posted and that nobody waits for."""
    ring()
    works = [dist.irecv(ones(), 1)] if RANK == 2 and is_armed else []
    works += [dist.all_reduce(ones(), group=group_of(0, 1), async_op=True)] if RANK == 0 else []
    for _ in iter(goes_on, False):
        time.sleep(0.2)
    if RANK == 1:
        dist.send(ones(), 2)
        dist.all_reduce(ones(), group=group_of(0, 1), async_op=True).wait()
    elif RANK == 2 and not works:
        dist.recv(ones(), 1)
    for work in works:
        work.wait()


def healthy_long_kernel():
    goes_on()
    torch.cuda._sleep(5 * SECOND * is_armed)
    torch.cuda.synchronize()


def healthy_far_ahead():
    goes_on()
    for _ in range(20 * is_armed):
        torch.cuda._sleep(SECOND // 4)
        dist.all_reduce(total)
    torch.cuda.synchronize()


def healthy_capture():
    """A collective is unfinished, and the thread stands in a call of PyTorch's: all that invites a look."""
    work = dist.all_reduce(total, async_op=True) if RANK == 0 else None
    with torch.cuda.stream(torch.cuda.Stream()):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        wait = ctypes.CDLL(None).sleep
        wait(4 * goes_on())
        total.clone()
        graph.capture_end()
    (work or dist.all_reduce(total, async_op=True)).wait()


def straggler():
    go = 1
    while go:
        time.sleep(0.3 if RANK == 2 else 0.03)
        dist.all_reduce(going := torch.tensor([float(is_armed and not os.path.exists(pattern))]).cuda())
        go = going.item()


os.environ |= {"NCCL_HOSTID": f"rank-{RANK}", "LOCAL_RANK": "0"}  # NCCL refuses two ranks on one GPU of one host.
if os.environ.get("AS_ON_ROCM"):
    torch.version.hip = "7.0"
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: os.abort()
if os.environ.get("WITH_ANOTHER_RECORDER"):
    del torch._C._distributed_c10d._dump_nccl_trace_json, torch._C._distributed_c10d._dump_fr_trace_json
torch.cuda.set_device(0)
dist.init_process_group(BACKEND, timeout=timedelta(seconds=120))
total = ones()
group_of(0, 1)
for _ in range(5):
    reduce()
for pattern in PATTERNS:
    for is_armed in (False, True):
        if is_armed and os.environ.get("BACKEND_TIMEOUT"):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=int(os.environ["BACKEND_TIMEOUT"])))
        globals()[pattern]()
        reduce()
print("done")
graph_of.cache_clear()
dist.destroy_process_group()
