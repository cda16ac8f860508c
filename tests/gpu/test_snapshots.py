"""Snapshots of tensors on a GPU. The worker only copies, since the stand-in's kernels compute nothing."""

import os

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.gpu

WORKER = python("""
    import os, sys, time, torch, rdzv
    from rdzv.handoff.torch import Snapshots

    def filled(value, count):
        return torch.full((count,), float(value)).cuda()

    class Counting(torch.optim.Optimizer):
        def step(self):
            self.state[weight].setdefault("sum", torch.empty(2**19, device="cuda")).copy_(values[step])

    way, values = sys.argv[1], [filled(each, 2**19) for each in range(5)]
    model = torch.nn.Module()
    weight = model.weight = torch.nn.Parameter(filled(0, 4))
    optimizer = Counting([weight], {})
    with rdzv.join() as group:
        snapshots = Snapshots(group, every=1, model=model, optimizer=optimizer)
        if last := snapshots.restore():
            state = optimizer.state[weight]["sum"]
            print("restored", last, state.device.type, {*weight.tolist()}, {*state.tolist()})
            sys.exit()
        for step in (1, 2):
            optimizer.step()
            weight.data.copy_(values[step][:4])
            if step == 2:
                os.environ["STAND_IN_SLOW_BYTES"] = "1024"
                torch.cuda._sleep(10**9)
            snapshots.save(step)
        print("save has waited:", torch.cuda.current_stream().query())
        weight.data.copy_(values[step := 3][:4])  # as the next forward pass might
        torch.cuda.current_stream().synchronize()
        if gpu := snapshots._copier._gpu:
            print("the copy goes on:", not gpu._stream.query())
        if way == "a capture":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                weight.clone()
                time.sleep(0.2)
        if way == "a change outside the step":
            optimizer.state[weight]["sum"].copy_(values[3])
        else:
            optimizer.step()
        snapshots._schedule.wait_for_verdict()
        os._exit(1)
""")


@pytest.mark.parametrize(
    ("way", "step"), [("a step", 2), ("a capture", 2), ("a change outside the step", 1), ("no pinned memory", 2)]
)
def test_the_copy_overlaps_the_next_step_and_that_never_tears_it(server, processes, nccl, way, step):
    is_stand_in, is_refused = "stand-in" in os.environ.get("LD_PRELOAD", ""), way == "no pinned memory"
    if not is_stand_in and way not in ("a step", "a capture"):
        pytest.skip("only the stand-in can slow a copy down, or refuse to pin memory")
    env = {"STAND_IN_NO_PINS": 1} if is_refused else {}
    text = processes.plain_agent("--job=job", "--max-restarts=1", worker=[*WORKER, way], env=env).succeeds()
    assert f"restored {step} cuda {{{step}.0}} {{{step}.0}}\n" in text
    assert f"save has waited: {is_refused}\n" in text
    assert "the copy goes on: True\n" in text or is_refused or not is_stand_in
