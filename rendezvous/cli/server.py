"""`rdzv-server`: the daemon."""

from __future__ import annotations

import asyncio
import logging
import signal
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import ByteSize, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

import rdzv
from rendezvous.cli.common import EXISTING_FILE, HELP_OPTIONS, read_token
from rendezvous.journal import BadState
from rendezvous.server.driver import log
from rendezvous.server.listeners import CannotListen
from rendezvous.server.server import Server
from rendezvous.server.settings import Settings, flag_of
from rendezvous.server.system import calm_garbage_collector, new_event_loop

_PREFIX = "RDZV_SERVER_"
_METAVARS = {ByteSize: "SIZE", float: "SECONDS", str: "TEXT", Path: "PATH"}


class DaemonSettings(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True)

    @field_validator("port", mode="before")
    @classmethod
    def _not_a_service_link(cls, port: Any) -> Any:
        """Kubernetes sets RDZV_SERVER_PORT=tcp://ADDRESS:PORT in every pod beside a Service named rdzv-server."""
        is_link = isinstance(port, str) and port.startswith("tcp://")
        return Settings.model_fields["port"].default if is_link else port

    @field_validator("insecure", "etcd_keep_history", mode="before")
    @classmethod
    def _without_spaces(cls, flag: Any) -> Any:
        return flag.strip() if isinstance(flag, str) else flag


def _setting_options() -> list[click.Parameter]:
    """A flag for each setting, but for the token, which must not show in a process list."""
    options: list[click.Parameter] = []
    for name, field in Settings.model_fields.items():
        default = field.default
        if isinstance(default, bool):
            options.append(click.Option([flag_of(name)], is_flag=True, default=None, help=field.description))
        elif name != "token":
            shown = default.human_readable().replace(".0", "") if isinstance(default, ByteSize) else default
            text = field.description if default is None else f"{field.description}  [default: {shown}]"
            kind = Path if Path in get_args(field.annotation) else type(default)
            metavar = "URL,..." if name == "etcd" else _METAVARS.get(kind, "N")
            options.append(click.Option([flag_of(name)], metavar=metavar, help=text))
    return options


@click.command(params=_setting_options(), context_settings=HELP_OPTIONS)
@click.option(
    "--token-file",
    type=EXISTING_FILE,
    envvar=f"{_PREFIX}TOKEN_FILE",
    help="File with the secret that clients must give.  [default: RDZV_TOKEN, if set]",
)
@click.version_option(rdzv.__version__, prog_name="rdzv-server")
def main(token_file: Path | None, **flags: str | bool | None) -> None:
    """Serve rdzv: the place where the workers of a distributed job meet.

    Prints "listening on HOST:PORT" when ready, and stops cleanly on SIGTERM. Each option can also be set as a
    variable: --max-job-bytes is RDZV_SERVER_MAX_JOB_BYTES.
    """
    settings = _read_settings({name: value for name, value in flags.items() if value is not None}, token_file)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    calm_garbage_collector()
    loop = new_event_loop()
    try:
        loop.run_until_complete(_serve_until_signal(Server(settings)))
    except (CannotListen, BadState) as error:
        raise click.ClickException(str(error)) from None
    finally:
        loop.close()


def _read_settings(given: dict[str, Any], token_file: Path | None) -> Settings:
    if token := read_token(token_file):
        given["token"] = token
    try:
        return DaemonSettings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        text = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise click.UsageError(text) from None
        name = str(problem["loc"][0])
        source = flag_of(name) if name in given else _PREFIX + name.upper()
        if name == "token":
            source = str(token_file or "RDZV_TOKEN")
        raise click.UsageError(f"{source}: {text}") from None


async def _serve_until_signal(server: Server) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_exception_handler(server.handle_loop_error)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with server:
        click.echo(f"listening on {server.address}")
        if server.tcpstore_address is not None:
            click.echo(f"TCPStore protocol on {server.tcpstore_address}")
        server.role.failure.add_done_callback(lambda _: stop.set())
        await stop.wait()
        log.info("stopping")
    if server.role.failure.done():
        raise server.role.failure.result()


if __name__ == "__main__":
    main(prog_name="rdzv-server")
