"""The log folder, in torchrun's layout, and the streams that each worker gets.

A worker's streams pass through the agent. If they go to one place, they share a channel to keep their order. But a
stdout that is a file of its own stays one, since a program may seek in it.
"""

from __future__ import annotations

import os
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import rdzv.aio
from rdzv.session.masking import masked
from rendezvous.agent.console import FLUSH_SECONDS, STDERR, STDOUT, Console
from rendezvous.agent.plan import LaunchPlan
from rendezvous.agent.plan.output import STREAM_NAMES
from rendezvous.agent.private_files import PrivatePath
from rendezvous.agent.workers.kept_output import KeptOutput
from rendezvous.agent.workers.output import Copier, Stream
from rendezvous.agent.workers.sinks import LogFile, MatchingLines, PrefixedLines, Sink, Unchanged

_FILE_NAME_LENGTH_MAX = 200
_PIECE_BYTES = 2**20  # An exception's message may be of any size.


class Routing:
    def __init__(self, plan: LaunchPlan, console: Console) -> None:
        """Raises `ValueError` if the folder cannot be made."""
        self._output, self._console = plan.output, console
        self.kept = KeptOutput()
        self._role = plan.agent.join.config.member_spec.role
        self._copiers: dict[int | None, Copier] = defaultdict(partial(Copier, console.say))  # None for files
        self._has_files = any(route.to_file for route in plan.output.routes.values())
        self._folder = _make_folder(plan) if self._has_files or plan.output.log_dir else None
        self.record_folder = self._folder if plan.output.log_dir else None
        if self.record_folder is not None:
            host = plan.agent.join.name or plan.agent.join.config.member_spec.host
            console.copy_to(self.record_folder / f"agent-{_file_name(host.strip())}.log")

    @property
    def log_folder(self) -> str:
        return "" if self._folder is None else str(self._folder)

    def describe(self) -> list[str]:
        if self._folder is None:
            return []
        return [f"logs in {self._folder}" if self._has_files else f"record in {self._folder} (--tee 3 adds the output)"]

    def attempt_folder(self, group: rdzv.aio.Group) -> PrivatePath | None:
        """It may block on the disk."""
        if self._folder is None:
            return None
        attempt = self._folder / f"attempt_{group.restarts}"
        with suppress(OSError):  # Each file then says why it cannot be written.
            attempt.mkdir()
            for slot in range(len(group.worker_ranks)):
                (attempt / str(slot)).mkdir()
                (attempt / str(slot) / "error.json").unlink()  # A resize spends no restart.
            for descriptor in filter(self._output.filters.get, STREAM_NAMES):
                (attempt / f"filtered_{STREAM_NAMES[descriptor]}.log").open_to_append().close()
        return attempt

    def take_over_error_files(self, attempt: PrivatePath, slots: int) -> None:
        """The workers wrote them, with their own modes and perhaps a token. It may block on the disk."""
        for path in (attempt / str(slot) / "error.json" for slot in range(slots)):
            with suppress(OSError), path.open_to_read() as file:
                path.replace_with(map(_masked, iter(partial(file.read, _PIECE_BYTES), b"")))

    def open_streams(self, folder: PrivatePath | None, slot: int, rank: int, generation: int) -> Iterator[Stream]:
        """stderr's, and stdout's unless that is the agent's own. The caller has the first if the second fails."""
        kept = self.kept.tail_for(generation, rank)
        yield (stderr := Stream(*self._open(folder, slot, rank, STDERR), kept))
        out, err = (self._output.routes[slot, descriptor] for descriptor in STREAM_NAMES)
        is_only_shown = out.to_console and not out.to_file
        if is_only_shown and out == err and self._console.is_one_file:
            yield stderr
        elif is_only_shown and not out.prefix and stat.S_ISREG(os.fstat(STDOUT).st_mode):
            self.kept.note = "leaves out stdout, which its workers write straight to a file"
        else:
            yield Stream(*self._open(folder, slot, rank, STDOUT), kept)

    def close(self, wait_for_reader: bool) -> None:
        for copier in self._copiers.values():
            copier.close(None if wait_for_reader else FLUSH_SECONDS)

    def _open(
        self, folder: PrivatePath | None, slot: int, rank: int, descriptor: int
    ) -> tuple[Sink, PrivatePath | int | None, Copier]:
        route, name, console = self._output.routes[slot, descriptor], STREAM_NAMES[descriptor], self._console
        prefix = route.prefix_for(self._role, slot, rank)
        shown: Sink = PrefixedLines(console, descriptor, prefix) if prefix else Unchanged(console, descriptor)
        copier = self._copiers[(STDERR if console.is_one_file else descriptor) if route.to_console else None]
        if folder is None or not route.to_file:
            return (shown, descriptor, copier) if route.to_console else (Sink(), None, copier)
        path = folder / str(slot) / f"{name}.log"
        if not route.to_console:
            return LogFile(path, console, shown), path, copier
        sinks = [LogFile(path, console, Sink()), shown]
        if wanted := self._output.filters[descriptor]:
            sinks.append(MatchingLines(wanted, prefix, LogFile(folder / f"filtered_{name}.log", console, Sink())))
        return Sink(*sinks), path, copier


def _masked(data: bytes) -> bytes:
    return masked(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _make_folder(plan: LaunchPlan) -> PrivatePath:
    root = plan.output.log_dir
    try:
        root = root or Path(tempfile.mkdtemp(prefix="rdzv-logs-", dir=plan.temporary_folder))
        root.mkdir(parents=True, exist_ok=True)
        return PrivatePath.new_folder(f"{_file_name(plan.run_id)}_", root.absolute())
    except OSError as error:
        place = f"--log-dir {root}" if plan.output.log_dir else f"a folder for the logs in {plan.temporary_folder}"
        raise ValueError(f"cannot make {place}: {error.strerror}") from None


def _file_name(text: str) -> str:
    """It is escaped, so that it cannot lead out of the log folder."""
    return re.sub(r"^\.", "%2E", quote(text, safe=" "))[:_FILE_NAME_LENGTH_MAX]
