"""An `env://` script for four ranks: `hanging_worker.py BACKEND FAULT...`. It has each fault in turn, in generation 1.

Rank 2 is the culprit, and goes on when the FIFO `release` is written to. Tests find lines by their comments.
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

BACKEND, *FAULTS = sys.argv[1:]
RANK = int(os.environ["RANK"])
IS_CULPRIT = RANK == 2
DEVICE = "cpu" if BACKEND == "gloo" else "cuda:0"
if os.path.exists("hung-before"):
    FAULTS = []


def hold():
    if IS_CULPRIT:
        with open("release") as fifo:  # held
            fifo.read()


def step(group=None):
    dist.all_reduce(total := torch.ones(1).to(DEVICE), group=group)  # step
    return total.item()  # on NCCL the wait is here


def asleep():
    hold()


def chain():
    hold()
    if RANK in (2, 3):
        step(PAIR)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3 and IS_CULPRIT:
            with open("release") as fifo:  # in the loader
                fifo.read()
        return index


def loader():
    for _ in torch.utils.data.DataLoader(Shards(), num_workers=2, multiprocessing_context="fork"):
        step()


def gil():
    if IS_CULPRIT:
        libc = ctypes.PyDLL(None)
        descriptor = libc.open(b"release", os.O_RDONLY)  # with the GIL
        assert descriptor >= 0, "the probe has interrupted a system call"
        os.read(descriptor, 1)
        os.close(descriptor)


def stopped():
    if IS_CULPRIT:
        print(f"stopping pid {os.getpid()}")
        os.kill(os.getpid(), signal.SIGSTOP)


def recv():
    hold()
    if IS_CULPRIT:
        dist.send(torch.ones(1).to(DEVICE), 1)
    elif RANK == 1:
        dist.recv(torch.ones(1).to(DEVICE), 2)


def irecv():
    hold()
    if IS_CULPRIT:
        dist.send(torch.ones(1).to(DEVICE), 1)
    elif RANK == 1:
        dist.irecv(torch.ones(1).to(DEVICE), 2).wait()


def backward():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(DEVICE))
    loss = model(torch.ones(2).to(DEVICE)).sum()
    hold()
    loss.backward()  # backward


def never_sent():
    if IS_CULPRIT:
        dist.recv(torch.ones(1).to(DEVICE), 1)  # never sent


def mismatch():
    if IS_CULPRIT:
        dist.broadcast(torch.ones(1).to(DEVICE), 0)  # mismatch
        torch.zeros(1).to(DEVICE).item()


def leaves():
    if IS_CULPRIT:
        dist.destroy_process_group()
        sys.exit(0)


def slow():
    """It ends when the file `finish` is there."""
    finish = torch.zeros(1).to(DEVICE)
    while not finish.item():
        time.sleep(0.4 if IS_CULPRIT else 0.05)
        dist.all_reduce(finish := torch.tensor([float(os.path.exists("finish"))], device=DEVICE))


def all_busy():
    print("busy")
    for _ in iter(lambda: os.path.exists("compiled"), True):
        time.sleep(0.02)


def only_sends():
    """Ranks 0 and 1 pass a tensor to and fro, while the others wait for them."""
    finish = torch.zeros(1).to(DEVICE)
    print("sending")
    while RANK < 2 and not finish.item():
        if RANK == 0:
            time.sleep(0.1)
            dist.send(finish.copy_(torch.tensor(os.path.exists("sent"))), 1)
        else:
            dist.recv(finish, 0)


def again():
    """The new groups have the names of the old ones."""
    global PAIR
    for _ in range(300):
        step()
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, init_method=f"file://{os.getcwd()}/store", rank=RANK, world_size=4)
    PAIR = dist.new_group([2, 3])
    if "asleep" in FAULTS:
        hold()


def only_begun():
    work = None if IS_CULPRIT else dist.all_reduce(torch.ones(1).to(DEVICE), async_op=True)
    all_busy()
    (work or dist.all_reduce(torch.ones(1).to(DEVICE), async_op=True)).wait()


def waits_for_a_child():
    os.posix_spawnp(
        "sh",
        ["sh", "-c", "echo busy; until [ -e compiled ]; do printf %2000s >/dev/null; sleep 0.05; done"],
        os.environ,
    )
    os.wait()


os.environ["NCCL_HOSTID"] = f"rank-{RANK}"  # NCCL refuses two ranks on one GPU of one host.
os.environ["LOCAL_RANK"] = "0"
if "init" in FAULTS:
    FAULTS.remove("init")
    hold()
dist.init_process_group(BACKEND, timeout=timedelta(seconds=120))
PAIR = dist.new_group([2, 3])
step()
if seconds := FAULTS and os.environ.get("BACKEND_TIMEOUT"):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=int(seconds)))
for fault in FAULTS:
    if os.environ.get("HANGS_ONCE"):
        open("hung-before", "w").close()
    globals()[fault]()
    step()
    print(f"past {fault}")
dist.destroy_process_group()
