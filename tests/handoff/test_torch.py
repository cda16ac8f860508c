from datetime import timedelta

import pytest
import torch.distributed as dist

import rdzv
from rdzv.handoff.torch import TorchStore, init_process_group
from tests.support.processes import ROOT
from tests.support.programs import members
from tests.support.versions import BATCHED_GLOO, torch_lacks
from tests.support.waiting import wait_until


def test_four_processes_run_an_all_reduce_and_a_ddp_step(server, processes):
    source = (ROOT / "examples/ddp.py").read_text()
    workers = [processes.python(source, 4) for _ in range(4)]
    assert sorted(worker.succeeds() for worker in workers) == [f"rank {r}: sum 10, weight 2.5\n" for r in range(4)]


@pytest.mark.long
@pytest.mark.parametrize("variables", [{}, {"TORCH_GLOO_LAZY_INIT": "1", "TORCH_DIST_INIT_BARRIER": "1"}], ids=str)
@pytest.mark.cases(long=1)
def test_new_group_and_a_second_hand_off_work_after_a_garbage_collection(server, processes, variables):
    source = """
        import gc, torch, torch.distributed as dist, rdzv
        from rdzv.handoff.torch import init_process_group

        with rdzv.join("job", size=3) as group:
            for _ in range(2):
                init_process_group(group, "gloo", timeout=60)
                gc.collect()
                assert (dist.get_rank(), dist.get_world_size()) == (group.rank, 3)
                ends = dist.new_group([0, 2])
                total = torch.tensor(group.rank + 1)
                if group.rank != 1:
                    dist.all_reduce(total, group=ends)
                print(group.rank, total.item(), end=" ")
                dist.barrier()
    """
    workers = [processes.python(source, env=variables) for _ in range(3)]
    assert sorted(worker.succeeds() for worker in workers) == ["0 4 0 4 ", "1 2 1 2 ", "2 4 2 4 "]


@pytest.mark.long
def test_gloo_takes_the_batched_path_and_a_missing_peer_is_named(proxy, processes):
    source = """
        import rdzv
        from rdzv.handoff.torch import init_process_group

        with rdzv.join("job", size=3, ttl=600) as group:
            print("joined")
            input()
            init_process_group(group, "gloo")
            print("started")
            input()
            group.barrier()
            if group.rank == 2:
                raise KeyError("no such checkpoint")
            init_process_group(group, "gloo")
    """
    workers = [processes.python(source, env={"RDZV_ENDPOINT": proxy.endpoint}) for _ in range(3)]
    sent = []
    for step in ("joined", "started"):
        for worker in workers:
            worker.expect(step)
        sent.append(proxy.frames["up"] - proxy.connections)  # without each session's greeting
        for worker in workers:
            worker.tell()
    assert [worker.wait() for worker in workers] == [1, 1, 1]
    assert sent[1] - sent[0] <= (3 + 2 * 3**2 if torch_lacks(BATCHED_GLOO) else 3 * 3)
    assert all("KeyError: 'no such checkpoint'" in worker.stderr for worker in workers)
    assert sum("rdzv.GroupFailed" in worker.stderr for worker in workers) == 2


def test_through_cpp_the_store_answers_as_pytorchs_own_does(server):
    def answers(base):
        store = dist.PrefixStore("p", base)
        store.set("a", "1")
        store.set("empty", "")
        store.append("a", "2")
        store.multi_set(["b", "c"], ["x", "y"])
        store.wait(["a", "b"])
        swaps = [("new", "x", "y"), ("new", "", "y"), ("new", "", "z"), ("new", "y", "z"), ("empty", "", "full")]
        return [
            store.add("a", 3),
            store.multi_get(["a", "c"]),
            [store.compare_set(*swap) for swap in swaps],
            [store.check(["a"]), store.check(["a", "nope"]), store.delete_key("b"), store.delete_key("b")],
            store.num_keys(),
            torch_lacks("Store.clone") or store.clone().get("c"),
        ]

    with rdzv.Store("job") as store:
        assert answers(TorchStore(store, "torch/")) == answers(dist.HashStore())


