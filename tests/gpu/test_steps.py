"""The probe's count of steps that are on a GPU."""

import pytest

from tests.support import hangs
from tests.support.processes import python

pytestmark = pytest.mark.gpu


def test_a_count_on_the_gpu_is_read_with_no_wait_and_replays_are_counted(server, processes, nccl):
    worker = python("""
        import time, torch
        weight = torch.nn.Parameter(torch.ones(2).cuda())
        weight.grad = torch.ones(2).cuda()
        class Fused(torch.optim.Optimizer):  # It launches no kernel, since the stand-in's compute nothing.
            def step(self): self.state[weight].setdefault("step", saved)
        optimizer, saved = Fused([weight], {}), torch.tensor(501.0).cuda()
        torch.cuda._sleep(3 * 10**9)
        optimizer.step()
        assert not torch.cuda.current_stream().query(), "the step has waited for the GPU"
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight.grad.clone()
            optimizer.step()
            time.sleep(1)
        for _ in range(9):
            graph.replay()
    """)
    processes.agent("--job=job", "--max-restarts=0", worker=worker).succeeds()
    (generation,) = hangs.status()["generations"]
    assert (generation["first_step"], generation["last_step"]) == (501, 510)
