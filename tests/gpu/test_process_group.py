"""A process group from `init_process_group(group)`, at rest and at its timeout."""

import re

import pytest

from tests.support.programs import members

START = """
        os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"
        import time, torch, torch.distributed as dist
        from rdzv.handoff.torch import init_process_group
        backend = os.environ["BACKEND"]
        init_process_group(group, backend, timeout=60)
        device = "cuda" if backend == "nccl" else "cpu"
        dist.all_reduce(total := torch.ones(1).to(device))
        assert total.item() == 2
"""


def test_an_idle_process_group_sends_the_server_nothing_and_is_quiet_after_the_job(proxy, processes, backend):
    source = f"""{START}
        store = dist.distributed_c10d._get_default_store().underlying_store

        def idle():  # for three of the polls that NCCL's monitor makes up to PyTorch 2.14, and that gloo lacks
            for _ in range(3):
                assert not store.check(["exception_dump"])
                time.sleep(1)

        for _ in range(2):
            idle()
            print("idle")
            input()
        group.close()
        idle()
        dist.destroy_process_group()
    """
    variables = {"BACKEND": backend, "RDZV_ENDPOINT": proxy.endpoint, "RDZV_TTL": 3600}
    ranks = members(processes, 2, source, env=variables | {"TORCH_NCCL_DUMP_ON_TIMEOUT": 1})
    sent = []
    for times in (1, 2):
        for rank in ranks:
            rank.expect(rf"^(idle\n){{{times}}}")
        sent.append(proxy.frames["up"])
        for rank in ranks:
            rank.tell()
    assert sent[0] == sent[1]
    for rank in ranks:
        rank.succeeds()
        assert not re.search("rdzv:|TCPStore", rank.stderr)


def test_a_collective_that_times_out_ends_on_every_rank_and_is_not_taken_for_a_result(server, processes, backend):
    source = f"""{START}
        from datetime import timedelta
        brief = dist.new_group(timeout=timedelta(seconds=10))
        dist.all_reduce(total, group=brief)
        if group.rank == 0:
            dist.all_reduce(total, group=brief)
            total.item()
        else:
            group.store.get("never")
        print("saved")
    """
    ranks = members(processes, 2, source, env={"BACKEND": backend})
    assert [rank.wait(120) for rank in ranks] == [1, 1]
    assert not any("saved" in rank.stdout for rank in ranks)
    assert re.search("GroupFailed: .* rank 0 .*(reported TIMEOUT|Timed out)", ranks[1].stderr), ranks[1].stderr


@pytest.mark.gpu
def test_a_save_goes_on_through_a_failure_and_the_result_of_an_aborted_collective_is_never_seen(
    server, processes, nccl
):
    source = f"""{START}
        if group.rank == 1:
            group.store.wait("saving")
            os._exit(9)
        import threading
        group.on_failure(lambda _, failed=(failed := threading.Event()): failed.set())
        group.store.set("saving", "")
        failed.wait()
        time.sleep(1.5)  # a write of several of the interrupter's polls
        print("saved", total.item())
        dist.all_reduce(total)
        print("saved", total.item())
    """
    survivor, _ = members(processes, 2, source, env={"BACKEND": nccl})
    assert (survivor.wait(120), survivor.stdout) == (1, "saved 2.0\n")
    assert re.search("rdzv.GroupFailed: .* rank 1 .* died", survivor.stderr), survivor.stderr
