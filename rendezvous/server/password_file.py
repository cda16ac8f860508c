"""The file with the password for etcd."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


def read_password(path: Path) -> str:
    """Only line ends are taken off, since a space may be part of a password. Raises `ValueError`."""
    try:
        password = path.read_text("utf-8-sig").strip("\r\n")
    except OSError as error:
        raise ValueError(f"cannot read the password file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"cannot read {path} as UTF-8 text") from None
    if not password:
        raise ValueError(f"{path} holds no password")
    return password


def reread_password(path: Path) -> str | None:
    """None while the file is being replaced, and for a pipe, which can be read only once."""
    with suppress(ValueError, OSError):
        if path.is_file():
            return read_password(path)
    return None
