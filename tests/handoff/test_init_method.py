"""`init_method="rdzv://HOST:PORT/JOB"`."""

import sys

import pytest
import torch.distributed as dist

import rdzv.handoff.torch
from tests.support.waiting import peek, wait_until

START = "import os, sys, time, torch, torch.distributed as dist, rdzv.handoff.torch\n"


def outcome(server, job):
    return peek(server, lambda core: (known := core.jobs.by_name[job].outcome) and str(known))


@pytest.mark.long
def test_ranks_are_assigned_and_an_early_end_fails_nobody(server, processes, monkeypatch):
    monkeypatch.delenv("RDZV_ENDPOINT")
    source = f"""{START}if True:
        for _ in range(2):
            dist.init_process_group("gloo", init_method=sys.argv[1], world_size=3)
            dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
            rank = dist.get_rank()
            dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=sys.argv[1], world_size=3)
        dist.barrier()
        print(rank, total.item(), os.environ["GLOO_ENABLE_STORE_V2_API"])
        if rank:
            input()
            pair = dist.new_group([1, 2], use_local_synchronization=True)
            dist.all_reduce(total, group=pair)
            print(total.item())
    """
    workers = [processes.python(source, f"rdzv://{server.endpoint}/my%20job/") for _ in range(3)]
    first, *others = sorted(workers, key=lambda worker: worker.expect(r"^\d")[0])
    assert first.succeeds() == "0 6 1\n"
    with pytest.raises(rdzv.Timeout), rdzv.Store("other", endpoint=server.endpoint) as store:
        store.get("longer than any grace", timeout=1.5)
    for worker in others:
        worker.tell()
    assert [worker.succeeds() for worker in others] == ["1 6 1\n12\n", "2 6 1\n12\n"]
    assert wait_until(lambda: outcome(server, "my job")) == "job 'my job' has finished"


@pytest.mark.long
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_given_ranks_are_kept_and_children_of_multiprocessing_end_well(server, processes, tmp_path, start_method):
    (tmp_path / "script.py").write_text(f"""{START}
def work(index):
    dist.init_process_group("gloo", init_method="rdzv:///job", world_size=2, rank=1 - index)
    assert dist.get_rank() == 1 - index
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="{start_method}")
""")
    processes.python("import runpy; runpy.run_path('script.py', run_name='__main__')").succeeds()
    assert wait_until(lambda: outcome(server, "job")) == "job 'job' has finished"


@pytest.mark.long
@pytest.mark.parametrize(
    "start", ["torch.multiprocessing.spawn(work)", "multiprocessing.get_context('fork').Process(target=work).start()"]
)
def test_an_exception_in_a_child_of_multiprocessing_is_no_success(server, processes, tmp_path, start):
    (tmp_path / "script.py").write_text(f"""{START}import multiprocessing
def work(*_):
    dist.init_process_group("gloo", init_method="rdzv:///job", world_size=1)
    raise KeyError("no such shard")

if __name__ == "__main__":
    {start}
""")
    processes.start(sys.executable, "script.py").wait()
    endings = peek(server, lambda core: list(map(str, core.jobs.by_name["job"].history.endings.values())))
    is_told = "spawn" in start or sys.version_info < (3, 12)  # Later, a plain child leaves only its exit code.
    assert len(endings) == 1
    assert "failed: " + "KeyError: 'no such shard'" * is_told in endings[0]


def test_an_uncaught_exception_fails_the_others_with_its_text(server, processes):
    source = f"""{START}if True:
        dist.init_process_group("gloo", init_method="rdzv:///job")
        if dist.get_rank():
            raise KeyError("no such shard")
        dist.new_group()
    """
    workers = [processes.python(source, env={"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)]
    assert [worker.wait() for worker in workers] == [1, 1]
    assert "failed: KeyError: 'no such shard'" in workers[0].stderr


@pytest.mark.parametrize(
    ("url", "size", "advice"),
    [
        ("rdzv:///job", -1, "size is missing"),
        ("rdzv:///", 1, "the job has no name"),
        ("rdzv:///job?colour=red", 1, "unknown option 'colour'"),
        ("rdzv:///job?ttl=long", 1, "wrong ttl"),
        ("rdzv://host:port/job", 1, "the port must be a number"),
    ],
)
def test_a_wrong_url_says_what_to_change(server, url, size, advice):
    with pytest.raises(ValueError, match=advice):
        next(dist.rendezvous(url, world_size=size))
