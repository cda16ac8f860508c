"""`rdzv sidecar`: the agent of a Kubernetes pod."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import rendezvous
from rendezvous.agent.plan.flags import SidecarFlags
from rendezvous.agent.plan.sidecar import plan_sidecar
from rendezvous.cli.agent_options import (
    UNDERSCORES_TOO,
    gang_options,
    option,
    recovery_options,
    store_option,
    timing_options,
    with_sources,
    worker_count,
)
from rendezvous.cli.common import TypedPath, usage_errors


@click.command(context_settings=UNDERSCORES_TOO)
@option("--job", envvar="RDZV_JOB", required=True, help="The job's name.  [default: RDZV_JOB]")
@option("--endpoint", envvar="RDZV_ENDPOINT", help="The server.  [default: RDZV_ENDPOINT]")
@gang_options
@store_option("rank0")
@option("--nproc-per-node", "slots", type=worker_count, default="1", metavar="N", help="Workers in the command.")
@option("--name", help="Identifies this pod.  [default: the host name]")
@option("--host", envvar="NODE_NAME", help="The machine's name.  [default: NODE_NAME, else the host name]")
@option("--topology", envvar="RDZV_TOPOLOGY", metavar="RACK/SWITCH", help="Orders pods.  [default: RDZV_TOPOLOGY]")
@option("--once", is_flag=True, help="The job's name is never used again: if it has closed, take its outcome.")
@option("--join-at-once", is_flag=True, help="Do not wait for the wrapper: for a program that only reads the ranks.")
@option("--dir", "folder", type=TypedPath(file_okay=False, path_type=Path), default="/rdzv", help="The shared volume.")
@option("--http-port", type=click.IntRange(0, 65535), default=29402, metavar="N", help="For barriers and probes.")
@option("--probe-address", envvar="POD_IP", help="Answer probes here too, not only on loopback.  [default: POD_IP]")
@recovery_options
@timing_options
def sidecar(**flags: Any) -> None:
    """Join a gang for a Kubernetes pod, as its sidecar.

    The main container shares the volume, and starts its command with the wrapper that appears there. It needs a
    shell, but neither Python nor rdzv.

    \b
    rdzv sidecar --job bert --endpoint rdzv-server:29400 --nnodes 4
    /rdzv/run python train.py
    """
    from rendezvous.agent.sidecar.pod import PodAgent, run_sidecar  # aiohttp would slow `rdzv --help`.

    with usage_errors():
        agent = PodAgent(plan_sidecar(SidecarFlags(**with_sources(flags))))
    try:
        run_sidecar(agent)
    except rendezvous.CannotListen as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.UsageError(
            f"cannot use --dir {agent.plan.folder}: {error.strerror}. Mount an emptyDir there"
        ) from None
