"""The records that agents leave on disk: in a log folder, and in the index by which a user's commands find their jobs.

The index has a folder for each launch, which is laid out like a log folder:

    record.json, record.txt    the record, with who wrote it and when
    entry.json                 the same in short, with the way to the job's server
    output-ID.json             the end of the workers' output on one host
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from typing_extensions import TypedDict

from rdzv.protocol.errors import PLANNED_KINDS
from rendezvous.core.base.folding import Line
from rendezvous.core.views.shapes import ENDED_STATES, Summary, WholeJob
from rendezvous.text.terminal import time_of_day

UNFINISHED = "unfinished"  # in a file, since nobody can change it if the job dies without a word
_KEPT_SECONDS, _KEPT_ENTRIES = 7 * 86400, 200
_SLACK_SECONDS = 60.0  # for clocks that differ, and for NFS's cache


class Stamp(TypedDict):
    at: float
    every: float  # the seconds until it is written again
    host: str
    machine: str  # on which `pid` means that process
    pid: int
    state: str  # the job's, at that time
    is_final: bool  # whether the server has said that the job is over


class Place(NamedTuple):
    """The way to a job's server. It holds no token."""

    endpoint: str
    host: str  # from which that endpoint leads there
    is_loopback: bool
    is_in_agent: bool
    token_file: str | None
    insecure: bool
    tls: list[str | None] | None


class Entry(NamedTuple):
    folder: Path
    job: Summary  # as it is now, as far as the files tell
    stamp: Stamp
    place: Place | None  # None for a log folder

    @property
    def id(self) -> str:
        return self.folder.name[:6]

    @property
    def is_live(self) -> bool:
        return self.job["state"] not in ENDED_STATES

    def whole(self) -> WholeJob:
        """Raises `OSError` or `ValueError`."""
        return cast(WholeJob, _as_it_is_now(json.loads((self.folder / "record.json").read_bytes())))

    def output(self) -> Iterator[tuple[str, list[Line]]]:
        """Of each host that has left any."""
        for path in sorted(self.folder.glob("output-*.json")):
            with suppress(OSError, ValueError, TypeError):
                host, lines = json.loads(path.read_bytes())
                yield host, [Line(*each) for each in lines]


def stamped(job: Any, every: float, is_final: bool) -> dict[str, Any]:
    facts = {"at": round(time.time(), 3), "every": every, "host": socket.gethostname(), "machine": _machine()}
    stamp = facts | {"pid": os.getpid(), "state": job["state"], "is_final": is_final}
    return {**job, "state": job["state"] if job["state"] in ENDED_STATES else UNFINISHED, "written": stamp}


def is_own(stamp: Stamp) -> bool:
    return (stamp["machine"], stamp["pid"]) == (_machine(), os.getpid())


def folder_name(job: str, launch: object) -> str:
    return hashlib.sha256(ascii((job, launch)).encode()).hexdigest()[:24]


def make_index() -> Path:
    """Raises `OSError` if no place can hold it."""
    for index in _indexes():
        with suppress(OSError):
            index.parent.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(index.parent):
                index.mkdir(0o700, exist_ok=True)
                return index
    raise FileNotFoundError


def entries() -> list[Entry]:
    """The newest first. Old ones are removed."""
    found = []
    for index in (each for each in _indexes() if _is_private(each.parent)):
        for folder in prune(index):
            with suppress(OSError, ValueError, TypeError, KeyError):  # It is being made, or is another release's.
                found.append(read_entry(folder))
    return sorted(found, key=lambda each: -(each.job["started_at"] or each.stamp["at"]))


def prune(index: Path) -> list[Path]:
    """Returns the folders that stay. A job that runs writes to its own often."""
    ages = {}
    for folder in index.glob("*"):
        with suppress(OSError):
            ages[folder] = time.time() - folder.stat().st_mtime
    for place, folder in enumerate(sorted(ages, key=ages.__getitem__)):
        if ages[folder] > (_KEPT_SECONDS if place < _KEPT_ENTRIES else 10 * _SLACK_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)
            del ages[folder]
    return list(ages)


