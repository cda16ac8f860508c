"""`rdzv run`: the launcher."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from rendezvous.agent.launcher import Launcher
from rendezvous.agent.options import RunOptions
from rendezvous.cli.agent_options import UNDERSCORES_TOO, gang_options, option, timing_options, worker_count
from rendezvous.cli.common import usage_errors


@click.command(context_settings=UNDERSCORES_TOO | {"allow_interspersed_args": False})
@option("--job", help="The job's name.  [default: RDZV_JOB; else a new one for one host, or the launcher's]")
@option("--endpoint", help="The server.  [default: RDZV_ENDPOINT; else for one host, a private server]")
@gang_options
@option("--nproc-per-node", "slots", type=worker_count, default="1", metavar="N|gpu|cpu", help="Workers here.")
@option("--name", help="Identifies this agent. One restarted under it gets its rank back.")
@option("--host", help="This machine's name.  [default: the host name]")
@option("--topology", metavar="RACK/SWITCH", help="Orders the hosts.  [default: Slurm's]")
@option(
    "--store",
    type=click.Choice(["rank0", "relay"], case_sensitive=False),
    default="rank0",
    help="Who hosts the workers' TCPStore: worker 0, or the server through each host's agent.",
)
@option(
    "--mpi", is_flag=True, help="Run an MPI program with no mpirun. For MPICH and its relatives, such as Intel MPI."
)
@option("--log-dir", type=click.Path(file_okay=False, path_type=Path), help="Write output here, not to the console.")
@timing_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(**flags: Any) -> None:
    """Run COMMAND on this host as part of a gang.

    Start one of these on each host. The workers get torchrun's variables. When one fails anywhere, all are ended
    and started again.

    \b
    rdzv run --nproc-per-node 4 -- python train.py
    rdzv run --job bert --endpoint head:29400 --nnodes 2:8 -- python train.py
    """
    with usage_errors():
        launcher = Launcher(RunOptions.from_flags(flags))
    sys.exit(launcher.main())
