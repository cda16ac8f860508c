"""The file with the password for etcd."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from rdzv.session.arguments import secret_in_file


def read_password(path: Path) -> str:
    """Only line ends are taken off, since a space may be part of a password. Raises `ValueError`."""
    return secret_in_file(path, "password", strip="\r\n")


def reread_password(path: Path) -> str | None:
    """None while the file is being replaced, and for a pipe, which can be read only once."""
    with suppress(ValueError, OSError):
        if path.is_file():
            return read_password(path)
    return None
