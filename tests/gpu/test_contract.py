"""The names and messages of PyTorch's NCCL backends that rdzv relies on. A new release may fail here."""

import ast
import sys

import pytest

from rendezvous.agent.plan.devices import pci_addresses
from rendezvous.agent.watch import probe
from tests.support.programs import need_stand_in

pytestmark = pytest.mark.gpu

START = f"""
    import os, sys, time, torch, torch.distributed as dist
    from datetime import timedelta
    sys.path.append({str(probe.SITE_FOLDER)!r})
    import _rdzv_backends as backends, _rdzv_gpu as gpu
    rank = int(os.environ["RANK"])
    os.environ |= {{"NCCL_HOSTID": f"rank-{{rank}}", "LOCAL_RANK": "0"}}
    dist.init_process_group("nccl")
    dist.all_reduce(x := torch.ones(2, 3).cuda())
    x.cpu()
"""


def two_ranks(processes, source, *options, **variables):
    (script := processes.folder / "script.py").write_text("if True:" + START + source)
    return processes.plain_agent("--nproc-per-node=2", *options, worker=[sys.executable, script], env=variables)


def test_what_the_probe_reads_of_unfinished_work(processes, nccl):
    source = """
    def exchange():
        operations = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, x.clone(), 1 - rank)]
        dist.batch_isend_irecv(operations)[0].wait()

    def described():
        entries = backends.unfinished(backends.entries(name))
        return [(each["profiling_name"].partition(":")[2], each["is_p2p"]) for each in entries]

    ((name, _), first), = backends.sequence_numbers().items()
    exchange()
    while described():
        time.sleep(0.05)
    while rank and not os.path.exists("seen"):
        time.sleep(0.05)
    before = backends.counters(name)
    exchange()
    dist.all_reduce(x)
    if not rank:
        (count,) = backends.gpu_counts(backends.sequence_numbers()).items()
        facts = name in backends._KNOWN, first, count, backends.counters(name) != before, described()
        print((*facts, backends.entries(name)[-1]["input_sizes"]))
        open("seen", "w").close()
    x.cpu()
    graphs = [torch.cuda.graphs.CUDAGraph, torch.accelerator.graphs.Graph]
    assert all(gpu._GRAPH_CLASSES[each.__module__.split(".")[1]] == each.__name__ for each in graphs)
    assert all({"capture_begin", "capture_end", "replay"} <= vars(each).keys() for each in graphs)
    dist.destroy_process_group()
    """
    unfinished = [("send 0->1", True), ("recv 0<-1", True), ("all_reduce", False)]
    found = ast.literal_eval(two_ranks(processes, source, "--no-probe").succeeds().splitlines()[-1])
    assert found == (True, 1, ("0/gpu", 2), True, unfinished, [[2, 3]])


@pytest.mark.parametrize(
    ("timeout", "peer", "remark"),
    [
        (2, "time.sleep(600)", "which timed out waiting for others"),
        (600, "os._exit(0)", "which seems to have lost a peer"),
    ],
    ids=["a timeout", "a lost peer"],
)
def test_a_rank_that_only_waited_gets_no_undefined_data_and_its_last_words_are_known(
    processes, nccl, timeout, peer, remark
):
    need_stand_in()
    source = f"""
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds={timeout}))
    if rank:
        {peer}
    dist.all_reduce(x)
    print("undefined:", x.tolist(), flush=True)
    time.sleep(600)
    """
    agent = two_ranks(processes, source, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=1000, STAND_IN_NOTICES_DEATHS=1)
    assert (agent.wait(), "undefined" in agent.stdout) == (1, False)
    assert remark in agent.stderr, agent.stderr


def test_numa_binding_finds_a_gpu_by_its_address_and_not_its_index(monkeypatch):
    need_stand_in()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert pci_addresses() == ["0000:20:00.0", "0000:1f:00.0"]
