"""The folder that the probes' threads share with the agent: finds them, asks them, and keeps it fit for use.

Every call may block on the disk.
"""

from __future__ import annotations

import errno
import math
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from rendezvous.agent.watch.probe.process import (
    BAD_FILE,
    Look,
    ProbedProcess,
    frames_of,
    is_locked,
    opened,
    read_literal,
    read_sample,
)
from rendezvous.agent.watch.probe.silence import Stillness, look_without_answer, ring_if_still, stillness_of

_POLL_SECONDS = 0.05
_SILENT_SECONDS, _DUMP_SECONDS, _LOOK_SECONDS = 1.0, 0.5, 3.0
_WATCH_AFTER_SECONDS = 0.4
_POLLS_BETWEEN_SWEEPS = 20
_BLIND_SECONDS = 2.0  # After the folder is made again, the probes need this long to come back.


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
                with suppress(*BAD_FILE):
                    self._processes[name] = self._read_process(self.path / name)
        found = list(self._processes.items())
        for name, process in found:
            progress = process.stem.with_suffix(".progress")
            sample = read_sample(progress) if progress.name in names else None
            if sample is not None or checks_all:
                process.is_alive = is_locked(self.path / name)
                sample = sample if process.is_alive else read_sample(progress)  # It may have written its last since.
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
            each for each in pending if each not in looks and is_locked(each.stem.with_suffix(".process"))
        ]:
            time.sleep(_POLL_SECONDS)
            seconds = time.monotonic() - began_at
            for process in pending:
                has_begun, look = self._answer_of(process)
                ring_after = _LOOK_SECONDS - _DUMP_SECONDS if has_begun else _SILENT_SECONDS
                if look is not None:
                    looks[process], process.silent_since = look, time.monotonic() if process.sample else math.inf
                elif seconds > ring_after + _DUMP_SECONDS or (seconds > _WATCH_AFTER_SECONDS and process.is_stopped()):
                    looks[process] = look_without_answer(process, has_begun, were_still.get(process, False))
                    process.silent_since = min(process.silent_since, began_at)
                elif seconds > _WATCH_AFTER_SECONDS and process not in watches:
                    watches[process] = stillness_of(process)
                elif seconds > ring_after and process not in were_still:
                    were_still[process] = ring_if_still(process, watches[process], has_begun)
        return looks

    def _ask(self) -> str:
        """Returns why it could not."""
        try:
            with opened(self.path / "request", os.O_WRONLY | os.O_CREAT) as descriptor:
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
        pid, namespace, started_at, variables = read_literal(path)
        numbers = {name: int(text) for name, text in dict(variables).items() if str(text).strip().isdecimal()}
        return ProbedProcess(path.with_suffix(""), int(pid), namespace == self._namespace, float(started_at), numbers)

    def _answer_of(self, process: ProbedProcess) -> tuple[bool, Look | None]:
        with suppress(*BAD_FILE):
            number, facts = read_literal(process.stem.with_suffix(".look"))
            if number == self._request and facts is not None:
                others = [(str(name), frames_of(stack)) for name, stack in facts["others"]]
                return True, Look(
                    frames_of(facts["main"]), others, facts, threads_left_out=int(facts["threads_left_out"])
                )
            return number == self._request, None
        return False, None
