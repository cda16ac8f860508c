"""What the commands share: the token, the way to a server, and exit codes."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

import rdzv
from rdzv import launchers
from rdzv.blocking.link import Link
from rdzv.session.arguments import given_or_environment, parse_seconds, token_in_file
from rdzv.session.options import session_options
from rendezvous.exit_codes import exit_code
from rendezvous.terminal import harmless

HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
JOB_OPTION = click.option("--job", help="The job's name.  [default: RDZV_JOB, else the launcher's]")


def read_token(token_file: Path | None) -> str | None:
    """From the file, or else RDZV_TOKEN. Never from a flag, which would show in the process list."""
    try:
        return given_or_environment(None, "RDZV_TOKEN") if token_file is None else token_in_file(token_file)
    except ValueError as problem:
        raise click.UsageError(str(problem)) from None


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


def client_options(timeout: float) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The options that `session_on` takes."""
    options: list[Callable[[Callable[..., None]], Callable[..., None]]] = [
        click.option("--endpoint", help="The server.  [default: RDZV_ENDPOINT, else 127.0.0.1:29400]"),
        click.option("--token-file", type=EXISTING_FILE, help="File with the token.  [default: RDZV_TOKEN]"),
        tls_options,
        click.option(
            "--timeout",
            type=parse_seconds,
            default=str(timeout),
            show_default=True,
            metavar="SECONDS",
            help="Longest wait.",
        ),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@contextmanager
def session_on(
    job: str | None, endpoint: str | None, token_file: Path | None, timeout: float, *, is_operator: bool = False
) -> Iterator[Link]:
    """A session of a short command, which says why it waits. Whatever ends it early is a message and an exit code."""
    if not (given_or_environment(job, "RDZV_JOB") or launchers.job_name()):
        is_flag = any("--job" in each.opts for each in click.get_current_context().command.params)
        raise click.UsageError(f"the job has no name: {'pass --job' if is_flag else 'give one'}, or set RDZV_JOB")
    link = None
    try:
        options = session_options(job, endpoint, read_token(token_file), None, timeout)
        link = Link(options._replace(on_wait=say, is_operator=is_operator))
        yield link
    except rdzv.Error as error:
        say(str(error))
        raise click.exceptions.Exit(exit_code(error)) from None
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(128 + signal.SIGINT) from None
    finally:
        if link is not None:
            link.close()


def say(text: str) -> None:
    click.echo(f"rdzv: {harmless(text)}", err=True)
