"""The user's own secret: the token of all who give no other. It is made at first use."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

_VISIBLE_SECONDS = 60.0  # NFS may hide another host's new file for this long.


def own_secret_file() -> str | None:
    """In the first place that can hold it, if any can. Raises `ValueError` for a file that others could read."""
    for base, name in _places():
        with suppress(OSError):
            path = os.path.join(base, name, "token")
            if not os.path.lexists(path):
                _make(base, path)
            if _is_private(base, path):
                return path
    return None


@cache
def secret_of_process() -> str:
    """For a user with no place for a file. It serves a job of one host."""
    return os.urandom(32).hex()


def _places() -> Iterator[tuple[str, str]]:
    if os.path.isabs(base := os.path.expanduser(os.environ.get("XDG_CONFIG_HOME", "").strip())):
        yield base, "rdzv"
    elif os.path.isabs(home := os.path.expanduser("~")) and os.path.isdir(home):
        yield os.path.join(home, ".config"), "rdzv"
    yield "/tmp", f"rdzv-{os.geteuid()}"  # Not TMPDIR, which schedulers set anew for each job.


def _make(base: str, path: str) -> None:
    """Of hosts that start together, the first link wins. Nobody can see a part of the file."""
    for folder in (base, os.path.dirname(path)):
        with suppress(FileExistsError):
            os.makedirs(folder, 0o700)
            _give_to_owner_of_home(base, folder)
    if not _is_owned(base, os.lstat(folder)):
        raise PermissionError
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(os.urandom(32).hex(), file=file, flush=True)
            os.fsync(file.fileno())
        if os.stat(draft).st_mode & 0o066:  # The file system has no modes.
            raise PermissionError
        _give_to_owner_of_home(base, draft)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
    give_up_at = time.monotonic() + _VISIBLE_SECONDS
    while not os.path.lexists(path) and time.monotonic() < give_up_at:
        time.sleep(0.1)


def _give_to_owner_of_home(base: str, path: str) -> None:
    """Root may have a user's home, as under `sudo -E`, and must not lock that user out."""
    if not os.geteuid() and (home := os.stat(os.path.dirname(base))).st_uid:
        with suppress(OSError):
            os.chown(path, home.st_uid, home.st_gid, follow_symlinks=False)


def _is_private(base: str, path: str) -> bool:
    """What another user has put there is passed over, since they know it."""
    entry, folder, file = os.lstat(os.path.dirname(path)), os.stat(os.path.dirname(path)), os.stat(path)
    if not all(_is_owned(base, each) for each in (entry, folder, file)) or not os.access(path, os.R_OK):
        return False
    if file.st_mode & 0o066 and folder.st_mode & 0o011:
        raise ValueError(f"other users can read or change the secret in {path}: delete it, or run chmod 600 on it")
    return True


def _is_owned(base: str, found: os.stat_result) -> bool:
    """The home's owner counts too, as when root in a container has the user's home."""
    return found.st_uid in (os.geteuid(), 0, os.stat(os.path.dirname(base)).st_uid)
