"""A real Dask cluster on loopback, and ways to look into it."""

import os
import signal
import threading
from contextlib import contextmanager, suppress

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

from tests.support.waiting import PATIENCE, wait_until

WORKERS = 2
_DASKS_THREADS = ("AsyncProcess Dask", "QueueFeederThread", "asyncio_")


@contextmanager
def local_cluster(**options):
    settings = {
        "n_workers": WORKERS,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",  # None still opens port 8787
        "worker_dashboard_address": "127.0.0.1:0",
    }
    # By default Dask looks again 15 s after a worker's death, and closes its nanny if a later test has just killed it.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, LocalCluster(**settings | options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as client:
        yield client


@pytest.fixture
def dask_client(cluster, no_leaks):
    """Every test that uses it also shows that its gangs left no task, thread or server behind."""
    cluster.wait_for_workers(WORKERS, PATIENCE)
    yield cluster
    wait_until(lambda: not leftovers(cluster))
    cluster.wait_for_workers(WORKERS, PATIENCE)
    # The cluster outlives the test, and has replaced the workers that were killed.
    no_leaks.update(psutil.Process(nanny.pid) for nanny in cluster.cluster.workers.values() if nanny.pid)
    no_leaks.update(each for each in threading.enumerate() if each.name.startswith(_DASKS_THREADS))


def leftovers(client):
    scheduler = client.cluster.scheduler
    tasks = [key for key in list(scheduler.tasks) if "gang-" in str(key)]
    servers = [name for name in list(scheduler.plugins) if name.startswith("rdzv")]
    on_workers = [name for names in client.run(rdzv_threads, on_error="ignore").values() for name in names]
    return tasks + servers + on_workers


def rdzv_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("rdzv")]


def listeners(pid=None):
    return {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}


def first_time(marker):
    """True for one caller, over all workers and attempts."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(folder):
    (folder / f"frozen-{os.getpid()}").touch()
    signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it may let this thread run on to the end of its task.


@contextmanager
def thawed_afterwards(folder):
    try:
        yield
    finally:
        for marker in folder.glob("frozen-*"):
            with suppress(ProcessLookupError):  # it has been restarted
                os.kill(int(marker.name.partition("-")[2]), signal.SIGCONT)


def kill_worker(client, address):
    os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)
    wait_until(lambda: address not in client.nthreads())