def test_a_timeout_is_the_error_that_pytorch_expects(server):
    with rdzv.Store("job") as store:
        prefixed = dist.PrefixStore("p", TorchStore(store))
        with pytest.raises(dist.DistStoreError, match="key 'p/absent'"):
            prefixed.wait(["absent"], timedelta(milliseconds=10))
        prefixed.set_timeout(timedelta(milliseconds=20))
        with pytest.raises(dist.DistStoreError, match=r"after 0\.02 s"):
            prefixed.get("absent")


def test_a_group_of_agents_is_refused_with_advice(server):
    with rdzv.join("job", size=1, slots=2) as group, pytest.raises(ValueError, match="slots=1"):
        init_process_group(group, "gloo")


def test_without_pytorch_the_error_says_what_to_install(processes):
    child = processes.python("import sys; sys.modules['torch'] = None; import rdzv.handoff.torch")
    assert child.wait() == 1
    assert "needs PyTorch" in child.stderr


@pytest.mark.long
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
@pytest.mark.cases(long=["SIGSTOP"])
def test_the_elastic_loop_frees_every_rank_from_gloo_and_names_the_lost_one(server, processes, fault):
    # With five ranks in a ring, two never exchange with the lost one.
    source = """
        import os, signal, sys, torch, torch.distributed as dist, rdzv
        from rdzv.handoff.torch import init_process_group

        with rdzv.join("job", size=(2, 5), last_call=600, rejoin_timeout=600, ttl=5) as group:
            for retries_left in reversed(range(5)):
                try:
                    init_process_group(group, "gloo")
                    everyone = dist.new_group()
                    group.barrier()
                    if group.size == 5 and group.rank == 2:
                        os.kill(os.getpid(), signal.Signals[sys.argv[1]])
                    total = torch.ones(100_000)
                    dist.all_reduce(total, group=everyone)
                    group.close()
                    break
                except (rdzv.GroupFailed, RuntimeError):
                    if not retries_left:
                        raise
                    group = group.rejoin()
                    print([(failure.rank, failure.kind) for failure in group.history()], end=" ")
        print(total[0].item())
    """
    workers = [processes.python(source, fault) for _ in range(5)]
    wait_until(lambda: sum(worker.process.poll() == 0 for worker in workers) == 4)
    assert sorted(worker.stdout for worker in workers) == ["", *["[(2, 'died')] 4.0\n"] * 4]


def test_a_hand_off_that_failed_halfway_does_not_spoil_the_next(server, processes):
    source = """
        import sys, torch, torch.distributed as dist, rdzv
        from rdzv.handoff.torch import init_process_group

        with rdzv.join("job", size=2) as group:
            if group.rank == 0:
                try:
                    init_process_group(group, "gloo")
                except rdzv.GroupFailed:
                    pass
            else:
                group.store.wait("torch/0/0//cpu//0/0")
            group = group.rejoin()
            init_process_group(group, "gloo", timeout=30)
            dist.all_reduce(total := torch.tensor(1))
            print(total.item())
    """
    assert [worker.succeeds() for worker in [processes.python(source) for _ in range(2)]] == ["2\n"] * 2


@pytest.mark.long
def test_a_start_that_ignores_its_timeout_is_cut_off_and_has_ended_when_the_error_is_raised(server, processes):
    source = """
        import datetime, torch.distributed as dist
        from rdzv.handoff.torch import init_process_group

        def stuck_start(backend, store, **options):
            try:
                store.wait(["never"], datetime.timedelta(hours=1))
            finally:
                print("the start has ended")

        dist.init_process_group = stuck_start
        try:
            init_process_group(group, "gloo", timeout=2)
        except dist.DistStoreError as error:
            print(error)
    """
    (alone,) = members(processes, 1, source)
    assert alone.succeeds() == "the start has ended\ntimed out after 2 s in PyTorch's init_process_group\n"


def test_nccl_with_no_gpu_says_what_is_missing(server, processes):
    source = "from rdzv.handoff.torch import init_process_group; init_process_group(group, 'NCCL')"
    (alone,) = members(processes, 1, source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert alone.wait() == 1
    alone.expect("^RuntimeError: .*(built without NCCL|needs GPU 0, but the process sees 0)", "stderr")
