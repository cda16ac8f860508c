"""The storage that the settings ask for."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rdzv.session.credentials import secret_in_file
from rdzv.tls import Tls, new_context
from rendezvous.journal import Storage

if TYPE_CHECKING:
    from rendezvous.server.settings import Settings


def storage_for(settings: Settings, own_address: str) -> Storage | None:
    """Each is imported on demand: aiohttp alone would double the time that a restart takes."""
    if settings.state_dir is not None:
        from rendezvous.journal.sqlite import SqliteStorage

        return SqliteStorage(settings.state_dir)
    if settings.etcd is None:
        return None
    from rendezvous.journal.etcd import EtcdStorage
    from rendezvous.journal.etcd_login import Credentials

    credentials = None
    if settings.etcd_user is not None:
        if (file := settings.etcd_password_file) is not None:
            credentials = Credentials(settings.etcd_user, read_password(file), partial(reread_password, file))
        elif settings.etcd_password is not None:
            credentials = Credentials(settings.etcd_user, settings.etcd_password.get_secret_value())
    files = Tls(settings.etcd_ca, settings.etcd_cert, settings.etcd_key)
    return EtcdStorage(
        settings.etcd.split(","),
        new_context(files) if any(files) else None,
        credentials,
        settings.etcd_prefix,
        settings.etcd_lease_seconds,
        settings.etcd_keep_history,
        own_address,
    )


def read_password(path: Path) -> str:
    """Only line ends are taken off, since a space may be part of a password. Raises `ValueError`."""
    return secret_in_file(path, "password", strip="\r\n")


def reread_password(path: Path) -> str | None:
    """None while the file is being replaced, and for a pipe, which can be read only once."""
    with suppress(ValueError, OSError):
        if path.is_file():
            return read_password(path)
    return None
