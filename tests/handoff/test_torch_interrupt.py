"""What becomes of a process that is inside PyTorch when its group fails."""

import signal

import pytest

from tests.support.backends import can_split
from tests.support.processes import ROOT
from tests.support.programs import members

START = """
        import threading, time, torch, torch.distributed as dist
        from rdzv.handoff.torch import init_process_group
        from tests.support import backends

        def fail_once_rank_0_waits():
            '''Rank 1 lives on, so only an interrupt frees rank 0.'''
            if group.rank == 1:
                group.store.wait("waiting")
                group.abort("enough")
                input()
            group.store.set("waiting", "")
"""
CAUSE = "generation 1 of job 'job' ended: rank 1 .* aborted: enough"


@pytest.fixture
def rank_0(server, processes):
    def start(source, size=2, **variables):
        return members(processes, size, START + source, env={"PYTHONPATH": ROOT} | variables)[0]

    return start


@pytest.mark.parametrize(
    "subgroup",
    [
        pytest.param("backends.split_as_on_gpus() or dist.split_group(split_ranks=[[0, 1]])", marks=can_split),
        pytest.param("backends.split_as_on_gpus() or mesh()", marks=[can_split, pytest.mark.long]),
        pytest.param("mesh()", marks=[pytest.mark.needs_torch("2.9"), pytest.mark.long]),
    ],
    ids=["split_group", "DeviceMesh by splits", "DeviceMesh by new_group"],
)
@pytest.mark.cases(long=["DeviceMesh by splits"])
def test_a_subgroup_is_interrupted_however_it_was_made(rank_0, subgroup):
    rank = rank_0(f"""
        def mesh(init_device_mesh=dist.init_device_mesh):
            return init_device_mesh("cpu", (2, 1), backend_override={{0: "gloo"}}).get_group(0)

        for _ in range(2):  # PyTorch alone crashes on a split of any default group but the first
            init_process_group(group, "cpu:gloo")
        subgroup = {subgroup}
        print(subgroup.group_name)
        fail_once_rank_0_waits()
        dist.all_reduce(torch.ones(1), group=subgroup)
    """)
    assert rank.wait() == 1
    rank.expect("^[0-9a-f]{40}$" if "split" in subgroup else "^1$")  # only a split names a group by a hash
    rank.expect("in all_reduce\n", "stderr")


def test_every_backend_that_can_abort_is_aborted_at_once_and_with_a_warning(rank_0):
    """Each abort here waits for the other, as NCCL's can."""
    rank = rank_0("""
        both = threading.Barrier(2)

        class Waiting(backends.Abortable):
            def abort(self, both=both, abort=backends.Abortable.abort):
                both.wait()
                abort(self)

        backends.register(Waiting)
        init_process_group(group, "custom")
        subgroup = dist.new_group()
        fail_once_rank_0_waits()
        dist.all_reduce(torch.ones(1), group=subgroup)
    """)
    assert (rank.wait(), rank.stdout) == (1, "<abort><abort>"), rank.stderr
    rank.expect(
        f"^rdzv: aborting custom, so the results of its unfinished collectives are undefined: {CAUSE}", "stderr"
    )
    assert "RuntimeWarning" not in rank.stderr


