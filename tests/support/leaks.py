"""What a test leaves behind. A client that goes on reconnecting finds a later test's server on the reused port."""

import threading
import time

import psutil

from rdzv.process_hooks import open_links

_ENDING_SECONDS = 10
# Pools that a process keeps once it has used them.
_KEPT_THREADS = ("rdzv-reserve", "ThreadPoolExecutor", "pytest_timeout", "Dask-Offload", "tqdm_monitor", "Profile")
_KEPT_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "loky.backend")


def end_clients_of(port):
    """A fixture that stops a server also ends this process's clients of it."""
    for link in list(open_links):
        if any(endpoint.port == port for endpoint in link.session.options.endpoints):
            link.close_at_exit(None)


def alive():
    threads = (each for each in threading.enumerate() if not isinstance(each, threading._DummyThread))
    return {*open_links, *(each for each in threads if not each.name.startswith(_KEPT_THREADS)), *_children()}


def left_since(before, patience=_ENDING_SECONDS):
    """Each in words, once what is ending has had the time to."""
    give_up_at = time.monotonic() + patience
    while (left := alive() - before) and time.monotonic() < give_up_at:
        time.sleep(0.005)
    return sorted(map(_describe, left))


def _children():
    for child in psutil.Process().children():
        try:
            if child.status() != psutil.STATUS_ZOMBIE and not any(
                map(" ".join(child.cmdline()).count, _KEPT_PROCESSES)
            ):
                yield child
        except psutil.NoSuchProcess:
            pass


def _describe(thing):
    if isinstance(thing, threading.Thread):
        return f"the thread {thing.name}"
    if isinstance(thing, psutil.Process):
        return f"the process {thing}"
    return f"a client of job {thing.session.options.job!r} at {thing.session.options.endpoints[0]}"
