"""What the commands share: the token, and exit codes."""

from __future__ import annotations

import os
from pathlib import Path

import click

import rdzv

HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

JOB_FAILED = 1
_EXIT_CODES: dict[type[rdzv.Error], int] = {
    rdzv.Timeout: 3,
    rdzv.Unavailable: 4,
    rdzv.StateLost: 4,
    rdzv.Conflict: 5,
    rdzv.LimitError: 5,
    rdzv.InvalidRequest: 5,
    rdzv.AuthError: 6,
}


def exit_code(error: rdzv.Error) -> int:
    return _EXIT_CODES.get(type(error), JOB_FAILED)


def read_token(token_file: Path | None) -> str | None:
    """From the file, or else RDZV_TOKEN. Never from a flag, which would show in the process list."""
    if token_file is None:
        return os.environ.get("RDZV_TOKEN", "").strip() or None
    try:
        token = token_file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise click.UsageError(f"cannot read {token_file} as UTF-8 text ({type(error).__name__})") from None
    if not token:
        raise click.UsageError(f"{token_file} holds no token")
    return token
