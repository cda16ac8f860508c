"""`rdzv run`: the launcher."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, cast

import click

from rendezvous.agent.launcher import Launcher
from rendezvous.agent.plan import plan_launch
from rendezvous.agent.plan.flags import RunFlags
from rendezvous.cli.agent_options import (
    gang_options,
    option,
    recovery_options,
    store_option,
    timing_options,
    with_sources,
    worker_count,
)
from rendezvous.cli.common import usage_errors
from rendezvous.cli.torchrun_options import TorchrunOption, torchrun_options
from rendezvous.text.terminal import escape_controls

_SHARED_WITH_TORCHRUN = ("--nnodes", "--nproc-per-node", "--max-restarts", "--node-rank", "--role", "--log-dir")
_WITHOUT_VARIABLE = ("--logs-specs", "--numa-binding", "--print-completion")
# An option that is in no section is shown under "More".
_SECTIONS = {
    "Main options": "nnodes nproc-per-node job endpoint serve max-restarts module log-dir tee token-file",
    "Hosts": "node-rank spare name host address peer-port topology role multiple-of",
    "Workers": "store mpi no-python run-path no-probe numa-binding virtual-local-rank signals-to-handle",
    "Hangs": "hang-warning hang-timeout",
    "Recovery": "warm check check-timeout on-event on-event-timeout no-bench final-exit-codes restart-backoff "
    "restart-window",
    "Output": "prefix redirects local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters "
    "log-line-prefix-template",
    "Times": "last-call join-timeout rejoin-timeout stop-timeout linger-timeout ttl reconnect-grace server-timeout "
    "finish-timeout",
    "Access": "insecure tls tls-ca tls-cert tls-key",
    "torchrun's rendezvous": "standalone rdzv-backend rdzv-endpoint rdzv-id rdzv-conf master-addr master-port "
    "local-addr shutdown-timeout print-completion",
    "Accepted from torchrun, with no effect": "monitor-interval start-method event-log-handler logs-specs "
    "exit-barrier-timeout",
}


def _folder(text: str) -> Path | None:
    """An empty one, as from an unset variable, is none."""
    return Path(os.path.expanduser(text.strip())) if text.strip() else None


class _Mistake(click.UsageError):
    def show(self, file: Any = None) -> None:
        click.echo(f"rdzv: {escape_controls(self.message)}", err=True)


class _RunCommand(click.Command):
    """Reads torchrun's spellings and variables, and reports a mistake in one line."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.context_settings = {"allow_interspersed_args": False, "token_normalize_func": self._full_name}
        self._names = {each.opts[0].removeprefix("--") for each in self.params}
        torchruns = [
            each for each in self.params if isinstance(each, TorchrunOption) or each.opts[0] in _SHARED_WITH_TORCHRUN
        ]
        self._torchrun_names = [each.opts[0].removeprefix("--") for each in torchruns]
        for each in torchruns:
            if each.opts[0] not in _WITHOUT_VARIABLE:
                each.envvar = "PET_" + each.opts[0].removeprefix("--").upper().replace("-", "_")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.MissingParameter:
            raise _Mistake("there is nothing to run: give a script or a command, as in `rdzv run train.py`") from None
        except click.BadParameter as error:
            param = cast(click.Parameter, error.param)
            is_typed = param.name in self.make_parser(ctx).parse_args(list(args))[0]
            source = param.opts[0] if is_typed else f"the variable {param.envvar}"
            raise _Mistake(f"{source}: {error.message}") from None
        except click.UsageError as error:
            raise _Mistake(error.format_message()) from None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise _Mistake(error.message) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.opts[0][2:]: record for each in self.get_params(ctx) if (record := each.get_help_record(ctx))}
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([records.pop(name) for name in names.split()])
        with formatter.section("More"):
            formatter.write_dl(list(records.values()))

    def _full_name(self, typed: str) -> str:
        """torchrun takes underscores, and any unique start of a flag, such as --nnode."""
        name = typed.replace("_", "-")
        matches = [each for each in self._torchrun_names if each.startswith(name)]
        return matches[0] if len(matches) == 1 and len(name) > 1 and name not in self._names else name


@click.command(cls=_RunCommand)
@option("--job", help="The job's name.  [default: RDZV_JOB; else a new one for one host, or the launcher's]")
@option("--endpoint", help="The server.  [default: RDZV_ENDPOINT; else for one host, a private server]")
@option("--serve", is_flag=True, help="The agent on the endpoint's host runs the server, unless one answers there.")
@gang_options
@store_option("agent")
@option("--nproc-per-node", "slots", type=worker_count, default="1", metavar="N|gpu|cpu|auto", help="Workers here.")
@option("--name", help="Identifies this agent. One restarted under it gets its rank back.")
@option("--host", help="This machine's name.  [default: RDZV_HOST, else the host name]")
@option("--topology", metavar="RACK/SWITCH", help="Orders the hosts.  [default: Slurm's]")
@option("--log-dir", type=_folder, metavar="DIR", help="For the job's record, and the files of --tee and --redirects.")
@option("--prefix", is_flag=True, help="Start each line of output with its rank.")
@option("--spare", is_flag=True, help="This host is an extra one, for a job that may be running already.")
@option("--warm", is_flag=True, help="Keep workers ready with their libraries imported, for quick restarts.")
@recovery_options
@timing_options
@torchrun_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(**flags: Any) -> None:
    """Run COMMAND on this host as part of a gang, as torchrun would.

    Start one of these on each host. It takes torchrun's flags and PET_* variables, and the workers get torchrun's
    variables. When one fails anywhere, all are ended, and with --max-restarts started again.

    \b
    rdzv run --nproc-per-node 4 train.py
    rdzv run --job bert --serve --endpoint head --nnodes 2:8 train.py
    srun rdzv run --nnodes 4 --nproc-per-node gpu train.py
    """
    if flags["command"][1:2] == ("--",):  # torchrun's parser takes this one for its own.
        flags["command"] = flags["command"][0], *flags["command"][2:]
    with usage_errors():
        launcher = Launcher(plan_launch(RunFlags(**with_sources(flags))))
    sys.exit(launcher.main())