@pytest.mark.long
def test_the_debug_wrapper_is_looked_through_and_its_own_checks_are_warned_of(rank_0):
    source = """
        backends.register(backends.Abortable)
        init_process_group(group, "custom", failure_grace=1)
        fail_once_rank_0_waits()
        dist.all_reduce(torch.ones(1))
    """
    rank = rank_0(source, TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert (rank.wait(), rank.stdout) == (1, "<abort>")
    rank.expect("RuntimeWarning: rdzv cannot interrupt the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL", "stderr")
    rank.expect(rf"^rdzv: ending this process, as it is stuck in all_reduce\(\) .*{CAUSE}", "stderr")


@pytest.mark.parametrize(
    "start",
    [
        'init_process_group(group, "custom", failure_grace=1)',
        pytest.param(
            'dist.init_process_group("custom", "rdzv:///other?failure_grace=1", world_size=1)', marks=pytest.mark.long
        ),
    ],
)
def test_a_backend_with_no_abort_is_warned_of_at_the_start(rank_0, start):
    rank = rank_0(f"\n        backends.register(backends.Unabortable); {start}", size=1)
    rank.succeeds()
    assert "RuntimeWarning: rdzv cannot interrupt PyTorch's backend 'custom'" in rank.stderr


def test_nccl_on_a_pytorch_that_cannot_abort_it_is_warned_of_with_the_release_that_can(rank_0):
    source = """
        rdzv.handoff.torch.interrupt.can_abort_nccl = lambda: False
        backends.register(type("Old", (backends.Unabortable,), {"name": lambda _: "nccl"}))
        init_process_group(group, "custom")
    """
    rank = rank_0(source, size=1)
    rank.succeeds()
    rank.expect("RuntimeWarning: rdzv cannot interrupt PyTorch's backend 'nccl' before PyTorch 2.7: .* ended", "stderr")


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "variables", "function"),
    [
        ("backends.Unabortable", {}, "all_reduce"),
        ("backends.Abortable", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}, "all_reduce"),
        ("type('Hung', (backends.Abortable,), {'abort': threading.Lock().acquire})", {}, "(abort|all_reduce)"),
    ],
    ids=["no abort", "told not to outlive an error", "an abort that frees nobody"],
)
def test_a_process_that_is_not_freed_is_ended_with_the_cause(rank_0, kind, variables, function):
    source = f"""
        backends.register({kind})
        init_process_group(group, "custom", failure_grace=1)
        fail_once_rank_0_waits()
        dist.all_reduce(torch.ones(1))
    """
    rank = rank_0(source, **variables)
    assert (rank.wait(), rank.stdout) == (1, "")
    rank.expect(rf"^rdzv: ending this process, as it is stuck in {function}\(\) .*{CAUSE}", "stderr")


@pytest.mark.long
def test_a_process_that_is_busy_with_its_own_work_is_left_to_it(rank_0):
    rank = rank_0("""
        backends.register(backends.Unabortable)
        init_process_group(group, "custom", failure_grace=0.1)
        failed = threading.Event()
        group.on_failure(lambda _: failed.set())
        fail_once_rank_0_waits()
        failed.wait()
        time.sleep(1.5)  # a checkpoint that takes many times the grace
        print("saved")
        group.leave()
    """)
    assert rank.succeeds() == "saved\n"
    rank.expect(f"^rdzv: collectives of custom may never finish: {CAUSE}", "stderr")


@pytest.mark.long
@pytest.mark.parametrize(
    ("timeout", "trigger", "cause"),
    [(600, "fail_once_rank_0_waits()", CAUSE), (1, "group.rank and input()", "timed out after 1 s in PyTorch's init")],
    ids=["a failure", "a timeout"],
)
def test_a_process_that_is_stuck_while_it_connects_is_ended(rank_0, timeout, trigger, cause):
    """As in NCCL's start, the wait is in native code and not for the store."""
    rank = rank_0(f"""
        held = threading.Lock()
        held.acquire()
        connecting = threading.Event()
        exec("def ProcessGroupGloo(*_, **__): connecting.set(); held.acquire()", scope := vars(dist.distributed_c10d))
        scope |= dict(held=held, connecting=connecting)
        if group.rank == 1:
            {trigger}
        threading.Thread(target=lambda: (connecting.wait(), group.store.set("waiting", ""))).start()
        init_process_group(group, "gloo", timeout={timeout}, failure_grace=1)
    """)
    assert rank.wait() == 1
    rank.expect(f"^rdzv: ending this process, as it is stuck in .*{cause}", "stderr")


