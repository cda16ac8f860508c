"""The store that a hand-off gives PyTorch: its own client, on a relay in another process."""

import signal

import psutil
import pytest

from tests.support.backends import can_split
from tests.support.processes import ROOT, is_gone
from tests.support.programs import members
from tests.support.waiting import wait_until

START = """
        import threading, time, torch.distributed as dist
        from rdzv.handoff.torch import init_process_group

        def start(**options):
            init_process_group(group, "cpu:gloo", **options)
            return dist.distributed_c10d._get_default_store()
"""


def relays_of(child):
    return [process for process in psutil.Process(child.pid).children() if not is_gone(process)]


@pytest.mark.needs_torch("Store.clone", "Store.queue_push", "Store.list_keys")
def test_it_has_all_of_pytorchs_calls_and_only_its_own_keys(server, processes):
    source = """
        group.store.set("the program's", "own")
        start().set("earlier", "")
        store = start().underlying_store
        gloo_keys = set(store.list_keys())
        store.set("a", "1")
        store.clone().queue_push("q", "item")
        print(set(store.list_keys()) - gloo_keys, store.num_keys() - len(gloo_keys), store.queue_len("q"))
        print(store.queue_pop("q"), group.store.get("torch/1/a"), [key for key in gloo_keys if "cpu" not in key])
    """
    (alone,) = members(processes, 1, START + source)
    assert alone.succeeds() == "{'a'} 1 1\nb'item' b'1' []\n"


@pytest.mark.long
def test_a_relay_outlives_signals_and_ends_with_its_hand_off_or_its_worker(server, processes):
    source = """
        start()
        print("first")
        input()
        print(dist.distributed_c10d._get_default_store().add("n", 1))
        start()
        print("second")
        input()
    """
    (alone,) = members(processes, 1, START + source)
    alone.expect("first")
    (first,) = relays_of(alone)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        first.send_signal(number)
    alone.tell()
    alone.expect("^1\nsecond")
    wait_until(lambda: is_gone(first))
    (second,) = relays_of(alone)
    alone.signal(signal.SIGKILL)
    wait_until(lambda: is_gone(second))


@pytest.mark.long
def test_a_call_survives_a_lost_connection_and_has_a_deadline_against_a_silent_server(proxy, processes):
    source = """
        store = start(timeout=3)
        for _ in range(3):
            print(store.add("n", 1))
            input()
    """
    (alone,) = members(processes, 1, START + source, env={"RDZV_ENDPOINT": proxy.endpoint})
    alone.expect("^1")
    proxy.cut()
    alone.tell()
    alone.expect("^2")
    proxy.refuse = True
    proxy.cut()
    alone.tell()
    assert alone.wait() == 1
    alone.expect("^rdzv: PyTorch's store has closed: no rdzv server answered within 3 s", "stderr")


@pytest.mark.long
def test_a_peer_that_never_starts_is_a_timeout_of_the_kind_that_pytorch_raises(server, processes):
    waiting, _ = members(processes, 2, START + "\n        input() if group.rank else start(timeout=1)")
    assert waiting.wait() == 1
    waiting.expect("^torch.distributed.DistStoreError: ", "stderr")


@pytest.mark.long
@can_split
def test_in_a_frozen_program_it_is_a_python_store_and_is_still_interrupted(server, processes):
    source = """
        import sys, torch
        from tests.support.backends import split_as_on_gpus
        sys.frozen = True
        print(type(start().underlying_store).__name__)
        split_as_on_gpus()
        subgroup = dist.split_group(split_ranks=[[0, 1]])
        group.barrier()
        if group.rank == 1:
            group.abort("enough")
            input()
        dist.all_reduce(torch.ones(1), group=subgroup)
    """
    freed, _ = members(processes, 2, START + source, env={"PYTHONPATH": ROOT})
    assert (freed.wait(), freed.stdout) == (1, "TorchStore\n")
    freed.expect("in all_reduce\n", "stderr")


@pytest.mark.long
def test_a_file_in_the_current_folder_hides_no_module_from_the_relay(server, processes):
    (processes.folder / "data").mkdir()
    (processes.folder / "data/token.py").write_text("raise ImportError")
    source = """
        sys.path.remove("")  # as for a script that lies elsewhere
        os.chdir("data")
        print(start().add("n", 1))
    """
    assert members(processes, 1, START + source)[0].succeeds() == "1\n"


@pytest.mark.long
def test_a_relay_does_not_stay_for_a_write_that_no_server_takes(proxy, processes):
    source = """
        store = start()
        print("started")
        input()
        store.set("last", "words")
        os._exit(0)
    """
    (alone,) = members(processes, 1, START + source, env={"RDZV_ENDPOINT": proxy.endpoint})
    alone.expect("started")
    (relay,) = relays_of(alone)
    proxy.refuse = True
    proxy.cut()
    alone.tell()
    wait_until(lambda: is_gone(relay))
