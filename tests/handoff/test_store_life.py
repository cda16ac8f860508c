"""The workers' store lasts for the whole generation, and serves one default process group after another."""

import re

import pytest

from tests.support.manual import shown
from tests.support.processes import python
from tests.support.versions import torchrun_command
from tests.support.waiting import peek, wait_until

pytestmark = pytest.mark.long

# `start()` makes the default process group by the route that the first argument names.
START = """
        import os, sys, time, torch, torch.distributed as dist
        from datetime import timedelta

        route, rank = sys.argv[1], int(os.environ["RANK"])
        if route != "env":
            import rdzv.handoff.torch
        group = rdzv.join() if route == "group" else None

        def start():
            if group:
                rdzv.handoff.torch.init_process_group(group, "gloo", timeout=60)
            else:
                dist.init_process_group("gloo", init_method=f"{route}://", timeout=timedelta(seconds=60))
            return dist.distributed_c10d._get_default_store()

        def finish():
            if group:
                group.close(wait=False)

        def wait_for_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)
"""
ROUTES = [("rdzv run", "env"), ("torchrun", "env"), ("rdzv run", "rdzv"), ("rdzv run", "group")]


@pytest.fixture
def launch(server, processes):
    """Starts an agent for each host. Only `env://` gets the relay: the other routes have no need of it."""

    def start(launcher, route, workers_by_host, source, *arguments):
        store = "relay" if route == "env" else "rank0"
        worker = [*python(START + source), route, *arguments]

        def agent(index, workers):
            sizes = (f"--nnodes={len(workers_by_host)}", f"--nproc-per-node={workers}", "--max-restarts=0")
            if launcher == "rdzv run":
                return processes.agent("--job=job", f"--host=node{index}", f"--store={store}", *sizes, worker=worker)
            backend = ("--rdzv-backend=rdzv", "--rdzv-id=job", f"--rdzv-conf=host=node{index},store={store}")
            return processes.start(*torchrun_command(), *backend, *sizes, "--no-python", *worker)

        return [agent(*each) for each in enumerate(workers_by_host)]

    return start


def results(agents):
    return sorted(re.findall(r"<(.*?)>", "".join(agent.succeeds(150) for agent in agents)))


@pytest.mark.parametrize(
    ("launcher", "route", "destroy"), [*((*each, "no destroy") for each in ROUTES), ("rdzv run", "env", "destroy")]
)
@pytest.mark.cases(long=["torchrun-env-no destroy", "group-no destroy"])
def test_the_store_outlives_rank_0_and_its_whole_host(launch, processes, server, launcher, route, destroy):
    source = """
        store = start()
        dist.barrier()
        if rank == 0:
            store.set("pid", str(os.getpid()))
            for number in range(200):  # these have no replies, and the process does not wait for them
                store.append("last words", "x")
            store.set("done", "")
        elif rank == 1:
            while os.path.exists(f"/proc/{int(store.get('pid'))}"):
                time.sleep(0.01)
            store.set("neighbour", "outlived rank 0")
        else:
            wait_for_file("first host finished")
            pair = dist.new_group([2, 3], use_local_synchronization=True)
            dist.all_reduce(total := torch.tensor(rank), group=pair)
            store.wait(["done"])
            os.write(1, f"<{total} {len(store.get('last words'))} {store.get('neighbour').decode()}>\\n".encode())
        if sys.argv[2] == "destroy":
            dist.destroy_process_group()
        finish()
    """
    agents = launch(launcher, route, [2, 2], source, destroy)
    agents[0].expect("waiting in the exit barrier: 1 of 2 have arrived", "stderr")
    (processes.folder / "first host finished").touch()
    assert results(agents) == ["5 200 outlived rank 0"] * 2
    assert wait_until(lambda: peek(server, lambda core: not core.sessions))


@pytest.mark.parametrize(
    ("launcher", "route", "variables"),
    [*((*each, {}) for each in ROUTES), ("rdzv run", "env", {"TORCH_GLOO_LAZY_INIT": "1"})],
    ids=str,
)
@pytest.mark.cases(long=[" run-env-{}", " run-rdzv-{}"])
def test_the_default_group_is_made_again_and_again_with_one_rank_behind(
    launch, monkeypatch, launcher, route, variables
):
    source = """
        kept, totals = [], []
        for number in range(5):
            if rank == number % 3:  # it starts only once the others are on their way
                for other in {0, 1, 2} - {rank}:
                    wait_for_file(f"starting-{number}-{other}")
                time.sleep(0.2)
            open(f"starting-{number}-{rank}", "w").close()
            kept.append(start())  # as a model that is still around does, this keeps the old connection open
            if "TORCH_GLOO_LAZY_INIT" in os.environ:
                dist.barrier()
            members = sorted({0, 1, 2} - {(number + 1) % 3})
            pair = dist.new_group(members)
            total = torch.tensor(10**rank)
            if rank in members:
                dist.all_reduce(total, group=pair)
            dist.all_reduce(total)
            totals.append(total.item())
            dist.destroy_process_group()
        os.write(1, f"<{totals}>\\n".encode())
        finish()
    """
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert results(launch(launcher, route, [2, 1], source)) == ["[212, 122, 221, 212, 122]"] * 3


@pytest.mark.needs_torch("2.7")
def test_the_documented_line_lets_workers_on_a_relay_host_a_store_of_their_own(launch):
    line = shown("tcpstore.md", "TORCHELASTIC_USE_AGENT_STORE").text.strip()
    source = f"""
        from rdzv.host import free_port
        {line}
        start()
        dist.broadcast(port := torch.tensor(free_port()), 0)
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=2)
        dist.all_reduce(own := torch.tensor(1))
        dist.destroy_process_group()
        start()
        dist.all_reduce(relayed := torch.tensor(2))
        dist.destroy_process_group()
        os.write(1, f"<{{own}} {{relayed}}>\\n".encode())
    """
    assert results(launch("rdzv run", "env", [2], source)) == ["2 4"] * 2
