"""Keeps a job in its user's index, so that commands find it with no endpoint, also after it has ended.

The agents of node rank 0 and of the server write the entry. Any other does so only if it finds none that is being kept
up, as in a home that it does not share. Nothing here may hold up or fail a job, so it says nothing of its troubles.
"""

from __future__ import annotations

import asyncio
import getpass
import json
import os
import random
import shlex
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import rdzv
from rdzv.aio.timeouts import within
from rdzv.handoff.helpers import run_into_future
from rdzv.protocol.endpoints import is_loopback
from rdzv.protocol.messages import REASON_LENGTH_MAX, About
from rdzv.session.arguments import clipped
from rdzv.threads import run_in_thread
from rendezvous import saved_jobs
from rendezvous.agent.private_files import PrivatePath
from rendezvous.agent.record_files import SMALL_JOB_HOSTS, Ending, Record, refresh_seconds
from rendezvous.agent.session import AgentSession
from rendezvous.core.base.folding import Line
from rendezvous.core.views.shapes import Summary
from rendezvous.saved_jobs import Place

T = TypeVar("T")

_FIRST_SECONDS, _OTHERS_SECONDS = 0.5, 2.0  # The workers' start comes first, and then the two that always write.
_ANSWER_SECONDS, _DISK_SECONDS = 1.0, 5.0
_TROUBLES = OSError, ValueError, TypeError, KeyError, RuntimeError


def describe_launch(command: Sequence[str], logs: str = "") -> About:
    owner, folder = str(os.geteuid()), ""
    with suppress(OSError, KeyError):
        owner = getpass.getuser()
    with suppress(OSError):
        folder = os.getcwd()
    return About._make(clipped(each, REASON_LENGTH_MAX) for each in (shlex.join(command), owner, folder, logs))


