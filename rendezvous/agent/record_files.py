"""The job's record as files, as `rdzv status JOB --all` and `--json` give it.

Under `--log-dir`, the agent of node rank 0 writes it, and also one that runs the job's server, since the record ends
with that. It keeps what a server that lost its state has forgotten. A long list of hosts is fetched and written only
once, to a file of its own, and is put into the record at the end.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, cast

import rdzv
from rdzv.protocol.messages import HISTORY_LENGTH
from rdzv.session.arguments import given_or_environment
from rdzv.session.masking import masked
from rendezvous import saved_jobs
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.private_files import PrivatePath, write_private_file
from rendezvous.agent.session import ask_for_record
from rendezvous.core.views.shapes import ENDED_STATES, GenerationView, HostView, WholeJob, blank_job
from rendezvous.text.status import describe_job
from rendezvous.text.terminal import time_of_day

SMALL_JOB_HOSTS = 32
_SETTLE_SECONDS = 1.0  # The workers' start comes first.
_ANSWER_SECONDS = 3.0


def refresh_seconds(hosts: int) -> float:
    """A record that is not written again in time shows that its job has died."""
    return 15.0 if hosts <= SMALL_JOB_HOSTS else 120.0


class Ending(NamedTuple):
    """Why an agent has left, for a record that the server has not closed."""

    state: str
    reason: str | None = None
    is_news: bool = False  # whether it is the job's end, and the agent that writes the record may not know
    has_failed_here: bool = False


class Record:
    def __init__(self, options: JoinOptions) -> None:
        self._options = options
        self.job: WholeJob | None = None
        self._generations: dict[int, GenerationView] = {}
        self._hosts_on_disk: set[int] = set()  # by generation

    def take_over(self, job: WholeJob) -> None:
        """From another agent's files."""
        self.job = job
        self._generations = {each["generation"]: each for each in job["generations"]}

    async def fetch(self, folder: PrivatePath, on_disk: Callable[..., Awaitable[None]], timeout: float) -> None:
        """Raises what the client and the disk do."""

        async def keep_hosts(number: int, hosts: list[HostView]) -> None:
            await on_disk((folder / f"hosts-{number}.json").replace_with, [json.dumps(hosts).encode()])
            self._hosts_on_disk.add(number)

        job = await ask_for_record(self._options, self._generations, self._hosts_on_disk, keep_hosts, timeout)
        if job["state"] == "unknown":
            return
        known = self._generations
        for new in job["generations"]:
            old = known.get(new["generation"])
            is_poorer = old is not None and old["cause"] and (new["last_step"] is None or not new["cause"])
            known[new["generation"]] = old if old is not None and is_poorer else new
        self._generations = {number: known[number] for number in sorted(known, reverse=True)[:HISTORY_LENGTH]}
        job["generations"], job["generation_count"] = list(self._generations.values()), len(self._generations)
        self.job = job

    def stamped(self, ending: Ending | None, defaults: dict[str, Any], every: float) -> dict[str, Any]:
        """`defaults` are for what the server has not said."""
        job: dict[str, Any] = {**self.job} if self.job else {**blank_job(self._options.job), **defaults}
        job |= {name: defaults.get(name) for name in ("about", "started_at") if job[name] is None}
        is_final = job["state"] in ENDED_STATES and job.get("written", {}).get("is_final", True)
        if ending is not None and not is_final:
            job = saved_jobs.concluded(job, ending.state, ending.reason and masked(ending.reason), time.time())
        elif not is_final and job["state"] in ENDED_STATES:  # Only the agent that wrote it had gone.
            job |= {"state": defaults.get("state", "running"), "reason": None, "ended_at": None}
        return saved_jobs.stamped(job, every, is_final)

    def write(self, folder: PrivatePath, job: dict[str, Any], is_last: bool) -> None:
        """It blocks on the disk."""
        numbers = [each["generation"] for each in job["generations"]]
        _write_files(folder, job, self._hosts_on_disk & set(numbers if is_last else numbers[:1]))


class RecordFiles:
    """For `--log-dir`."""

    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._folder: PrivatePath | None = None
        self._record: Record | None = None
        self._every = 0.0
        self._writing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._has_complained = False

    def write_to(self, folder: PrivatePath | None, options: JoinOptions) -> None:
        """For a new generation. With no folder, another agent writes from now on."""
        self._folder, self._record = folder, self._record or Record(options)
        self._every = refresh_seconds(options.size[1])
        self.refresh()

    def refresh(self) -> None:
        self._cancel()
        if self._folder is not None:
            self._writing = asyncio.create_task(self._write(None))
            self._timer = asyncio.get_running_loop().call_later(self._every, self.refresh)

    async def finish(self, ending: Ending) -> None:
        self._cancel()
        if self._writing is not None:
            await asyncio.wait([self._writing])
        await self._write(ending)

    def _cancel(self) -> None:
        for each in (self._writing, self._timer):
            if each is not None:
                each.cancel()

    async def _write(self, ending: Ending | None) -> None:
        if (folder := self._folder) is None or (record := self._record) is None:
            return
        await asyncio.sleep(_SETTLE_SECONDS * (ending is None))
        try:
            try:
                await record.fetch(folder, asyncio.to_thread, _ANSWER_SECONDS)
            except rdzv.Unavailable:  # That is said elsewhere, and the record must still show that this agent lives.
                if record.job is None:
                    raise
            if record.job is not None:
                await asyncio.to_thread(
                    record.write, folder, record.stamped(ending, {}, self._every), ending is not None
                )
        except (rdzv.Error, OSError, RuntimeError) as error:
            if not self._has_complained:
                self._has_complained = True
                self._say(f"cannot bring the job's record in {folder} up to date: {error}")


class _HostsOnDisk:
    """In place of a generation's list of hosts, so that only one list is in memory at a time."""

    def __init__(self, path: PrivatePath, count: int) -> None:
        self._path, self._count = path, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[HostView]:
        with self._path.open_to_read() as file:
            yield from json.load(file)


def _write_files(folder: PrivatePath, job: dict[str, Any], whole: set[int]) -> None:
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
    shown = job | {"generations": generations}
    if job["state"] == saved_jobs.UNFINISHED:
        as_of = f"unfinished at {time_of_day(job['written']['at'])} (`rdzv status FOLDER` says if it is still alive)"
        shown |= {"state": as_of, "ranks": "", "members": [], "member_count": 0, "workers": None}
        shown["generations"] = [each if each["ended_at"] else each | {"state": "unfinished"} for each in generations]
    text = describe_job(cast(WholeJob, shown), whole=True)
    (folder / "record.txt").replace_with([f"{text}\n".encode(errors="backslashreplace")])


def write_own_error_file(error: rdzv.Error, code: int, say: Callable[[str], None]) -> None:
    if path := given_or_environment(None, "TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": getattr(error, "detail", ""), "timestamp": str(int(time.time()))}
        text = json.dumps({"message": {"message": str(error), "extraInfo": extra, "errorCode": code}})
        try:
            write_private_file(path, masked(text).encode())
        except OSError as problem:
            say(f"cannot write TORCHELASTIC_ERROR_FILE {path}: {problem.strerror}")
