"""`rdzv`: the command for people and scripts."""

from __future__ import annotations

from importlib import import_module

import click

import rdzv
from rendezvous.cli.common import HELP_OPTIONS

_MODULES = {
    **{name: name for name in ("doctor", "logs", "page", "run", "sidecar")},
    **dict.fromkeys(("abort", "cordon", "restart", "token", "uncordon"), "control"),
    **dict.fromkeys(("barrier", "kv"), "scripts"),
    **dict.fromkeys(("hostfile", "stacks", "status"), "status"),
}


class _Commands(click.Group):
    """Imports only the command that is used, since the agent's modules would double the time of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:  # For a mistake, click suggests one of them.
            self.add_command(getattr(import_module(f"rendezvous.cli.{_MODULES[name]}"), name))
        return super().get_command(ctx, cmd_name)


@click.group(cls=_Commands, context_settings=HELP_OPTIONS)
@click.version_option(rdzv.__version__, prog_name="rdzv")
def main() -> None:
    """Run the workers of a distributed job, and see whom it waits for. The server is the command rdzv-server.

    \b
    Exit codes: 1 the job failed, 2 a mistake in the command, 3 timed out, 4 no server,
    5 refused by the server, 6 a wrong token or certificate, 7 no such job,
    8 the job's name is another launch's.
    """


if __name__ == "__main__":
    main(prog_name="rdzv")
