"""What PyTorch is told for NCCL. The GPUs and PyTorch's `init_process_group` are stand-ins."""

import os

import pytest
import torch
import torch.distributed as dist

import rdzv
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
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", start)
    return made_current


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
