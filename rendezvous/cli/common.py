"""What the commands share: options, a session with the server, and the printing of errors."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

import rdzv
from rdzv import launchers
from rdzv.blocking.link import Link
from rdzv.session.arguments import given_or_environment, parse_seconds
from rdzv.tls import Tls
from rendezvous.cli.finding import Connection, Found, find
from rendezvous.core.views.shapes import Summary
from rendezvous.exit_codes import UnknownJob, exit_code
from rendezvous.text.terminal import escape_controls

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class TypedPath(click.Path):
    """A shell leaves the tilde in `--flag=~/path` as it is, and so does a variable's file."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(str(value).strip()), param, ctx)


HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}
EXISTING_FILE = TypedPath(exists=True, dir_okay=False, path_type=Path)
JOB_OPTION = click.option("--job", help="The job's name.  [default: RDZV_JOB, else the launcher's]")


def together(*options: Decorator) -> Decorator:
    """Several options as one decorator. `--help` shows them in this order."""
    return lambda command: reduce(lambda decorated, each: each(decorated), reversed(options), command)


def seconds_option(flag: str, default: str | None, text: str, *names: str, **settings: Any) -> Decorator:
    return click.option(
        flag, *names, type=parse_seconds, default=default, show_default=True, metavar="TIME", help=text, **settings
    )


def tls_flags() -> Tls | None:
    """What the current command's `tls_options` were given, if anything."""
    return click.get_current_context().meta.get("tls")


def _note_tls(context: click.Context, option: click.Parameter, value: Path | bool | None) -> None:
    if value:
        file = {str(option.name).removeprefix("tls_"): str(value)} if isinstance(value, Path) else {}
        context.meta["tls"] = context.meta.get("tls", Tls())._replace(**file)


_tls_option = partial(click.option, expose_value=False, callback=_note_tls)
tls_options = together(
    _tls_option("--tls", is_flag=True, help="Use TLS, and trust the system's CAs."),
    _tls_option("--tls-ca", type=EXISTING_FILE, help="Use TLS, and trust these CAs."),
    _tls_option("--tls-cert", type=EXISTING_FILE, help="A client certificate."),
    _tls_option("--tls-key", type=EXISTING_FILE, help="Its private key."),
)


token_options = together(
    click.option("--token-file", type=EXISTING_FILE, help="File with the token.  [default: RDZV_TOKEN, else your own]"),
    click.option("--insecure", is_flag=True, help="Use no token, and a server that is open to anyone."),
)
CONNECTION = ("endpoint", "token_file", "insecure", "timeout")


def client_options(timeout: float) -> Decorator:
    """A command takes these as `**connection`, and passes them to `session_on`."""
    return together(
        click.option("--endpoint", help="The server.  [default: RDZV_ENDPOINT, else the job's own, or port 29400]"),
        token_options,
        tls_options,
        seconds_option("--timeout", str(timeout), "Longest wait."),
    )


@contextmanager
def usage_errors() -> Iterator[None]:
    """Other packages raise `ValueError` for a bad argument. This prints it, and exits with 2."""
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@contextmanager
def told_errors() -> Iterator[None]:
    """Turns an error into a message and an exit code."""
    with usage_errors():
        try:
            yield
        except rdzv.Error as error:
            say(str(error))
            raise click.exceptions.Exit(exit_code(error)) from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(128 + signal.SIGINT) from None


def connection_from(flags: dict[str, Any]) -> Connection:
    return Connection(**flags, tls=tls_flags())


def found_job(typed: str, connection: Connection, *, looks_only: bool, is_for_script: bool = False) -> Found:
    found = find(typed, connection, looks_only=looks_only, is_for_script=is_for_script)
    if found.job != typed.strip() and not looks_only:
        say(f"{typed!r} is job {found.job!r}")
    return found


@contextmanager
def session_on(job: str | None, *, is_operator: bool = False, looks_only: bool = False, **flags: Any) -> Iterator[Link]:
    """A session for a short command. It says what it waits for, and turns an error into a message and an exit code."""
    if not (given_or_environment(job, "RDZV_JOB") or launchers.job_name()):
        is_flag = any("--job" in each.opts for each in click.get_current_context().command.params)
        raise click.UsageError(f"the job has no name: {'pass --job' if is_flag else 'give one'}, or set RDZV_JOB")
    with told_errors():
        connection = connection_from(flags)
        if job is not None and job.strip():
            found = found_job(job, connection, looks_only=looks_only, is_for_script=not is_operator)
            if (entry := found.entry) is not None and not entry.is_live and (found.job != job.strip() or looks_only):
                raise UnknownJob(f"job {found.job!r} is not running: it is {entry.job['state']}")
            if why := found.why_out_of_reach():
                raise (rdzv.Unavailable if entry and entry.is_live else UnknownJob)(f"job {found.job!r}: {why}")
            job, connection = found.job, found.connection
        with closing(Link(connection.options(job, is_operator)._replace(on_wait=say))) as link:
            yield link


def check_is_known(status: Summary) -> None:
    if status["state"] == "unknown":
        raise UnknownJob(f"this server does not know job {status['job']!r}: `rdzv status` lists those that it does")


def say(text: str) -> None:
    click.echo(f"rdzv: {escape_controls(text)}", err=True)
