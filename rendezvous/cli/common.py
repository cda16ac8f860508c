"""What the commands share: the token, the way to a server, and exit codes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

import rdzv
from rdzv.blocking.link import Link
from rdzv.session import parting
from rdzv.session.arguments import parse_seconds
from rdzv.session.options import session_options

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


def tls_options(command: Callable[..., None]) -> Callable[..., None]:
    """They set the client's variables, which any worker then inherits."""

    def export(context: click.Context, option: click.Parameter, value: Path | bool | None) -> None:
        if value:
            os.environ["RDZV_TLS"] = "1"
        if isinstance(value, Path):
            os.environ[f"RDZV_{option.name}".upper()] = str(value.absolute())

    files = {
        "--tls-key": "Its private key.",
        "--tls-cert": "A client certificate.",
        "--tls-ca": "Use TLS, and trust these CAs.",
    }
    for flag, text in files.items():
        command = click.option(flag, type=EXISTING_FILE, expose_value=False, callback=export, help=text)(command)
    text = "Use TLS, and trust the system's CAs."
    return click.option("--tls", is_flag=True, expose_value=False, callback=export, help=text)(command)


def client_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that `session_on` takes."""
    options = [
        click.option("--endpoint", help="The server.  [default: RDZV_ENDPOINT, else 127.0.0.1:29400]"),
        click.option("--token-file", type=EXISTING_FILE, help="File with the secret.  [default: RDZV_TOKEN]"),
        click.option(
            "--timeout", type=parse_seconds, default="600", show_default=True, metavar="SECONDS", help="Longest wait."
        ),
    ]
    command = tls_options(command)
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def session_on(job: str | None, endpoint: str | None, token_file: Path | None, timeout: float) -> Iterator[Link]:
    """A session of a short command, which says why it waits. An error ends the command in one line and a code."""
    try:
        options = session_options(job, endpoint, read_token(token_file), None, timeout)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    link = Link(options._replace(on_wait=lambda text: click.echo(f"rdzv: {text}", err=True)))
    try:
        yield link
    except rdzv.Error as error:
        click.echo(f"rdzv: {error}", err=True)
        raise click.exceptions.Exit(exit_code(error)) from None
    finally:
        link.part(parting.closed())
