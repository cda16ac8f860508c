"""A real training job goes through every kind of fault, with no person. Both launchers get the same ones, on time.

The only help is a scheduler's: an agent that has exited is started again after a while, and a bad host is repaired when
the next fault is due.
"""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from loadtest.figures import Figures, table
from loadtest.healing.cluster import EXAMPLE, FIRST_STEP, PLAIN_WORKER, SEATS, Cluster, Line, running_cluster
from loadtest.processes import kill_tree

FAULTS = ("a crash", "a hang", "a bad host", "a pre-emption", "a restart of the server", "a crash")
RDZV_FLAGS = ("--warm", "--hang-warning=3", "--hang-timeout=5")
STEP_SECONDS = 0.1

_SPARES, _RETURN_SECONDS, _POLL_SECONDS = 2, 5.0, 0.1
_STALL_SECONDS = 180
_FAULT_SECONDS, _TIMED_STEPS, _USEFUL_TARGET = 60, 200, 0.97
_WEIGHTS, _REACHED = r"the weights have the hash (\w+)", r"reached step (\d+)"


class Result(NamedTuple):
    steps_in_time: int  # that stood when the time was up
    weights: str | None  # if it was left to finish
    lines: list[Line]


class _Faults:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._bad_host: str | None = None
        self._exited_at: dict[str, float] = {}
        cluster.listeners.append(self._crash_on_bad_host)

    def inflict(self, fault: str, rank: int) -> str:
        """Returns what it did."""
        cluster, self._bad_host = self._cluster, None
        host, pid = cluster.worker_of(rank)
        if fault == "a restart of the server":
            kill_tree(cluster.processes["server"])
            cluster.processes["server"].wait()
            cluster.start_server()
            return "the server was killed and started again"
        if fault == "a pre-emption":
            cluster.processes[host].terminate()
            return f"the agent on {host} gets TERM"
        self._bad_host = host if fault == "a bad host" else None
        with suppress(ProcessLookupError):  # The job has not recovered from the last fault.
            os.kill(pid, signal.SIGSTOP if fault == "a hang" else signal.SIGKILL)
        if fault == "a bad host":
            return f"every worker on {host} is killed from now on"
        return f"the worker on {host} is {'frozen' if fault == 'a hang' else 'killed'}"

    def wait_until(self, clock: Callable[[], float], moment: float) -> None:
        give_up_at = time.monotonic() + _STALL_SECONDS
        while clock() < moment and not self._cluster.found(_WEIGHTS, time.monotonic() - 1):
            if time.monotonic() > give_up_at:
                raise ChildProcessError(f"the job has not got over a fault in {_STALL_SECONDS} s")
            time.sleep(_POLL_SECONDS)
            for host, agent in list(self._cluster.processes.items()):
                if (
                    agent.poll()
                    and time.monotonic() > self._exited_at.setdefault(host, time.monotonic()) + _RETURN_SECONDS
                ):
                    del self._exited_at[host]
                    self._cluster.start_agent(host)

    def _crash_on_bad_host(self, line: Line) -> None:
        if line.source == self._bad_host and (match := re.search(FIRST_STEP, line.text)):
            with suppress(ProcessLookupError):
                os.kill(int(match[2]), signal.SIGKILL)


def run(
    is_rdzv: bool,
    steps: int,
    fault_seconds: float,
    faults: Sequence[str] = FAULTS,
    show: Callable[[Line], object] = lambda line: None,
    by_steps: bool = False,
    spares: int = _SPARES,
) -> Result:
    """The time runs from the first step, and there is a fault in the middle of each `fault_seconds`.

    With `by_steps`, only the time of steps counts, so a slow machine gets over each fault before the next.
    """
    worker = EXAMPLE if is_rdzv else PLAIN_WORKER, steps, STEP_SECONDS
    with running_cluster(RDZV_FLAGS if is_rdzv else None, worker, spares) as cluster:
        began_at, inflicted = cluster.found(FIRST_STEP)[-1][0].at, _Faults(cluster)
        for line in list(cluster.lines):
            show(line)
        cluster.listeners.append(show)

        def steps_standing() -> int:
            """A restart shows how many it has kept."""
            lines = cluster.found(f"{_REACHED}|has done step (\\d+)")
            return next((int(match[1] or match[2]) for _, match in reversed(lines)), 0)

        def clock() -> float:
            return steps_standing() * STEP_SECONDS if by_steps else time.monotonic() - began_at

        for index, fault in enumerate(faults):
            inflicted.wait_until(clock, (index + 0.5) * fault_seconds)
            show(Line(time.monotonic(), "fault", f"{fault}: {inflicted.inflict(fault, index % SEATS)}"))
        inflicted.wait_until(clock, len(faults) * fault_seconds)
        standing = steps_standing()
        weights = cluster.wait_for(_WEIGHTS)[0][1][1] if is_rdzv else None
        return Result(standing, weights, list(cluster.lines))


def undisturbed_weights(steps: int) -> str:
    with running_cluster([], (EXAMPLE, steps, 0)) as cluster:
        return cluster.wait_for(_WEIGHTS)[0][1][1]


def undisturbed_step_seconds() -> float:
    """With no rdzv in the workers, no probe and no standbys, so that what those cost counts as lost."""
    with running_cluster(["--no-probe"], (PLAIN_WORKER, _TIMED_STEPS, STEP_SECONDS)) as cluster:
        cluster.wait_for(_WEIGHTS)
        (first, first_match), *_, (last, last_match) = cluster.found(_REACHED)
        return (last.at - first.at) / (int(last_match[1]) - int(first_match[1]))


def benchmark(runs: int) -> Figures:
    """One run of each launcher, whatever is asked for, since it takes twenty minutes."""
    seconds = len(FAULTS) * _FAULT_SECONDS
    steps = round(seconds / undisturbed_step_seconds())
    ours = run(True, steps, _FAULT_SECONDS)
    # With spares, c10d's agents take each other's seats after a failure, so torchrun also gets a run with none.
    theirs, alone = (run(False, steps, _FAULT_SECONDS, spares=spares) for spares in (_SPARES, 0))
    rows = [
        (name, str(each.steps_in_time), f"{each.steps_in_time / steps:.1%}")
        for name, each in (("`rdzv run`", ours), ("torchrun", theirs), ("torchrun with no spares", alone))
    ]
    return table((f"{len(FAULTS)} faults in {seconds} s", f"Steps done, of {steps}", "Useful time"), rows), {
        "the weights are those of an undisturbed run": ours.weights == undisturbed_weights(steps),
        f"the useful time is at least {_USEFUL_TARGET:.0%}": ours.steps_in_time >= _USEFUL_TARGET * steps,
    }
