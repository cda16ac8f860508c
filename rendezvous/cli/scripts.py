"""`rdzv kv` and `rdzv barrier`: a job's store and barriers, for shell scripts."""

from __future__ import annotations

import base64
import json
import os
import socket
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from rdzv import launchers
from rdzv.session.calls import Operation
from rdzv.session.store_operations import StoreOperations
from rendezvous.cli.common import CONNECTION, JOB_OPTION, client_options, session_on, together
from rendezvous.operations import standalone_barrier
from rendezvous.text.terminal import escape_controls, one_line

_STORE = StoreOperations()
_FALSE_EXIT_CODE = 1


@click.group()
def kv() -> None:
    """Read and write a job's store. It lasts until the job closes."""


def _command(*arguments: Any, prints: bool = True) -> Callable[[Callable[..., Operation[Any]]], click.Command]:
    """Makes a command of a function from its arguments to an operation."""

    def decorate(operation_for: Callable[..., Operation[Any]]) -> click.Command:
        @wraps(operation_for)
        def run(job: str | None, **given: Any) -> None:
            as_json, connection = given.pop("as_json", False), {name: given.pop(name) for name in CONNECTION}
            with session_on(job, **connection) as link:
                result = link.call(operation_for(**given), None)
            if prints:
                _print(result, as_json)
            if result is False:
                sys.exit(_FALSE_EXIT_CODE)

        json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        options = together(*arguments, JOB_OPTION, client_options(timeout=600), *[json_option] * prints)
        return kv.command(operation_for.__name__.strip("_"))(options(run))

    return decorate


_KEY = click.argument("key")
_KEYS = click.argument("keys", nargs=-1, required=True)
_VALUE = click.argument("value", required=False)


@_command(_KEY, _VALUE, prints=False)
def _set(key: str, value: str | None) -> Operation[None]:
    """Set KEY to VALUE, or to all of stdin."""
    return _STORE.set(key, _given_or_stdin(value))


@_command(_KEY)
def _get(key: str) -> Operation[bytes]:
    """Wait for KEY, and print its value exactly."""
    return _STORE.get(key)


@_command(_KEY, click.argument("amount", type=int, default=1))
def _add(key: str, amount: int) -> Operation[int]:
    """Add AMOUNT (1) to a counter, and print the sum. Put -- before a negative one."""
    return _STORE.add(key, amount)


@_command(_KEY, _VALUE, prints=False)
def _append(key: str, value: str | None) -> Operation[None]:
    """Append VALUE, or all of stdin, to KEY."""
    return _STORE.append(key, _given_or_stdin(value))


@_command(_KEYS, prints=False)
def _wait(keys: tuple[str, ...]) -> Operation[None]:
    """Wait until all KEYS are set."""
    return _STORE.wait(keys)


@_command(_KEYS, prints=False)
def _check(keys: tuple[str, ...]) -> Operation[bool]:
    """Exit with 0 if all KEYS are set now, else with 1."""
    return _STORE.check(keys)


@_command(_KEY, prints=False)
def _delete(key: str) -> Operation[bool]:
    """Delete KEY. Exit with 1 if it was not there."""
    return _STORE.delete(key)


@_command(click.argument("prefix", default=""))
def _keys(prefix: str) -> Operation[list[str]]:
    """List the keys that start with PREFIX."""
    return _STORE.keys(prefix)


def _given_or_stdin(value: str | None) -> bytes:
    if value is None and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("give a VALUE, or pipe one in")
    return sys.stdin.buffer.read() if value is None else os.fsencode(value)


def _print(result: bytes | int | list[str], as_json: bool) -> None:
    """A pipe gets the exact bytes. For a terminal, control characters are escaped."""
    is_terminal = sys.stdout.isatty()
    if as_json:
        click.echo(json.dumps(_as_json(result) if isinstance(result, bytes) else result))
    elif isinstance(result, bytes):
        click.echo(escape_controls(result.decode(errors="backslashreplace")) if is_terminal else result, nl=is_terminal)
    elif isinstance(result, list):
        for key in result:
            click.echo(one_line(key))
    else:
        click.echo(result)


def _as_json(value: bytes) -> dict[str, str]:
    try:
        return {"text": value.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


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
