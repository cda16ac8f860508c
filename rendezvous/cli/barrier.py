"""`rdzv barrier`: a barrier for shell scripts."""

from __future__ import annotations

import socket
from typing import Any

import click

from rdzv import launchers
from rendezvous.cli.common import JOB_OPTION, client_options, session_on
from rendezvous.operations import standalone_barrier


@click.command()
@click.argument("name", default="default")
@JOB_OPTION
@click.option("--size", type=click.IntRange(min=1), metavar="N", help="How many must come.  [default: the launcher's]")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="So that a timeout can name who is missing.")
@client_options(timeout=600)
def barrier(name: str, job: str | None, size: int | None, rank: int | None, **connection: Any) -> None:
    """Wait until N commands of the job wait in the barrier NAME. A name can be used again and again.

    Under srun, mpirun, torchrun or rdzv run, the job, the size and the rank are the launcher's.
    """
    with session_on(job, **connection) as link:
        if (launched := launchers.rank_and_size()) and size in (None, launched[1]):
            rank, size = launched[0] if rank is None else rank, launched[1]
        if size is None:
            raise click.UsageError("how many must come? Pass --size, or run this under a launcher such as srun")
        link.call(standalone_barrier(name.strip(), size, rank, socket.gethostname() or "localhost"), None)
