"""Gangs of two hosts that run hanging_worker.py, and what the status says of them."""

import os
import sys
from contextlib import closing

from rdzv.blocking.link import Link
from rdzv.session.options import session_options
from rendezvous.operations import get_overview
from tests.support.processes import ROOT
from tests.support.waiting import peek, wait_until

WORKER = ROOT / "tests/agent/watch/hanging_worker.py"
PATIENCE = 120


def place(comment, function, worker=WORKER):
    """The `where` of the worker's line that ends with this comment."""
    (number,) = [n for n, line in enumerate(worker.read_text().splitlines(), 1) if line.endswith(f"  # {comment}")]
    return f"{worker}:{number} in {function}"


def start_gang(processes, *options, faults, backend="gloo", env=None):
    os.mkfifo(processes.folder / "release")
    shared = ("--job=job", "--nnodes=2", "--nproc-per-node=2", *options)
    worker = [sys.executable, WORKER, backend, *faults]
    return [processes.agent(*shared, f"--host=node{index}", worker=worker, env=env) for index in range(2)]


def status(job="job"):
    with closing(Link(session_options(job, None, None, None, 30)._replace(is_operator=True))) as link:
        return link.call(get_overview(), None)


def watch_status(condition, job="job"):
    """Returns what `condition` gives for the first status that passes it."""
    with closing(Link(session_options(job, None, None, None, 30)._replace(is_operator=True))) as link:
        seen = []

        def look():
            seen[:] = [link.call(get_overview(), None)]
            return condition(seen[0])

        try:
            return wait_until(look, PATIENCE, pause=0.05)
        except AssertionError as error:
            raise AssertionError(f"{error}: {seen}") from None


def hang(condition=lambda found: True):
    return watch_status(lambda job: job["hang"] and condition(job["hang"]) and job["hang"])


def suspects(found):
    return [(each["rank"], each["host"], each["where"]) for each in found["suspects"]]


def waiting(found):
    """What each set of ranks waits in, without the collective's number."""
    return [(each["ranks"], each["title"].partition(" (")[0]) for each in found["waiting"]]


def release(processes):
    (processes.folder / "release").write_text("\n")


def stays_healthy(server, seconds):
    """For so long by the server's clock, no hang is reported."""
    began_at, count = peek(server, lambda core: (core.now, core.counters.hangs))
    wait_until(lambda: peek(server, lambda core: core.now) > began_at + seconds, pause=0.1)
    assert peek(server, lambda core: core.counters.hangs) == count, status()["hang"]
