"""The job's record under `--log-dir`, as `rdzv status JOB --all` and `--json` give it.

One agent writes it: that of node rank 0, and also one that runs the job's server, since the record ends with that.
It keeps what a server that lost its state has forgotten. A long list of hosts is fetched and written only once, to a
file of its own, and is put into the record at the end.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import rdzv
from rdzv.session.arguments import given_or_environment
from rdzv.session.masking import masked
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.private_files import PrivatePath, write_private_file
from rendezvous.agent.session import ask_for_record
from rendezvous.core.views.shapes import GenerationView, HostView, WholeJob
from rendezvous.text.status import describe_job

_SETTLE_SECONDS = 1.0  # The workers' start comes first.
_GENERATIONS_MAX = 100


class RecordFiles:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._target: tuple[PrivatePath, JoinOptions] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._has_complained = False
        self._generations: dict[int, GenerationView] = {}
        self._hosts_on_disk: set[int] = set()  # by generation

    def write_to(self, folder: PrivatePath | None, options: JoinOptions) -> None:
        """For a new generation. With no folder, another agent writes from now on."""
        self._target = None if folder is None else (folder, options)
        self.refresh()

    def refresh(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
        self._writing = asyncio.create_task(self._write(is_last=False))

    async def finish(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
            await asyncio.wait([self._writing])
        await self._write(is_last=True)

    async def _write(self, is_last: bool) -> None:
        if self._target is None:
            return
        folder, options = self._target
        await asyncio.sleep(0 if is_last else _SETTLE_SECONDS)

        async def keep_hosts(number: int, hosts: list[HostView]) -> None:
            await asyncio.to_thread((folder / f"hosts-{number}.json").replace_with, [json.dumps(hosts).encode()])
            self._hosts_on_disk.add(number)

        try:
            job = await ask_for_record(options, self._generations, self._hosts_on_disk, keep_hosts)
            if job["state"] != "unknown":
                self._merge(job)
                whole = self._hosts_on_disk & set(self._generations if is_last else list(self._generations)[:1])
                await asyncio.to_thread(_write_files, folder, job, whole)
        except (rdzv.Error, OSError, RuntimeError) as error:
            if not self._has_complained:
                self._has_complained = True
                self._say(f"cannot bring the job's record in {folder} up to date: {error}")

    def _merge(self, job: WholeJob) -> None:
        known = self._generations
        for new in job["generations"]:
            old = known.get(new["generation"])
            is_poorer = old is not None and old["cause"] and (new["last_step"] is None or not new["cause"])
            known[new["generation"]] = old if old is not None and is_poorer else new
        self._generations = {number: known[number] for number in sorted(known, reverse=True)[:_GENERATIONS_MAX]}
        job["generations"], job["generation_count"] = list(self._generations.values()), len(self._generations)


class _HostsOnDisk:
    """In place of a generation's list of hosts, so that only one list is in memory at a time."""

    def __init__(self, path: PrivatePath, count: int) -> None:
        self._path, self._count = path, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[HostView]:
        with self._path.open_to_read() as file:
            yield from json.load(file)


def _write_files(folder: PrivatePath, job: WholeJob, whole: set[int]) -> None:
    """`whole` has the generations whose hosts are to be read from their files."""
    generations: list[Any] = [
        {**each, "hosts": _HostsOnDisk(folder / f"hosts-{each['generation']}.json", each["size"] or 0)}
        if each["generation"] in whole
        else each
        for each in job["generations"]
    ]

    def pieces() -> Iterator[str]:
        yield json.dumps({name: value for name, value in job.items() if name != "generations"})[:-1]
        yield ', "generations": ['
        for index, each in enumerate(generations):
            yield ", " * bool(index) + json.dumps(each, default=list)
        yield "]}\n"

    (folder / "record.json").replace_with(map(str.encode, pieces()))
    text = describe_job(cast(WholeJob, {**job, "generations": generations}), whole=True)
    (folder / "record.txt").replace_with([f"{text}\n".encode(errors="backslashreplace")])


def write_own_error_file(error: rdzv.Error, code: int, say: Callable[[str], None]) -> None:
    if path := given_or_environment(None, "TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": getattr(error, "detail", ""), "timestamp": str(int(time.time()))}
        text = json.dumps({"message": {"message": str(error), "extraInfo": extra, "errorCode": code}})
        try:
            write_private_file(path, masked(text).encode())
        except OSError as problem:
            say(f"cannot write TORCHELASTIC_ERROR_FILE {path}: {problem.strerror}")
