"""`rdzv sidecar`: the agent of a Kubernetes pod."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import warnings
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import rdzv
import rdzv.aio
from rdzv.session.join_config import JoinConfig
from rendezvous.agent.environment import client_variables
from rendezvous.agent.lifecycle import Interrupted, with_detail
from rendezvous.agent.process.console import Console
from rendezvous.agent.process.stop_signals import handle_stop_signals
from rendezvous.agent.sidecar.outcome import join_unless_closed
from rendezvous.agent.sidecar.pod import Pod
from rendezvous.agent.sidecar.volume import Volume
from rendezvous.cli.agent_options import UNDERSCORES_TOO, gang_options, linger_seconds, option, timing_options
from rendezvous.cli.common import read_token
from rendezvous.cli.run_options import worker_count
from rendezvous.exit_codes import exit_code
from rendezvous.server.listeners import CannotListen

# Not the token, since the volume is no secret; nor the host, since pods of one node share no loopback.
_PASSED_TO_COMMAND = ("endpoint", "address", "ttl", "reconnect_grace")
_FLUSH_SECONDS = 1.0


@click.command(context_settings=UNDERSCORES_TOO)
@option("--job", envvar="RDZV_JOB", required=True, help="The job's name.  [default: RDZV_JOB]")
@option("--endpoint", envvar="RDZV_ENDPOINT", help="The server.  [default: RDZV_ENDPOINT]")
@gang_options
@option("--nproc-per-node", "slots", type=worker_count, default="1", metavar="N", help="Workers in the command.")
@option("--name", help="Identifies this pod.  [default: the host name]")
@option("--host", envvar="NODE_NAME", help="The machine's name.  [default: NODE_NAME, else the host name]")
@option("--topology", envvar="RDZV_TOPOLOGY", metavar="RACK/SWITCH", help="Orders pods.  [default: RDZV_TOPOLOGY]")
@option("--once", is_flag=True, help="The job's name is never used again: if it has closed, take its outcome.")
@option("--join-at-once", is_flag=True, help="Do not wait for the wrapper: for a program that only reads the ranks.")
@option("--dir", "folder", type=click.Path(file_okay=False, path_type=Path), default="/rdzv", help="The shared volume.")
@option("--http-port", type=click.IntRange(0, 65535), default=29402, metavar="N", help="For barriers and probes.")
@option("--probe-address", envvar="POD_IP", help="Answer probes here too, not only on loopback.  [default: POD_IP]")
@timing_options
def sidecar(
    token_file: Path | None,
    once: bool,
    join_at_once: bool,
    no_probe: bool,
    folder: Path,
    http_port: int,
    probe_address: str | None,
    stop_timeout: float,
    linger_timeout: float | None,
    finish_timeout: float,
    **joining: Any,
) -> None:
    """Join a gang for a Kubernetes pod, as its sidecar.

    The main container shares the volume, and starts its command with the wrapper that appears there. It needs a
    shell, but neither Python nor rdzv.

    \b
    rdzv sidecar --job bert --endpoint rdzv-server:29400 --nnodes 4
    /rdzv/run python train.py
    """
    from rendezvous.agent.sidecar.http import serve_http  # aiohttp would slow the start of every other command

    joining = _completed(joining, token_file)
    try:
        join_config = JoinConfig(**joining)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    console, volume = Console(), Volume(folder.absolute(), with_probe=not no_probe)
    warnings.showwarning = lambda message, *_: console.say(f"warning: {message}")
    join: Callable[[], Awaitable[rdzv.aio.Group]] = partial(rdzv.aio.join, **joining, on_wait=console.say)
    if once:
        join = partial(join_unless_closed, join, join_config.options._replace(on_wait=console.say))

    async def serve() -> None:
        timeouts = stop_timeout, linger_seconds(linger_timeout), finish_timeout
        pod = Pod(join, volume, console, join_config.job_spec, *timeouts, join_at_once)
        handle_stop_signals((signal.SIGTERM, signal.SIGINT), pod.stop, pod.kill_command, console)
        volume.prepare()  # before the first probe passes, since the main container starts on that
        async with serve_http(http_port, probe_address and probe_address.strip(), lambda: pod.group) as url:
            console.say(f"listening on {url}")
            passed_on = client_variables({name: joining[name] for name in _PASSED_TO_COMMAND})
            await _take_part(pod, passed_on | {"RDZV_SIDECAR_URL": url}, volume, console)
            await pod.stopped.wait()  # the kubelet would restart a sidecar that exits

    try:
        asyncio.run(serve())
    except CannotListen as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.UsageError(f"cannot use --dir {folder}: {error.strerror}. Mount an emptyDir there") from None
    finally:
        console.close(_FLUSH_SECONDS)


def _completed(joining: dict[str, Any], token_file: Path | None) -> dict[str, Any]:
    """The options that are arguments of `join`, with what the pod adds."""
    topology = joining["topology"] if (joining["topology"] or "").strip("/ ") else ()
    rank = joining["rank"]
    if rank is None and not topology:
        rank = _rank_from_index(*joining["size"])
    return joining | {
        "token": read_token(token_file),
        "name": joining["name"] or socket.gethostname(),
        "topology": topology,
        "rank": rank,
        "agree_on": "store=rank0",
        # It does not know the command, and pods have new names each time, so only an id can tell launches apart.
        "command": () if os.environ.get("RDZV_LAUNCH_ID", "").strip() else None,
    }


def _rank_from_index(least: int, most: int) -> int | None:
    """Pods past the size are spares, and take whichever rank falls free."""
    index = os.environ.get("JOB_COMPLETION_INDEX", "").strip()
    if index and not index.isdecimal():
        raise click.UsageError(f"JOB_COMPLETION_INDEX must hold a number, not {index!r}")
    return int(index) if index and least == most and int(index) < most else None


async def _take_part(pod: Pod, variables: dict[str, str], volume: Volume, console: Console) -> None:
    """Ends with the wrapper's order to exit, unless the sidecar is stopped first."""
    if volume.last_order()[1] == "exit":
        console.say("this pod's part in the job is already over")
        return
    code = 0
    try:
        await pod.run(variables)
    except Interrupted:
        return
    except rdzv.Error as error:
        console.say(with_detail(str(error), getattr(error, "detail", "")))
        code = exit_code(error)
    volume.order(code, "exit")
    console.say(f"the main container is to exit with code {code}")