@pytest.mark.long
def test_an_error_that_pytorch_was_told_to_leave_alone_fails_the_group(server, processes):
    source = """
        backends.register(backends.Abortable)
        init_process_group(group, "custom")
        if group.rank == 0:
            backends.made[0].state = "TIMEOUT"
            dist.all_reduce(torch.ones(1))
        group.store.get("never")
    """
    ranks = members(processes, 2, START + source, env={"PYTHONPATH": ROOT, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0})
    assert [(rank.wait(), rank.stdout) for rank in ranks] == [(1, "<abort>")] * 2
    ranks[1].expect("GroupFailed: .* rank 0 .* aborted: PyTorch's backend custom reported TIMEOUT", "stderr")


@pytest.mark.long
def test_the_next_hand_off_aborts_what_the_failure_left_alone_before_destroying_it(rank_0):
    source = """
        backends.register(backends.Abortable)
        init_process_group(group, "custom")
        init_process_group(group, "custom")
        print("healthy", end="")
        group = group.rejoin()
        init_process_group(group, "custom")
    """
    assert rank_0(source, size=1, TORCH_NCCL_ASYNC_ERROR_HANDLING=3).succeeds() == "healthy<abort>"


@pytest.mark.long
def test_ctrl_c_ends_the_wait_for_a_peer(server, processes):
    source = """
        if group.rank == 0:
            init_process_group(group, "gloo")
        group.store.wait("torch/0/0//cpu//0/0")
        print("it waits")
        input()
    """
    waiting, absent = members(processes, 2, START + source, env={"PYTHONPATH": ROOT})
    absent.expect("it waits")
    waiting.signal(signal.SIGINT)
    assert waiting.wait() == -signal.SIGINT


@pytest.mark.long
def test_a_process_that_is_stuck_with_the_gil_held_is_ended_by_its_relay(rank_0):
    rank = rank_0("""
        import ctypes
        init_process_group(group, "gloo", failure_grace=1)
        fail_once_rank_0_waits()
        ctypes.PyDLL(None).pause()
    """)
    assert rank.wait() == -signal.SIGKILL
    rank.expect(f"^rdzv: ending this process, as it is stuck in native code that holds the GIL: {CAUSE}", "stderr")


@pytest.mark.long
def test_a_process_that_has_left_pytorch_may_hold_the_gil(rank_0):
    source = """
        import ctypes
        init_process_group(group, "gloo", failure_grace=1)
        dist.destroy_process_group()
        group.leave()
        time.sleep(2)  # the relay asks each second
        ctypes.PyDLL(None).sleep(3)
    """
    rank_0(source, size=1).succeeds()


@pytest.mark.long
def test_a_process_that_waits_for_a_busy_gpu_in_its_own_code_is_ended(rank_0):
    rank = rank_0("""
        from rdzv.handoff.torch import interrupt
        interrupt._is_busy = lambda gpu: gpu == torch.device("cuda", 3)
        backends.register(backends.Unabortable)
        init_process_group(group, "custom", failure_grace=1)
        dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
        fail_once_rank_0_waits()
        input()
    """)
    assert rank.wait() == 1
    rank.expect(f"^rdzv: ending this process, as it is stuck in <module>.*{CAUSE}", "stderr")


@pytest.mark.long
def test_no_barrier_vouches_for_an_abort_that_the_server_has_not_heard_of(proxy, processes):
    source = """
        backends.register(backends.Abortable)
        init_process_group(group, "custom")
        print("started")
        input()
        backends.made[0].state = "TIMEOUT"
        input()
        group.barrier("save")
    """
    variables = {"RDZV_ENDPOINT": proxy.endpoint, "RDZV_RECONNECT_GRACE": 60, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0}
    (alone,) = members(processes, 1, START + source, env={"PYTHONPATH": ROOT} | variables)
    alone.expect("started")
    proxy.refuse = True
    proxy.cut()
    alone.tell()
    alone.expect("rdzv: aborting custom", "stderr")
    proxy.refuse = False
    alone.tell()
    assert alone.wait() == 1
    alone.expect("GroupFailed: PyTorch's backend custom reported TIMEOUT", "stderr")
