"""The files under `--log-dir`.

Generation numbers repeat: each private server counts from 1, and so does a server that has lost its state. So the
first host to come marks a generation's folder as its own. The other hosts of that generation find the same mark, and
any other run goes on to `JOB/run-2`, `JOB/run-3` and so on.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from urllib.parse import quote

import rdzv.aio
from rendezvous.agent.process.console import Console, write_all
from rendezvous.agent.process.output import Sink

_FOLDER_NAME_LENGTH_MAX = 200
_OWNER_FILE = ".owner"
_OWNER_READS_MAX, _READ_AGAIN_SECONDS = 100, 0.05


def folder_name(job: str) -> str:
    """It is escaped, so that it cannot lead out of the log folder."""
    return re.sub(r"^\.", "%2E", quote(job, safe=" "))[:_FOLDER_NAME_LENGTH_MAX]


class LogFolders:
    """The folders of one agent's generations."""

    def __init__(self, job_folder: Path, console: Console) -> None:
        self._job_folder = job_folder
        self._console = console
        self._run: int | None = None

    def choose(self, group: rdzv.aio.Group) -> Path:
        """It may block on the disk."""
        with suppress(OSError):  # Each file then says why it cannot be written.
            first = self._run or self._first_run_to_try(group)
            run = next(run for run in count(first) if _claim(self._folder(run, group), group))
            if run != (self._run or 1):
                self._console.say(f"{self._job_folder} has another run's logs, so these go to {self._run_folder(run)}")
            self._run = run
        return self._folder(self._run or 1, group)

    def _first_run_to_try(self, group: rdzv.aio.Group) -> int:
        """A host that comes in a later generation belongs to the newest run, unless that one is past it."""
        runs = [1, *takewhile(lambda run: self._run_folder(run).exists(), count(2))]
        names = (path.name.removeprefix("generation-") for path in self._run_folder(runs[-1]).glob("generation-*"))
        is_past = any(name.isdecimal() and int(name) > group.generation for name in names)
        # The other hosts may have chosen by now, so their marks are read last.
        marked = (run for run in runs if _owner(self._folder(run, group)) == group.master_endpoint)
        return next(marked, runs[-1] + is_past)

    def _run_folder(self, run: int) -> Path:
        return self._job_folder if run == 1 else self._job_folder / f"run-{run}"

    def _folder(self, run: int, group: rdzv.aio.Group) -> Path:
        return self._run_folder(run) / f"generation-{group.generation}"


def _claim(folder: Path, group: rdzv.aio.Group) -> bool:
    """Returns whether the folder is this generation's. The mark is rank 0's endpoint, which is new in each."""
    folder.mkdir(parents=True, exist_ok=True)
    written = {path.stem for path in folder.glob("rank-*") if path.stat().st_size}
    if not written:
        with suppress(FileExistsError), (folder / _OWNER_FILE).open("x", encoding="utf-8") as mark:
            mark.write(group.master_endpoint)
    return _owner(folder) == group.master_endpoint and written.isdisjoint(f"rank-{r}" for r in group.worker_ranks)


def _owner(folder: Path) -> str:
    with suppress(FileNotFoundError):
        for _ in range(_OWNER_READS_MAX):  # Another host may have made the file, and not yet written it.
            if owner := (folder / _OWNER_FILE).read_text("utf-8", errors="replace"):
                return owner
            time.sleep(_READ_AGAIN_SECONDS)
    return ""


class LogFile:
    """A sink that appends to a file. If that fails, it says so once and falls back on the console."""

    def __init__(self, path: Path, console: Console, fallback: Sink) -> None:
        self._path = path
        self._console = console
        self._fallback = fallback
        self._descriptor: int | None = None
        self._broken = False

    def write(self, data: bytes) -> None:
        if not self._broken:
            try:
                self._append(data)
            except OSError as error:
                self._broken = True
                self._console.say(f"cannot write {self._path} ({error.strerror}), so that output follows here")
        if self._broken:
            self._fallback.write(data)

    def flush(self) -> None:
        self._fallback.flush()

    def close(self) -> None:
        self.write(b"")  # A worker that wrote nothing gets an empty file.
        self._fallback.close()
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)

    def _append(self, data: bytes) -> None:
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        write_all(self._descriptor, data)
