"""What PyTorch is told for NCCL. The GPUs and PyTorch's `init_process_group` are stand-ins."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

import rdzv
from rdzv.handoff.helpers import _running
from rdzv.handoff.torch import init_process_group
from tests.support.waiting import on_each

SETTINGS = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC")


class StartedError(Exception):
    pass


@pytest.fixture
def current(monkeypatch):
    """Eight GPUs. Returns those that were made current."""

    def start(backend, **options):
        raise StartedError(options.get("device_id"))

    made_current = []
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "NCCL" not in k and "CUDA" not in k})
    monkeypatch.setattr("rdzv.handoff.torch.hand_off._latest", {})
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.15.0"))
    monkeypatch.setattr("rdzv.handoff.torch.hand_off.can_abort_nccl", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", start)
    before = set(_running)
    yield made_current
    for relay in set(_running) - before:
        relay.kill()


def device_given(group, *arguments, **options):
    with pytest.raises(StartedError) as started:
        init_process_group(group, *arguments, **options)
    return started.value.args[0]


def test_each_rank_binds_the_gpu_of_its_local_rank_and_not_of_its_rank(server, current):
    groups = on_each("aabb", lambda host: rdzv.join("job", size=4, host=host))
    groups.sort(key=lambda group: group.rank)
    expected = [torch.device("cuda", index) for index in (0, 1, 0, 1)]
    assert on_each(groups, lambda group: device_given(group, "nccl")) == expected
    assert set(current) == set(expected)
    on_each(groups, rdzv.Group.close)


@pytest.mark.parametrize(
    ("backend", "chosen", "given"),
    [
        (None, None, "cuda:0"),
        ("cpu:gloo,cuda:NCCL", None, "cuda:0"),
        ("nccl-lazy", 5, "cuda:5"),
        ("nccl", torch.device("cuda"), "cuda:0"),
        (None, torch.device("cpu", 0), "cpu:0"),
        ("gloo", None, "None"),
    ],
)
def test_a_chosen_device_is_kept(server, current, backend, chosen, given):
    with rdzv.join("job", size=1) as group:
        assert str(device_given(group, backend, device_id=chosen)) == given


@pytest.mark.parametrize(
    ("version", "backend", "choice", "given"),
    [
        ("2.4.0+cu121", "nccl", None, "None"),
        ("2.11.0+cu130", "nccl", None, "None"),
        ("2.14.1", "nccl", None, "None"),
        ("2.14.1", "nccl", "1", "cuda:0"),
        ("2.14.1", "nccl2", None, "cuda:0"),
        ("2.15.0+cu132", "nccl", "0", "None"),
        ("2.15.0+cu132", "nccl-legacy", None, "None"),
        ("2.16.0", "nccl", "0", "cuda:0"),
    ],
)
def test_the_older_backend_gets_only_the_current_device(server, current, monkeypatch, version, backend, choice, given):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    os.environ.update({"TORCH_DIST_USE_NCCL2": choice} if choice else {})
    with rdzv.join("job", size=1) as group:
        assert (str(device_given(group, backend)), set(current)) == (given, {torch.device("cuda", 0)})


def test_a_later_hand_off_does_not_take_an_earlier_ones_settings_for_the_users(server, current):
    with rdzv.join("job", size=1) as group:
        device_given(group, "nccl")
        device_given(group, "gloo")
    assert not os.environ.keys() & set(SETTINGS)


@pytest.mark.parametrize(
    ("backend", "given", "expected"),
    [
        ("nccl", {}, ["0", "0", "250"]),
        ("nccl", {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}, ["0", "1", "250"]),
        ("nccl", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, ["1", None, None]),
        ("nccl", {"NCCL_ASYNC_ERROR_HANDLING": "1"}, [None, None, None]),
        ("gloo", {}, [None, None, None]),
    ],
)
def test_pytorch_is_told_to_leave_the_process_alive_unless_someone_has_chosen(
    server, current, backend, given, expected
):
    os.environ.update(given)
    with rdzv.join("job", size=1) as group:
        device_given(group, backend)
    assert [os.environ.get(name) for name in SETTINGS] == expected


def test_a_pytorch_that_cannot_abort_nccl_keeps_its_own_watchdog(server, current, monkeypatch):
    monkeypatch.setattr("rdzv.handoff.torch.hand_off.can_abort_nccl", lambda: False)
    with rdzv.join("job", size=1) as group:
        device_given(group, "nccl")
    assert not os.environ.keys() & set(SETTINGS)


@pytest.mark.long
@pytest.mark.parametrize(("variables", "expected"), [({}, ["0", "0", "1"]), ({"LOCAL_RANK": 7}, ["7"] * 3)])
def test_a_url_gives_nccl_the_local_rank_and_leaves_its_error_handling_alone(server, processes, variables, expected):
    source = """
        import os, sys, torch, torch.distributed as dist, rdzv.handoff.torch
        torch.cuda.is_available = dist.is_nccl_available = lambda: True
        next(dist.rendezvous(f"rdzv:///job?host={sys.argv[1]}", world_size=3))
        assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
        print(os.environ["LOCAL_RANK"], end="")
    """
    children = [processes.python(source, host, env=variables) for host in "abb"]
    assert sorted(child.succeeds() for child in children) == expected


@pytest.mark.long
def test_a_gloo_script_on_a_host_with_gpus_is_left_as_it_was(server, processes):
    source = """
        import os, torch, torch.distributed as dist, rdzv.handoff.torch
        rdzv.handoff.torch.init_method.uses_nccl = lambda _: True
        dist.init_process_group("gloo", "rdzv:///job", world_size=1)
        print(os.environ.get("LOCAL_RANK"), rdzv.handoff.torch.hand_off._latest[os.getpid()]._interrupter.limit)
    """
    assert processes.python(source).succeeds() == "None None\n"
