"""Storage in a local folder. All work on the database happens on one thread, off the event loop.

It keeps SQLite's rollback journal. A write-ahead log would save some syncs, but SQLite treats damage in
that log as its end, and would silently drop acknowledged writes.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn, TypeVar

from rendezvous.journal.storage import FORMAT_VERSION, BadState, Piece, StorageFull, StorageLost, check_format, damaged

T = TypeVar("T")

FILE_NAME = "state.db"
_APPLICATION_ID = int.from_bytes(b"rdzv", "big")
_PAGE_BYTES = 4 * 2**20
_FREE_BYTES_MIN = 2**18
_SCHEMA = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE piece (key TEXT PRIMARY KEY, value BLOB NOT NULL);
"""


class SqliteStorage:
    shared = False
    _database: sqlite3.Connection
    _version: int

    def __init__(self, folder: Path) -> None:
        self.name = f"the state in {folder}"
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "rdzv-journal")
        self._lock: int | None = None
        self._open_database = ExitStack()  # empty while no database is open
        self._was_full = False

    async def acquire(self, on_standby: Callable[[str], None]) -> None:
        await self._run(self._acquire)

    async def hold(self) -> NoReturn:
        while True:
            await asyncio.Event().wait()

    async def release(self) -> None:
        """Keep the lock, so that no other server takes the folder while this one waits for its disk to recover."""

    async def close(self) -> None:
        await self._run(self._close)
        self._thread.shutdown()

    async def read(self, before: str) -> AsyncIterator[Piece]:
        after = ""
        while page := await self._run(self._read_page, after, before):
            for piece in page:
                yield piece
            after = page[-1][0]

    async def write(self, pieces: Sequence[Piece]) -> None:
        await self._run(self._write, pieces)

    async def delete(self, start: str, before: str) -> None:
        await self._run(self._database.execute, "DELETE FROM piece WHERE key >= ? AND key < ?", (start, before))

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except sqlite3.OperationalError as error:
            if "is full" in str(error):
                self._was_full = True
                raise StorageFull(f"the disk that holds {self.name} is full") from None
            if "locked" in str(error):
                raise StorageLost(f"another program has locked {self.name}") from None
            if "decode" in str(error) or "no such" in str(error) or "file format" in str(error):
                raise damaged(self.name, f"SQLite says {str(error)!r:.100}") from None
            raise BadState(f"cannot use {self.name}: {error}") from None
        except (sqlite3.DatabaseError, UnicodeError) as error:
            raise damaged(self.name, f"SQLite says {str(error)!r:.100}") from None
        except OSError as error:
            raise BadState(f"cannot use {self.name}: {error.strerror}") from None

    # On the thread

    def _acquire(self) -> None:
        if self._lock is None:
            self._take_lock()
        if self._was_full:
            room = os.statvfs(self._folder)
            if room.f_bavail * room.f_frsize < _FREE_BYTES_MIN:
                raise StorageFull(f"the disk that holds {self.name} is full")
            self._was_full = False
        self._open_database.close()  # each term checks the file anew
        self._open(self._folder / FILE_NAME)

    def _take_lock(self) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise BadState(f"cannot keep the state in {self._folder}: it is a file, not a folder")
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            raise BadState(f"another rdzv server is using {self.name}: stop it, or choose another folder") from None
        self._lock = folder

    def _open(self, path: Path) -> None:
        if not path.exists():
            self._create(path)
        database = self._database = sqlite3.connect(path, isolation_level=None)
        self._open_database.callback(database.close)
        if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise damaged(self.name, f"{FILE_NAME} is empty, or another program's")
        (self._version,) = database.execute("PRAGMA user_version").fetchone()
        check_format(self._version, self.name)
        if (finding := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise damaged(self.name, f"SQLite says {finding.splitlines()[-1]!r}")
        for setting in ("journal_mode = TRUNCATE", "synchronous = FULL", "fullfsync = ON", "secure_delete = OFF"):
            database.execute(f"PRAGMA {setting}")

    def _create(self, path: Path) -> None:
        """Build the file under another name and rename it, so that an empty file always means damage."""
        new = path.with_suffix(".new")
        for leftover in (new, Path(f"{new}-journal"), Path(f"{path}-journal")):
            leftover.unlink(missing_ok=True)
        new.touch(mode=0o600)
        with closing(sqlite3.connect(new, isolation_level=None)) as database:
            database.executescript(_SCHEMA)
        new.rename(path)
        assert self._lock is not None
        os.fsync(self._lock)

    def _close(self) -> None:
        self._open_database.close()
        if self._lock is not None:
            os.close(self._lock)

    def _read_page(self, after: str, before: str) -> list[Piece]:
        page, size = [], 0
        query = "SELECT key, value FROM piece WHERE key > ? AND key < ? ORDER BY key"
        with closing(self._database.execute(query, (after, before))) as pieces:
            for piece in pieces:
                page.append(piece)
                size += len(piece[1]) if isinstance(piece[1], bytes) else 0
                if size >= _PAGE_BYTES:
                    break
        return page

    def _write(self, pieces: Sequence[Piece]) -> None:
        if self._version < FORMAT_VERSION:
            self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._version = FORMAT_VERSION
        insert = "INSERT INTO piece VALUES (?, ?)"
        if len(pieces) == 1:  # skip BEGIN and COMMIT: each statement waits for the GIL while the event loop is busy
            self._database.execute(insert, pieces[0])
            return
        with self._database:
            self._database.execute("BEGIN")
            self._database.executemany(insert, pieces)
