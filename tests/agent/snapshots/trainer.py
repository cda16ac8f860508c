"""A training with all that a snapshot must keep: dropout, batch statistics, a schedule, and a loader with a state.

Its checkpoint is all that PyTorch's own tools can keep, and only if `--checkpoint-every` is given.
"""

import argparse
import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn

import rdzv
from rdzv.handoff.torch import Snapshots

parser = argparse.ArgumentParser()
parser.add_argument("--kind", default="ddp", choices=["ddp", "plain ddp", "fsdp2"])
parser.add_argument("--steps", type=int, default=10**9, help="it also ends once the file `finish` exists")
parser.add_argument("--every", type=int)
parser.add_argument("--pause", type=float, default=0.01)
parser.add_argument("--ballast", type=int, default=0, help="megabytes more in each snapshot")
parser.add_argument("--checkpoint-every", type=int)
parser.add_argument("--tells-checkpoint", action="store_true")
parser.add_argument("--loader-by-rank", action="store_true")
parser.add_argument("--stops", choices=["by itself", "by a handler"])
args = parser.parse_args()


class Loader:
    def __init__(self):
        self.position = rank * args.loader_by_rank

    def next(self):
        self.position += 1
        return torch.randn(24, 8, generator=torch.Generator().manual_seed(self.position))[rank::size]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def say(text):
    os.write(1, f"generation {generation}: rank {rank} of {size} (pid {os.getpid()}) {text}\n".encode())


def make_model():
    torch.manual_seed(0)
    width = int(Path("width").read_text()) if Path("width").exists() else 17
    # A bias before a norm has no gradient but rounding, which Adam would blow up where that may differ.
    first = nn.Linear(8, width, bias=args.kind != "plain ddp")
    model = nn.Sequential(first, nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Tanh(), nn.Linear(width, 1))
    if args.ballast:
        model.register_buffer("ballast", torch.zeros(args.ballast * 2**20, dtype=torch.uint8))
    if args.kind != "fsdp2":
        options = {"find_unused_parameters": args.kind == "ddp", "broadcast_buffers": not args.ballast}
        return nn.parallel.DistributedDataParallel(model, **options)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (size,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def obey_files(step):
    """`hold-G-STEP` keeps a generation after that step until it is removed, and `poison-STEP` fails each there."""
    if (hold := Path(f"hold-{generation}-{step}")).exists():
        say(f"holds after step {step}")
        while hold.exists():
            time.sleep(0.01)
    if Path(f"poison-{step}").exists() and rank == 0:
        raise ValueError("bad state")


def train(group):
    model, loader = make_model(), Loader()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    named = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(rank + 1)
    checkpoint = torch.load("checkpoint") if Path("checkpoint").exists() else {"step": 0}
    snapshots = Snapshots(group, every=args.every, **named)
    last = snapshots.restore(**{"checkpoint_step": checkpoint["step"]} if args.tells_checkpoint else {})
    say(f"restored {last}")
    if last is None:
        last = checkpoint.pop("step")
        for name, state in checkpoint.items():
            named[name].load_state_dict(state)

    for step in range(last + 1, args.steps + 1):
        obey_files(step - 1)
        batch = loader.next() + 0.1 * random.random() + 0.1 * numpy.random.rand()
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()
        optimizer.step()
        schedule.step()
        if args.ballast:
            assert set(model.module.ballast[:: 2**12].tolist()) == {(step - 1) % 256}, "a snapshot was torn"
            model.module.ballast.fill_(step % 256)
        time.sleep(args.pause)
        say(f"did step {step}")
        snapshots.save(step)
        if args.checkpoint_every and step % args.checkpoint_every == 0 and rank == 0:
            torch.save({"step": step} | {name: each.state_dict() for name, each in named.items()}, "draft")
            os.replace("draft", "checkpoint")
        if args.stops == "by itself" and group.should_stop(step):
            sys.exit()
        dist.all_reduce(is_over := torch.tensor(int(Path("finish").exists())))
        if is_over:
            break
    weights = [each.full_tensor() if args.kind == "fsdp2" else each for each in model.parameters()]
    flat = torch.cat([each.detach().flatten() for each in weights])
    statistics = b"".join(each.numpy().tobytes() for each in model.buffers())
    say(f"ended with {hashlib.sha256(flat.numpy().tobytes() + statistics).hexdigest()[:16]}, sum {flat.sum():.7f}")


dist.init_process_group("gloo")
rank, size, generation = dist.get_rank(), dist.get_world_size(), os.environ.get("RDZV_GENERATION")
if args.stops == "by a handler":
    signal.signal(signal.SIGTERM, lambda *_: (say("got TERM"), os._exit(0)))
with rdzv.join() as group:
    train(group)
dist.destroy_process_group()