def read_entry(folder: Path) -> Entry:
    content = json.loads((folder / "entry.json").read_bytes())
    place = Place(**content.pop("place"))
    return Entry(folder, cast(Summary, _as_it_is_now(content)), content["written"], place)


def read_log_folder(path: Path) -> Entry | None:
    """Of a record, its folder, or the newest in a `--log-dir`. Raises `OSError` or `ValueError`."""
    files = [path] if path.is_file() else [*path.glob("record.json"), *path.glob("*/record.json")]
    if not (files := [each for each in files if each.name in ("record.json", "record.txt")]):
        return None
    folder = max(files, key=lambda each: each.stat().st_mtime).parent
    content = json.loads((folder / "record.json").read_bytes())
    if not isinstance(content, dict) or "written" not in content:
        raise ValueError(f"{folder / 'record.json'} is not from this release of rdzv: read record.txt beside it")
    return Entry(folder, cast(Summary, _as_it_is_now(content)), content["written"], None)


def _as_it_is_now(job: dict[str, Any]) -> dict[str, Any]:
    stamp: Stamp = job["written"]
    if job["state"] != UNFINISHED:
        return job
    if _is_writer_alive(stamp):
        return job | {"state": stamp["state"]}
    last_word = f"at {time_of_day(stamp['at'])} the job was {stamp['state']}"
    return concluded(job, "lost", f"its agent on {stamp['host']} has gone without a word; {last_word}", stamp["at"])


def concluded(job: Any, state: str, reason: str | None, at: float) -> dict[str, Any]:
    """For an end that the server has not told of. All that only a running job has is taken out."""
    ended = {**job, "state": state, "reason": reason, "ended_at": round(at, 3), "hang": None, "joined": None}
    ended |= {"size": 0, "world_size": 0, "spares": 0, "open_barriers": 0, "waited_seconds": None}
    if "generations" in job:
        causes = [each["cause"] for each in job["generations"][:1] if each["cause"]]
        ended["restarts"] = max(job["failures"] - sum(each["kind"] not in PLANNED_KINDS for each in causes), 0)
        ended |= {name: [] for name in ("members", "silent", "slow", "barriers", "key_waits")}
        ended |= {
            "ranks": "",
            "unseated": "",
            "member_count": 0,
            "joining": None,
            "planned_stop": None,
            "workers": None,
        }
        ended["generations"] = [
            each if each["ended_at"] else each | {"state": state, "ended_at": ended["ended_at"]}
            for each in job["generations"]
        ]
    return ended


def _is_writer_alive(stamp: Stamp) -> bool:
    if stamp["machine"] == _machine():
        try:
            os.kill(stamp["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:  # It is a teammate's.
            pass
    return time.time() < stamp["at"] + 2 * stamp["every"] + _SLACK_SECONDS


@cache
def _machine() -> str:
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _indexes() -> Iterator[Path]:
    """Root may have a user's home, as under `sudo -E`, and must leave no folder of its own there."""
    home = Path(os.path.expanduser("~"))
    if (base := Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME", "").strip()))).is_absolute():
        yield base / "rdzv" / "jobs"
        return
    with suppress(OSError):
        if home.is_absolute() and (os.geteuid() or not home.stat().st_uid):
            yield home / ".local" / "state" / "rdzv" / "jobs"
    yield Path("/tmp", f"rdzv-{os.geteuid()}", "jobs")


def _is_private(folder: Path) -> bool:
    """An entry says where to send the proof of a token, so another user's must not be believed."""
    with suppress(OSError):
        found = folder.stat()
        return folder.lstat().st_uid == found.st_uid == os.geteuid() and not found.st_mode & 0o077
    return False
