"""The agent's side of the probes' threads. site/_rdzv_sampler.py describes the files.

Every call may block on the disk. What the files hold is checked, since under a sidecar another container writes them.
"""

from __future__ import annotations

import ast
import errno
import fcntl
import math
import os
import re
import shutil
import stat
import tempfile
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

_FILE_BYTES_MAX = 2**20
_POLL_SECONDS = 0.05
_SILENT_SECONDS, _DUMP_SECONDS, _LOOK_SECONDS = 1.0, 0.5, 3.0
_WATCH_AFTER_SECONDS = 0.4
_UNSEEN_SILENT_SECONDS = 10.0  # Where its threads cannot be watched, only a long silence shows that a process is still.
_POLLS_BETWEEN_SWEEPS = 20
_DUMPED_THREAD = re.compile(r"^(Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_BAD_FILE = (OSError, ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError)
_IDLE_SECONDS, _OTHERS_SHARE = 0.02, 0.1
_SAMPLE_LATE_SECONDS, _CPU_SHARE = 1.5, 0.05
_ERROR_LENGTH_MAX = 300
_BLIND_SECONDS = 2.0  # After the folder is made again, the probes need this long to come back.
_WAKE_UPS_MIN = 20  # A thread that waits for the GIL wakes every 5 ms.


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
            sampled_at, worked_at = map(float, _read_literal(self.stem.with_suffix(".work")))
            if now - sampled_at < _SAMPLE_LATE_SECONDS:
                self._use = None
                return min(worked_at, now)
            if not self.is_visible:
                return now
            process = psutil.Process(self.pid)
            use = now, sum(process.cpu_times()[:4]), sum(process.num_ctx_switches())
        except (*_BAD_FILE, psutil.Error):
            return now
        if self._use is None or use[2] != self._use[2] or use[1] - self._use[1] > _CPU_SHARE * (now - self._use[0] + 1):
            self._use = use
        return self._use[0]

    def is_stopped(self) -> bool:
        return self.status() in STOPPED_STATES

    def status(self) -> str:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() if self.is_visible else ""
        return ""


class ProbeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.trouble = ""  # why new processes cannot be watched
        self.is_blind = False  # whether the old ones cannot either
        self._processes: dict[str, ProbedProcess] = {}
        self._request = self._polls = 0
        self._namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
        self._mode, self._made_again_at = 0o700, -math.inf
        with suppress(OSError):
            self._mode = stat.S_IMODE(path.stat().st_mode)
        self._ask()

    def close(self) -> None:
        """Whoever made the folder removes it, but may have done so before it was made again here."""
        if self._made_again_at > -math.inf and self._mode == 0o700:
            shutil.rmtree(self.path, ignore_errors=True)

    def poll(self, checks_all: bool = False) -> list[ProbedProcess]:
        """Reads the latest samples. A process that has gone is returned once more, with its last."""
        self._polls += 1
        checks_all |= not self._polls % _POLLS_BETWEEN_SWEEPS
        names = set()
        with suppress(OSError):
            names = set(os.listdir(self.path))
        if checks_all or self.is_blind or "request" not in names or self._polls == 2:
            self._mend(has_lost_files="request" not in names)
        for name in names:
            if name.endswith(".process") and name not in self._processes:
                with suppress(*_BAD_FILE):
                    self._processes[name] = self._read_process(self.path / name)
        found = list(self._processes.items())
        for name, process in found:
            sample = _read_sample(process.stem.with_suffix(".progress"))
            if sample is not None or checks_all:
                process.is_alive = _is_locked(self.path / name)
                sample = sample if process.is_alive else _read_sample(process.stem.with_suffix(".progress"))
            if sample is not None and process.sample != sample:
                process.sample, process.silent_since = sample, time.monotonic()
            if not process.is_alive:
                del self._processes[name]
                process.gone_at = time.monotonic()
                for suffix in (".process", ".work", ".progress", ".look", ".thread", ".bell", ".new"):
                    with suppress(OSError):
                        process.stem.with_suffix(suffix).unlink()
        return [process for _, process in found]

    def look(self) -> dict[ProbedProcess, Look]:
        """Asks each live process. One that stays silent is made to dump its stacks, if that is safe."""
        self._request += 1
        if self.is_blind or self._ask():
            return {each: Look([], [], {}, "could not be asked", is_busy=True) for each in self._processes.values()}
        looks: dict[ProbedProcess, Look] = {}
        watches: dict[ProbedProcess, Stillness | None] = {}
        were_still: dict[ProbedProcess, bool] = {}
        pending, began_at = list(self._processes.values()), time.monotonic()
        while pending := [
            each for each in pending if each not in looks and _is_locked(each.stem.with_suffix(".process"))
        ]:
            time.sleep(_POLL_SECONDS)
            seconds = time.monotonic() - began_at
            for process in pending:
                has_begun, look = self._answer_of(process)
                ring_after = _LOOK_SECONDS - _DUMP_SECONDS if has_begun else _SILENT_SECONDS
                if look is not None:
                    looks[process], process.silent_since = look, time.monotonic() if process.sample else math.inf
                elif seconds > ring_after + _DUMP_SECONDS or (seconds > _WATCH_AFTER_SECONDS and process.is_stopped()):
                    looks[process] = _look_without_answer(process, has_begun, were_still.get(process, False))
                    process.silent_since = min(process.silent_since, began_at)
                elif seconds > _WATCH_AFTER_SECONDS and process not in watches:
                    watches[process] = _watch(process)
                elif seconds > ring_after and process not in were_still:
                    were_still[process] = _ring_if_still(process, watches[process], has_begun)
        return looks

    def _ask(self) -> str:
        """Returns why it could not."""
        try:
            with _opened(self.path / "request", os.O_WRONLY | os.O_CREAT) as descriptor:
                os.fchmod(descriptor, 0o644)
                os.write(descriptor, b"%12d" % self._request)
        except OSError as error:
            return error.strerror or "it cannot be written"
        return ""

    def _mend(self, has_lost_files: bool) -> None:
        """Makes the folder again after a cleaner, and finds out whether it can be written."""
        try:
            with suppress(FileExistsError):
                self.path.mkdir(0o700, parents=True)
                self.path.chmod(self._mode)
            if has_lost_files:
                self._made_again_at = time.monotonic()
                if (found := self.path.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
                    raise PermissionError(errno.EPERM, "another user has taken its name")
            trouble = self._ask()
        except OSError as error:
            trouble = error.strerror or "it cannot be made"
        self.is_blind = bool(trouble) or time.monotonic() < self._made_again_at + _BLIND_SECONDS
        try:
            with tempfile.TemporaryFile(dir=self.path, buffering=0) as file:
                file.write(b" ")
        except OSError as error:
            trouble = trouble or error.strerror or "it cannot be written"
        self.trouble = trouble

    def _read_process(self, path: Path) -> ProbedProcess:
        pid, namespace, started_at, variables = _read_literal(path)
        numbers = {name: int(text) for name, text in dict(variables).items() if str(text).strip().isdecimal()}
        return ProbedProcess(path.with_suffix(""), int(pid), namespace == self._namespace, float(started_at), numbers)

    def _answer_of(self, process: ProbedProcess) -> tuple[bool, Look | None]:
        with suppress(*_BAD_FILE):
            number, facts = _read_literal(process.stem.with_suffix(".look"))
            if number == self._request and facts is not None:
                others = [(str(name), _frames(stack)) for name, stack in facts["others"]]
                return True, Look(
                    _frames(facts["main"]), others, facts, threads_left_out=int(facts["threads_left_out"])
                )
            return number == self._request, None
        return False, None


def _read_sample(path: Path) -> Sample | None:
    with suppress(*_BAD_FILE):
        *counts, kind, ending, chain, raised_at, uses_gpu, unread, reading = _read_literal(path)
        moves, samples, waiting = map(int, counts)
        chain = [Raised(*map(str, each)) for each in chain]
        symptom, raised = symptom_of(chain), ""
        if chain and not symptom:
            first = f"{chain[0].type.removeprefix('builtins.')}: {chain[0].message}".removesuffix(": ")
            place = f" at {innermost_own(_frames(raised_at))}" if raised_at else ""
            raised = " ".join(masked(first).split())[:_ERROR_LENGTH_MAX] + place
        is_fit = reading is not None and OPERATIONS["progress"]["steps"].accepts([*reading, None])
        facts = symptom if ending else None, bool(uses_gpu), str(unread), raised, Steps(*reading) if is_fit else None
        return Sample(moves, samples, waiting, str(kind), ending and str(ending), *facts)
    return None


def _watch(process: ProbedProcess) -> Stillness | None:
    with suppress(*_BAD_FILE):
        return (
            Stillness(process.pid, int(_read_literal(process.stem.with_suffix(".thread"))))
            if process.is_visible
            else None
        )
    return None


def _ring_if_still(process: ProbedProcess, watch: Stillness | None, has_begun: bool) -> bool:
    """A stopped process is not rung, since it would dump when it runs again."""
    is_long_silent = not has_begun and time.monotonic() - process.silent_since > _UNSEEN_SILENT_SECONDS
    is_still = is_long_silent if watch is None else watch.is_still()
    with suppress(OSError):
        process.dumped_bytes = process.stem.with_suffix(".process").stat().st_size
        if is_still and not process.is_stopped():
            with _opened(process.stem.with_suffix(".bell"), os.O_RDWR) as bell:
                os.write(bell, b"\n")
    return is_still


def _look_without_answer(process: ProbedProcess, has_begun: bool, was_still: bool) -> Look:
    dump, status = "", process.status()
    if process.is_stopped():
        return Look([], [], {}, "is stopped")
    if not was_still:
        return Look([], [], {}, "is too busy to answer" if status else "does not answer", is_busy=True)
    with suppress(OSError), _opened(process.stem.with_suffix(".process"), os.O_RDONLY) as descriptor:
        dump = os.pread(descriptor, _FILE_BYTES_MAX, process.dumped_bytes).decode("unicode_escape", "replace")
    # The main thread is dumped last, and the current one is the probe's.
    stacks = [_frames(_DUMPED_FRAME.findall(text)) for kind, text in _DUMPED_THREAD.findall(dump) if kind == "Thread"]
    if stacks:
        others = [("unnamed", each) for each in stacks[:-1]]
        return Look(stacks[-1], others, {"is_unread": has_begun}, "" if has_begun else "holds the GIL")
    return Look([], [], {}, f"does not answer, and its state is {status}" if status else "is stopped or frozen")


def _frames(innermost_first: Any) -> list[str]:
    return [format_frame(str(file), int(line), str(function)) for file, line, function in reversed(innermost_first)]


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read_literal(path: Path) -> Any:
    with _opened(path, os.O_RDONLY) as descriptor, open(descriptor, "rb", closefd=False) as file:
        return ast.literal_eval(file.readline(_FILE_BYTES_MAX).decode())


def _is_locked(path: Path) -> bool:
    try:
        with _opened(path, os.O_RDONLY) as descriptor:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class Stillness:
    """For a process whose probe has been silent since this was made. Busy threads can cause that too."""

    def __init__(self, pid: int, probe_thread: int) -> None:
        self._pid, self._probe_thread = pid, probe_thread
        self._before = self._use()

    def is_still(self) -> bool:
        """True if no thread runs, or if one runs alone and does not give up the GIL, as it would in Python code."""
        if self._before is None or (after := self._use()) is None:
            return False
        *others, busiest = sorted(seconds - self._before[0].get(thread, 0) for thread, seconds in after[0].items())
        is_alone = sum(others) <= _IDLE_SECONDS + _OTHERS_SHARE * busiest
        return is_alone and (busiest <= _IDLE_SECONDS or after[1] - self._before[1] >= _WAKE_UPS_MIN)

    def _use(self) -> tuple[dict[int, float], int] | None:
        """Each thread's CPU time, and how often the probe's has slept."""
        with suppress(psutil.Error):
            times = {thread.id: thread.user_time for thread in psutil.Process(self._pid).threads()}
            return times, psutil.Process(self._probe_thread).num_ctx_switches().voluntary
        return None
