"""One rank for each GPU of the machine, with NCCL's own choice of transport."""

import pytest

from tests.support.processes import ROOT
from tests.support.programs import members, need_gpus


@pytest.mark.gpu
def test_nccl_reduces_on_the_gpu_of_each_local_rank(server, processes):
    count = need_gpus()
    source = """
        import torch, torch.distributed as dist
        from rdzv.handoff.torch import init_process_group
        init_process_group(group, "nccl")
        dist.all_reduce(total := torch.ones(1).cuda())
        print(total.device, total.item())
        dist.destroy_process_group()
    """
    ranks = members(processes, count, source)
    assert [rank.succeeds() for rank in ranks] == [f"cuda:{rank} {count:.1f}\n" for rank in range(count)]


@pytest.mark.gpu
def test_the_example_reduces_on_every_gpu(processes):
    count = need_gpus()
    pytest.importorskip("cupy")
    pytest.importorskip("nccl.core")
    agent = processes.agent(f"--nproc-per-node={count}", worker=[ROOT / "examples/nccl_allreduce.py"])
    assert agent.succeeds().count(f"the sum is {[count * (count + 1) / 2] * 3}") == count
