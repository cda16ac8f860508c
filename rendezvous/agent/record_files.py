"""The job's record under `--log-dir`, as `rdzv status JOB --all` and `--json` give it.

One agent writes it: that of node rank 0, and also one that runs the job's server, since the record ends with that.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable

import rdzv
from rdzv.session.arguments import given_or_environment
from rdzv.session.masking import masked
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.private_files import PrivatePath, write_private_file
from rendezvous.agent.session import ask_for_record
from rendezvous.text.status import describe_job

_SETTLE_SECONDS = 1.0  # The workers' start comes first.


class RecordFiles:
    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._target: tuple[PrivatePath, JoinOptions] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._has_complained = False

    def write_to(self, folder: PrivatePath | None, options: JoinOptions) -> None:
        """For a new generation. With no folder, another agent writes from now on."""
        self._target = None if folder is None else (folder, options)
        self.refresh()

    def refresh(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
        self._writing = asyncio.create_task(self._write(_SETTLE_SECONDS))

    async def finish(self) -> None:
        if self._writing is not None:
            self._writing.cancel()
            await asyncio.wait([self._writing])
        await self._write(0)

    async def _write(self, delay: float) -> None:
        if self._target is None:
            return
        folder, options = self._target
        await asyncio.sleep(delay)
        try:
            job = await ask_for_record(options)
            if job["state"] != "unknown":
                await asyncio.to_thread(_replace, folder / "record.json", json.dumps(job))
                await asyncio.to_thread(_replace, folder / "record.txt", describe_job(job, whole=True))
        except (rdzv.Error, OSError) as error:
            if not self._has_complained:
                self._has_complained = True
                self._say(f"cannot bring the job's record in {folder} up to date: {error}")


def _replace(path: PrivatePath, text: str) -> None:
    path.replace_with([f"{text}\n".encode(errors="backslashreplace")])


def write_own_error_file(error: rdzv.Error, code: int, say: Callable[[str], None]) -> None:
    if path := given_or_environment(None, "TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": getattr(error, "detail", ""), "timestamp": str(int(time.time()))}
        text = json.dumps({"message": {"message": str(error), "extraInfo": extra, "errorCode": code}})
        try:
            write_private_file(path, masked(text).encode())
        except OSError as problem:
            say(f"cannot write TORCHELASTIC_ERROR_FILE {path}: {problem.strerror}")