class Listing:
    """`output` gives the end of the workers' output on this host."""

    def __init__(
        self,
        session: AgentSession,
        about: About,
        token_file: Path | None,
        runs_server: Callable[[], bool],
        output: Callable[[], list[Line]] = list,
    ) -> None:
        self._session, self._about, self._runs_server, self._output = session, about, runs_server, output
        self._token_file = None if token_file is None else str(token_file.absolute())
        self._record = Record(session.options)
        self._folder: Path | None = None
        self._is_writer = self._is_forming = False
        self._saved_output: list[Line] = []
        self._trouble: str | None = None
        self._began_at = time.time()
        self._due = asyncio.Event()
        self._keeping = asyncio.create_task(self._keep())
        session.on_connection(self._describe)

    def refresh(self, trouble: str | None = None) -> None:
        """For a new generation, a hang, or a `trouble` that has stopped the workers and that no server can tell of."""
        self._trouble = trouble
        self._describe()
        self._due.set()

    async def finish(self, ending: Ending) -> None:
        if self._trouble and not ending.is_news and ending.reason:
            ending = ending._replace(reason=f"{self._trouble}, and then {ending.reason}")
        self._keeping.cancel()
        await asyncio.wait([self._keeping])
        has_come_to_job = self._session.briefing.peers is not None or self._is_writer or ending.is_news
        with suppress(*_TROUBLES):
            if has_come_to_job:
                await self._write(ending)

    def _describe(self) -> None:
        if self._session.has_joined and self._session.group.rank == 0:
            self._session.describe_job(self._about)

    @property
    def _is_first(self) -> bool:
        session, peers = self._session, self._session.briefing.peers
        is_member = session.has_joined and peers is not None and peers.generation == session.group.generation
        return self._runs_server() or (is_member and session.group.rank == 0)

    @property
    def _size(self) -> int:
        return self._session.options.size[1]

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_FIRST_SECONDS)
            if not self._is_first and self._size > 1:
                await asyncio.sleep(_OTHERS_SECONDS * (1 + random.random() * (self._size > SMALL_JOB_HOSTS)))
            self._due.clear()
            with suppress(*_TROUBLES):
                await self._write(None)
            with suppress(TimeoutError):
                await within(refresh_seconds(1 if self._is_forming else self._size), self._due.wait())

    async def _write(self, ending: Ending | None) -> None:
        folder = await self._find_folder()
        entry = None
        with suppress(*_TROUBLES):
            entry = await _on_disk(saved_jobs.read_entry, folder)
        is_small, place = self._size <= SMALL_JOB_HOSTS, self._place()
        is_left_to_it = (
            entry is None or saved_jobs.is_own(entry.stamp) or not (entry.is_live or entry.stamp["is_final"])
        )
        self._is_writer = (
            self._is_first or is_left_to_it or (self._is_forming and entry is not None and not entry.is_live)
        )
        is_among_first = is_small or (self._session.has_joined and self._session.group.rank < SMALL_JOB_HOSTS)
        has_news = bool(self._trouble) if ending is None else ending.is_news
        if self._is_writer or (has_news and is_among_first):
            record = self._record
            if entry is not None and record.job is None and not self._is_forming:
                with suppress(*_TROUBLES):
                    record.take_over(await _on_disk(entry.whole))
            await _on_disk(partial(folder.mkdir, 0o700, exist_ok=True))
            private = PrivatePath.inside_private(folder)
            if (self._is_first or is_small) and not self._session.is_server_lost:
                with suppress(rdzv.Error):
                    await record.fetch(private, _on_disk, _ANSWER_SECONDS)
            job = record.stamped(ending, self._default_job(), refresh_seconds(self._size))
            if self._trouble and ending is None and not job["written"]["is_final"]:
                stamp, job = job["written"], saved_jobs.concluded(job, "lost", self._trouble, time.time())
                job |= {"state": saved_jobs.UNFINISHED, "ended_at": None, "written": stamp | {"state": "recovering"}}
            await _on_disk(self._write_files, private, job, place, ending is not None)
        # Other hosts cannot ask a server on loopback, so they read this while the job runs.
        if place.is_loopback if ending is None else is_among_first or self._is_writer or ending.has_failed_here:
            await self._save_output(folder)

    async def _find_folder(self) -> Path:
        """Until its first generation, a launch has no name but its job's and its server's."""
        options, peers = self._session.options, self._session.briefing.peers
        index = await _on_disk(saved_jobs.make_index) if self._folder is None else self._folder.parent
        if self._folder is None and self._is_first:
            await _on_disk(saved_jobs.prune, index)
        place = self._place()
        launch = (place.endpoint, place.host * place.is_loopback) if peers is None else peers.run
        folder = index / saved_jobs.folder_name(options.job, launch)
        if self._folder not in (None, folder):
            self._record = Record(options)
            if self._is_forming and self._is_writer and self._folder is not None:
                await _on_disk(partial(shutil.rmtree, self._folder, ignore_errors=True))
        self._folder, self._is_forming = folder, peers is None
        return folder

    def _place(self) -> Place:
        options = self._session.options.session
        endpoint, is_local = ",".join(map(str, options.endpoints)), all(is_loopback(e.host) for e in options.endpoints)
        is_in_agent = self._runs_server() or self._session.briefing.server_host is not None
        tls = None if options.tls is None else [None if each is None else os.fspath(each) for each in options.tls]
        return Place(
            endpoint, socket.gethostname(), is_local, is_in_agent, self._token_file, options.token is None, tls
        )

    def _default_job(self) -> dict[str, Any]:
        """What this agent knows without the server."""
        session, peers = self._session, self._session.briefing.peers
        facts = {"about": self._about._asdict(), "started_at": round(peers.run if peers else self._began_at, 3)}
        return facts | {"state": "running" if peers else "forming", "generation": session.generation_number}

    def _write_files(self, folder: PrivatePath, job: dict[str, Any], place: Place, is_last: bool) -> None:
        self._record.write(folder, job, is_last)
        summary = {name: job[name] for name in (*Summary.__annotations__, "written")}
        (folder / "entry.json").replace_with([json.dumps(summary | {"place": place._asdict()}).encode()])

    async def _save_output(self, folder: Path) -> None:
        if (lines := self._output()) != self._saved_output:
            self._saved_output, spec = lines, self._session.options.config.member_spec
            name = saved_jobs.folder_name(spec.host, self._session.name)
            path = PrivatePath.inside_private(folder) / f"output-{name}.json"
            await _on_disk(path.replace_with, [json.dumps([spec.host, lines]).encode()])


async def _on_disk(function: Callable[..., T], *arguments: object) -> T:
    """A home that hangs must not keep the agent from its exit, as a thread of asyncio's would."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()
    run_in_thread("rdzv-index", partial(run_into_future, outcome, partial(function, *arguments)))
    return await within(_DISK_SECONDS, asyncio.wrap_future(outcome))
