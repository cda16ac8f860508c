"""Files that only the agent's user can read, and that are safe in a folder where others can write.

Another user there could rename a folder, and put their own or a link in its place. So the agent holds its folder open,
and reaches each file through that.
"""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import BinaryIO

_WRITE = os.O_WRONLY | os.O_CREAT
_ROOM_BYTES_MIN = 2**20


@dataclass(frozen=True)
class PrivatePath:
    """A new folder, or a path in it. Once its owner lets others read the folder, they can read what is new too."""

    root: Path
    descriptor: int | None
    name: PurePath

    @classmethod
    def new_folder(cls, prefix: str, parent: Path) -> PrivatePath:
        root = tempfile.mkdtemp(prefix=prefix, dir=parent)
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if (owner := os.fstat(descriptor).st_uid) != os.geteuid():
            with tempfile.TemporaryFile(dir=parent) as sample:  # A file server may know this user under another id.
                if os.fstat(sample.fileno()).st_uid != owner:
                    raise PermissionError(errno.EPERM, "another user has replaced the new folder")
        return cls(Path(root), descriptor, PurePath())

    @classmethod
    def inside_private(cls, folder: Path) -> PrivatePath:
        """Nobody else can rename it, so it need not be held open."""
        return cls(folder, None, folder)

    def __truediv__(self, name: str) -> PrivatePath:
        return replace(self, name=self.name / name)

    def __str__(self) -> str:
        return str(self.root / self.name)

    def mkdir(self) -> None:
        with suppress(FileExistsError):
            os.mkdir(self.name, 0o700, dir_fd=self.descriptor)
            self._share(0o700, 0o055)

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.name, dir_fd=self.descriptor)

    def open_to_read(self) -> BinaryIO:
        return open(os.open(self.name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self.descriptor), "rb")

    def open_to_append(self) -> BinaryIO:
        file = open(os.open(self.name, _WRITE | os.O_APPEND, 0o600, dir_fd=self.descriptor), "ab")  # noqa: SIM115
        self._share(0o600, 0o044)
        return file

    def replace_with(self, pieces: Iterable[bytes]) -> None:
        """A reader finds the old file or the new one, never a part."""
        draft = replace(self, name=self.name.with_name(f".{self.name.name}.{os.urandom(4).hex()}"))
        try:
            with draft.open_to_append() as file:
                file.writelines(pieces)
            os.replace(draft.name, self.name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        finally:
            draft.unlink()

    def _share(self, own: int, sharable: int) -> None:
        with suppress(OSError):  # Some file systems have no modes.
            if self.descriptor is not None and (shared := (folder := os.fstat(self.descriptor)).st_mode & sharable):
                os.chown(self.name, -1, folder.st_gid, dir_fd=self.descriptor)
                os.chmod(self.name, own | shared, dir_fd=self.descriptor)


def write_private_file(path: str, data: bytes) -> None:
    """At a place that the user has chosen. It may exist, and be a mount of its own, as a pod's termination log is."""
    with open(os.open(path, _WRITE | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600), "wb") as file:
        found = os.fstat(file.fileno())
        if found.st_uid not in (os.geteuid(), 0) or found.st_nlink > 1:
            raise PermissionError(errno.EPERM, "it is another user's file")
        if stat.S_ISREG(found.st_mode):
            with suppress(PermissionError):
                os.fchmod(file.fileno(), 0o600)
            file.truncate()
        file.write(data)


def guarded_folder(preferred: Path) -> Path:
    """For what is found by its path: one with room, in which nobody can rename another's files, if there is one."""
    for folder in (preferred, Path("/tmp"), Path("/dev/shm")):
        with suppress(OSError):
            mode = folder.stat().st_mode
            has_room = (disk := os.statvfs(folder)).f_bavail * disk.f_frsize >= _ROOM_BYTES_MIN or not disk.f_blocks
            if (mode & stat.S_ISVTX or not mode & 0o022) and os.access(folder, os.W_OK) and has_room:
                return folder
    return preferred
