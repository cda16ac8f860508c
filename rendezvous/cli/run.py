"""`rdzv run`: the launcher."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

import rdzv
import rdzv.aio
import rendezvous
from rdzv import launchers, tls
from rdzv.session.join_config import JoinConfig
from rendezvous.agent import job_name
from rendezvous.agent.environment import shared_variables
from rendezvous.agent.lifecycle import Agent, Interrupted, with_detail
from rendezvous.agent.process.console import Console
from rendezvous.agent.process.log_files import LogFolders
from rendezvous.agent.process.stop_signals import handle_stop_signals
from rendezvous.agent.workers import Program, Workers
from rendezvous.cli.agent_options import UNDERSCORES_TOO, gang_options, linger_seconds, option, timing_options
from rendezvous.cli.common import read_token
from rendezvous.cli.run_options import runnable, worker_count
from rendezvous.exit_codes import exit_code

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_TO_WORKERS = ("endpoint", "token", "host", "address", "ttl", "reconnect_grace")
_FLUSH_SECONDS = 1.0
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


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
def run(
    command: tuple[str, ...],
    token_file: Path | None,
    log_dir: Path | None,
    stop_timeout: float,
    linger_timeout: float | None,
    finish_timeout: float,
    store: str,
    mpi: bool,
    no_probe: bool,
    **joining: Any,
) -> None:
    """Run COMMAND on this host as part of a gang.

    Start one of these on each host. The workers get torchrun's variables. When one fails anywhere, all are ended
    and started again.

    \b
    rdzv run --nproc-per-node 4 -- python train.py
    rdzv run --job bert --endpoint head:29400 --nnodes 2:8 -- python train.py
    """
    arguments = runnable(command)
    console = Console()
    joining = _completed(joining, token_file, f"store={store}{' and --mpi' * mpi}")
    try:
        joining |= _names(joining, command, console) | {"command": command}
        with warnings.catch_warnings(record=True):  # The join will give them.
            terms = JoinConfig(**joining).job_spec  # a mistake shows now, before anything has started
        if log_dir is not None:
            log_dir.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.UsageError(f"cannot make --log-dir {log_dir}: {error.strerror}") from None

    warnings.showwarning = lambda message, *_: console.say(f"warning: {message}")

    async def launch() -> None:
        async with _server_for(joining) as server:
            options = joining | server
            environment = shared_variables(options["slots"], mpi, {name: options[name] for name in _PASSED_TO_WORKERS})
            logs = LogFolders(log_dir, options["job"], console) if log_dir else None
            timeouts = stop_timeout, linger_seconds(linger_timeout, mpi)
            program = Program(
                arguments, environment, *timeouts, logs, relay=store == "relay", mpi=mpi, probe=not no_probe
            )
            join = partial(rdzv.aio.join, **options, on_wait=console.say)
            agent = Agent(join, partial(Workers, program, console), console, terms, finish_timeout)
            _pass_signals_to(agent, console)
            await agent.run()

    sys.exit(_report_outcome(lambda: asyncio.run(launch()), console))


def _completed(joining: dict[str, Any], token_file: Path | None, agree_on: str) -> dict[str, Any]:
    """The options that are arguments of `join`, with what the environment adds."""
    joining = joining | {
        "endpoint": _given(joining["endpoint"], "RDZV_ENDPOINT"),
        "token": read_token(token_file),
        "topology": joining["topology"] or (),
        "agree_on": agree_on,
    }
    if _is_private(joining):  # these are for some other server
        for variable in tls.VARIABLES:
            os.environ.pop(variable, None)
    return joining


def _names(joining: dict[str, Any], command: tuple[str, ...], console: Console) -> dict[str, str | None]:
    """The job's name, and the member's where the job's is not the user's own."""
    if os.environ.pop("RDZV_GENERATION", None):  # A worker has started this agent, and its job is not ours to join.
        os.environ.pop("RDZV_JOB", None)
    if given := _given(joining["job"], "RDZV_JOB"):
        return {"job": given}
    if _is_private(joining):
        return {"job": "local"}
    if joining["size"] == (1, 1) and joining["job"] is None:  # An empty --job is a slip, such as an unset variable.
        return {"job": job_name.for_one_host()}
    if (derived := job_name.for_several_hosts(command)) is None:
        raise click.UsageError("the job has no name: give every host the same --job, or set RDZV_JOB")
    if derived != launchers.job_name():
        console.say(f"with no --job, the job is {derived!r}, which only hosts with the very same command will join")
    elif name := job_name.member_name():
        console.say(f"with no --job, the job is {derived!r}, so another launch beside this one must have a --job")
        return {"job": derived, "name": joining["name"] or name}
    return {"job": derived}


def _is_private(joining: dict[str, Any]) -> bool:
    return joining["endpoint"] is None and joining["size"] == (1, 1)


@asynccontextmanager
async def _server_for(joining: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """The endpoint and token of a private server, where one is called for."""
    if not _is_private(joining):
        yield {}
        return
    token = os.urandom(16).hex()
    async with rendezvous.Server(rendezvous.Settings.model_validate({"port": 0, "token": token})) as server:
        yield {"endpoint": server.endpoint, "token": token}


def _given(value: str | None, variable: str) -> str | None:
    return (value or os.environ.get(variable, "")).strip() or None


def _pass_signals_to(agent: Agent, console: Console) -> None:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    ending = [number for number in _ENDING_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
    handle_stop_signals(ending, agent.interrupt, agent.kill_workers, console)
    for number in _FORWARDED_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, agent.forward, number)


def _report_outcome(launch: Callable[[], None], console: Console) -> int:
    """The last output waits for a slow reader as long as it takes, unless the agent was told to stop."""
    code, patience = 0, None
    try:
        launch()
    except Interrupted as interruption:
        console.say(str(interruption))
        code, patience = 128 + interruption.number, _FLUSH_SECONDS
    except rdzv.Error as error:
        console.say(with_detail(str(error), getattr(error, "detail", "")))
        code = exit_code(error)
    console.close(patience)
    return code
