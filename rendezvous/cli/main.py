"""`rdzv`: the command for people and scripts."""

from __future__ import annotations

import click

import rdzv
from rendezvous.cli.common import HELP_OPTIONS
from rendezvous.cli.hostfile import hostfile
from rendezvous.cli.run import run
from rendezvous.cli.token import token


@click.group(commands=[run, hostfile, token], context_settings=HELP_OPTIONS)
@click.version_option(rdzv.__version__, prog_name="rdzv")
def main() -> None:
    """Run the workers of a distributed job. The server is a command of its own: rdzv-server."""


if __name__ == "__main__":
    main(prog_name="rdzv")
