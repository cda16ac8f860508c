"""The names and behaviour of PyTorch that the hand-off rests on. `make test-versions` runs this on other releases."""

import inspect
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as bindings

from rdzv.handoff.torch.backends import backends_over, can_abort_nccl
from rdzv.handoff.torch.interrupt import _COMMUNICATING_MODULES
from tests.support.versions import torch_is_before


@pytest.fixture
def store():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_every_process_group_and_its_backend_can_be_found(store):
    subgroup = dist.new_group()
    found = backends_over(lambda each: each.underlying_store is not None)
    assert [(each.key, each.is_gloo, each.is_wrapped, each.device) for each in found] == [
        ((name, "gloo"), True, False, None) for name in ("0", subgroup.group_name)
    ]


def test_keys_hold_the_count_of_process_groups(store):
    assert (dist.distributed_c10d._world.group_count, dist.new_group().group_name) == (1, "1")


def test_every_nccl_backend_reports_errors_which_is_how_its_abort_is_known():
    nccl = [kind for name, kind in vars(bindings).items() if name.startswith("ProcessGroupNCCL")]
    assert bool(nccl) == dist.is_nccl_available()
    assert all(("get_error" in dir(kind)) == can_abort_nccl() for kind in nccl)
    assert all("options" in dir(kind) for kind in nccl if "_group_start" in dir(kind))  # the older one needs its ranks
    assert "wrapped_pg" in dir(bindings._ProcessGroupWrapper)


@pytest.mark.needs_torch("2.11")
def test_the_debug_wrapper_reports_errors_too():
    """It is all that a build for CPUs has to show that name."""
    assert "get_error" in dir(bindings._ProcessGroupWrapper)


def test_nccl_is_aborted_from_the_release_that_the_docs_name():
    assert can_abort_nccl() != torch_is_before("2.7")


@pytest.mark.needs_torch("2.7")
def test_an_error_has_a_name():
    assert {"SUCCESS", "TIMEOUT"} <= set(bindings.ErrorType.__members__)


def test_no_backend_is_new():
    """Find out whether a new one can be aborted, and whether it takes a GPU, and then add it here."""
    known = {"undefined", "fake", "gloo", "mpi", "ucc", "xccl", "nccl", "nccl2", "nccl-lazy", "nccl-legacy"}
    assert {"gloo", "nccl"} <= set(dist.Backend.backend_list) <= known
    assert dist.Backend.default_device_backend_map["cuda"] == "nccl"


def test_nccls_device_can_be_chosen():
    assert "device_id" in inspect.signature(dist.init_process_group).parameters
    assert callable(torch.cuda.Stream.query)
    if choose := getattr(dist.distributed_c10d, "_nccl2_device", None):
        source = inspect.getsource(choose)
        assert source.index("bound_device_id") < source.index('"LOCAL_RANK"')


def test_a_urls_handler_is_dropped_when_the_start_is_over():
    seen = []

    def handler(url, **_):
        try:
            yield dist.HashStore(), 0, 1
        finally:
            seen.append(dist.is_initialized())

    dist.register_rendezvous_handler("contract", handler)
    dist.init_process_group("gloo", init_method="contract://")
    dist.destroy_process_group()
    assert seen == [True]


@pytest.mark.parametrize("module", sorted(_COMMUNICATING_MODULES))
def test_the_modules_in_which_a_thread_can_be_stuck_are_there(module):
    assert import_module(module).__name__ == module
