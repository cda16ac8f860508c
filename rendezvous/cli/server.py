"""`rdzv-server`: the daemon."""

from __future__ import annotations

import os
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import ByteSize, SecretStr, ValidationError

import rdzv
from rdzv.session.arguments import given_or_environment
from rdzv.session.credentials import read_token
from rendezvous.cli.common import EXISTING_FILE, HELP_OPTIONS, usage_errors
from rendezvous.core.invariants import BrokenInvariant
from rendezvous.journal import BadState
from rendezvous.server.daemon import LOG_FORMATS, log_to_stderr, run_daemon
from rendezvous.server.net.listeners import CannotListen
from rendezvous.server.server import Server
from rendezvous.server.settings import Settings, flag_of

_PREFIX = "RDZV_SERVER_"
_ETCD_PASSWORD = f"{_PREFIX}ETCD_PASSWORD"
_METAVARS = {ByteSize: "SIZE", float: "TIME", str: "TEXT", Path: "PATH"}
if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PATHS = {"token_file", *(name for name, field in Settings.model_fields.items() if Path in get_args(field.annotation))}


def _setting_options() -> list[click.Parameter]:
    """A flag for each setting, but for the secrets, which must not show in a process list."""
    options: list[click.Parameter] = []
    for name, field in Settings.model_fields.items():
        default = field.default
        if isinstance(default, bool):
            options.append(click.Option([flag_of(name)], is_flag=True, default=None, help=field.description))
        elif SecretStr not in get_args(field.annotation):
            shown = default.human_readable().replace(".0", "") if isinstance(default, ByteSize) else default
            text = field.description if default is None else f"{field.description}  [default: {shown}]"
            kind = Path if Path in get_args(field.annotation) else type(default)
            metavar = {"etcd": "URL,...", "etcd_user": "NAME", "etcd_lease_seconds": "TIME"}.get(name) or _METAVARS.get(
                kind, "N"
            )
            options.append(click.Option([flag_of(name)], metavar=metavar, help=text))
    return options


@click.command(params=_setting_options(), context_settings=HELP_OPTIONS)
@click.option("--token-file", metavar="PATH", help="File with the token.  [default: RDZV_TOKEN, else your own secret]")
@click.option("--log-format", metavar="plain|json", help="One line for each event, on stderr.  [default: plain]")
@click.option("--config", type=EXISTING_FILE, envvar=f"{_PREFIX}CONFIG", help="A TOML file with any of these options.")
@click.version_option(rdzv.__version__, prog_name="rdzv-server")
def main(config: Path | None, **flags: str | bool | None) -> None:
    """Serve rdzv: the place where the workers of a distributed job meet.

    Prints "listening on HOST:PORT" when ready, and stops cleanly on SIGTERM. Each option can also be set as a
    variable: --max-job-bytes is RDZV_SERVER_MAX_JOB_BYTES. A flag wins over a variable, and that over --config.
    """
    given = _given_options(flags, config)
    log_format, source = given.pop("log_format", ("plain", ""))
    if (log_format := str(log_format).strip().lower()) not in LOG_FORMATS:
        raise click.UsageError(f"{source}: {log_format!r} is not {' or '.join(LOG_FORMATS)}")
    settings = _settings_from(given)
    log_to_stderr(log_format)
    with usage_errors():
        server = Server(settings)
    try:
        run_daemon(server, _print_addresses)
    except (CannotListen, BadState, BrokenInvariant) as error:
        raise click.ClickException(str(error)) from None


def _given_options(flags: dict[str, str | bool | None], config: Path | None) -> dict[str, tuple[Any, str]]:
    """Each value, with where it came from."""
    in_file = {} if config is None else read_config(config, list(flags))
    given = {name: (value, f"{config}: {flag_of(name)[2:]}") for name, value in in_file.items()}
    for name, flag in flags.items():
        variable = _PREFIX + name.upper()
        text = os.environ.get(variable, "").strip()
        # Kubernetes sets RDZV_SERVER_PORT=tcp://ADDRESS:PORT in every pod beside a Service named rdzv-server.
        if text and not (name.endswith("port") and text.startswith("tcp://")):
            given[name] = text, variable
        if flag is not None:
            given[name] = flag, flag_of(name)
    return given


def _settings_from(given: dict[str, tuple[Any, str]]) -> Settings:
    token_file = Path(os.path.expanduser(str(given.pop("token_file")[0]).strip())) if "token_file" in given else None
    with usage_errors():
        if token := read_token(token_file) or given_or_environment(None, "RDZV_TOKEN"):
            given["token"] = token, str(token_file or "RDZV_TOKEN")
    if password := os.environ.get(_ETCD_PASSWORD):
        given["etcd_password"] = password, _ETCD_PASSWORD
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        source = f"{given[str(problem['loc'][0])][1]}: " if problem["loc"] else ""
        raise click.UsageError(source + problem["msg"].removeprefix("Value error, ")) from None


def _print_addresses(server: Server) -> None:
    click.echo(f"listening on {server.address}")
    if server.tcpstore_address is not None:
        click.echo(f"TCPStore protocol on {server.tcpstore_address}")
    if server.http_address is not None:
        click.echo(f"status page on {'https' if server.plan.tls.cert else 'http'}://{server.http_address}/")


if __name__ == "__main__":
    main(prog_name="rdzv-server")


def read_config(path: Path, names: list[str]) -> dict[str, Any]:
    """By the names of the settings. A relative path starts at the file's own folder."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise click.UsageError(f"cannot read {path} as UTF-8 text ({type(error).__name__})") from None
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{path} is not TOML: {error}") from None
    settings: dict[str, Any] = {}
    for typed, value in table.items():
        name = typed.strip().lower().replace("-", "_").lstrip("_")
        if name not in names:
            raise click.UsageError(f"{path} has the unknown key {typed!r}: {_advice(name, value, names)}")
        if name in settings:
            raise click.UsageError(f"{path} sets {typed!r} twice, in two spellings")
        if isinstance(value, bool) and not isinstance(getattr(Settings.model_fields.get(name), "default", None), bool):
            raise click.UsageError(f"{path}: {typed} is no switch, so it cannot be {str(value).lower()}")
        if name in _PATHS and not (isinstance(value, str) and value.strip()):
            raise click.UsageError(f"{path}: {typed} must be a path in quotes")
        if name in _PATHS:
            value = path.parent / os.path.expanduser(value.strip())
        settings[name] = ",".join(map(str, value)) if name == "etcd" and isinstance(value, list) else value
    return settings


def _advice(name: str, value: object, names: list[str]) -> str:
    if isinstance(value, dict):
        return "all keys go at the top, in no table"
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0].replace('_', '-')}?" if close else "the keys are the flags of `rdzv-server --help`"
