"""One Python with a probe, as its files show it. site/_rdzv_sampler.py describes them.

Every call may block on the disk. What the files hold is checked, since under a sidecar another container writes them.
"""

from __future__ import annotations

import ast
import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rdzv.protocol.errors import Symptom
from rdzv.protocol.messages import Steps
from rdzv.protocol.operations import OPERATIONS
from rdzv.session.masking import masked
from rdzv.session.symptoms import Raised, symptom_of
from rendezvous.frames import format_frame, innermost_own

STOPPED_STATES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
FILE_BYTES_MAX = 2**20
BAD_FILE = (OSError, ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError)

_SAMPLE_LATE_SECONDS, _CPU_SHARE = 1.5, 0.05
_ERROR_LENGTH_MAX = 300
_JUST_GONE_SECONDS = 30.0  # Its peers may take this long to fail and be reported.


class Sample(NamedTuple):
    moves: int
    samples: int
    waiting_samples: int
    wait_kind: str  # empty unless it may be waiting
    ending: str | None  # once Python is exiting: its uncaught exception, or empty
    symptom: Symptom | None = None  # of that exception
    uses_gpu: bool = False
    unread: str = ""  # the backend whose moves the probe cannot read, if there is one
    raised: str = ""  # an exception of its own that it is cleaning up after, or has ended with
    steps: Steps | None = None


class Look(NamedTuple):
    """Each stack has its innermost frame last."""

    main: list[str]
    others: list[tuple[str, list[str]]]  # by the name of the thread
    facts: dict[str, Any]  # what `Waits.look` found
    silence: str = ""  # why the probe's thread did not answer, as in "holds the GIL"
    is_busy: bool = False  # whether that is only because other threads keep it from running
    threads_left_out: int = 0


@dataclass(eq=False)
class ProbedProcess:
    stem: Path
    pid: int
    is_visible: bool  # whether its pid means the same here
    started_at: float
    variables: dict[str, int]
    sample: Sample | None = None
    is_alive: bool = True
    gone_at: float = math.inf
    silent_since: float = math.inf  # when its sample last changed, or when it was asked and did not answer
    dumped_bytes: int = field(default=0, repr=False)
    _use: tuple[float, float, int] | None = None  # while its probe is silent: the time, its CPU time and its wake-ups

    @property
    def rank(self) -> int | None:
        return self.variables.get("RDZV_PROBE_RANK", self.variables.get("RANK"))

    def worked_at(self, now: float) -> float:
        """It is `now` if that cannot be known. A probe is silent while native code holds the GIL."""
        try:
            sampled_at, worked_at = map(float, read_literal(self.stem.with_suffix(".work")))
            if now - sampled_at < _SAMPLE_LATE_SECONDS:
                self._use = None
                return min(worked_at, now)
            if not self.is_visible:
                return now
            process = psutil.Process(self.pid)
            use = now, sum(process.cpu_times()[:4]), sum(process.num_ctx_switches())
        except (*BAD_FILE, psutil.Error):
            return now
        if self._use is None or use[2] != self._use[2] or use[1] - self._use[1] > _CPU_SHARE * (now - self._use[0] + 1):
            self._use = use
        return self._use[0]

    def has_just_gone(self) -> bool:
        return not self.is_alive and time.monotonic() - self.gone_at < _JUST_GONE_SECONDS

    def is_stopped(self) -> bool:
        return self.status() in STOPPED_STATES

    def status(self) -> str:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() if self.is_visible else ""
        return ""


def read_sample(path: Path) -> Sample | None:
    with suppress(*BAD_FILE):
        *counts, kind, ending, chain, raised_at, uses_gpu, unread, reading = read_literal(path)
        moves, samples, waiting = map(int, counts)
        chain = [Raised(*map(str, each)) for each in chain]
        symptom, raised = symptom_of(chain), ""
        if chain and not symptom:
            first = f"{chain[0].type.removeprefix('builtins.')}: {chain[0].message}".removesuffix(": ")
            place = f" at {innermost_own(frames_of(raised_at))}" if raised_at else ""
            raised = " ".join(masked(first).split())[:_ERROR_LENGTH_MAX] + place
        is_fit = reading is not None and OPERATIONS["progress"]["steps"].accepts([*reading, None])
        facts = symptom if ending else None, bool(uses_gpu), str(unread), raised, Steps(*reading) if is_fit else None
        return Sample(moves, samples, waiting, str(kind), ending and str(ending), *facts)
    return None


def frames_of(innermost_first: Any) -> list[str]:
    return [format_frame(str(file), int(line), str(function)) for file, line, function in reversed(innermost_first)]


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_literal(path: Path) -> Any:
    with opened(path, os.O_RDONLY) as descriptor, open(descriptor, "rb", closefd=False) as file:
        return ast.literal_eval(file.readline(FILE_BYTES_MAX).decode())


def is_locked(path: Path) -> bool:
    try:
        with opened(path, os.O_RDONLY) as descriptor:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
