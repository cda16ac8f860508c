"""The flags that only torchrun has, as options of `rdzv run`. agent/plan/ gives them their meaning."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from typing import Any

import click

from rdzv.session.arguments import parse_seconds
from rendezvous.agent.plan.flags import StreamChoice
from rendezvous.agent.plan.numa import MODES
from rendezvous.agent.plan.synonyms import one_of
from rendezvous.cli.common import Decorator, together


class TorchrunOption(click.Option):
    """It may be shortened, and has a PET variable."""


def _option(*flags: str, **settings: Any) -> Decorator:
    return click.option(*flags, cls=TorchrunOption, **settings)


def _streams(text: str) -> StreamChoice:
    text = text.removeprefix("=")  # torchrun takes -r=3
    if re.fullmatch(r"\s*[0-3]\s*", text):
        return StreamChoice(int(text), {})
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*,?", pairs := "".join(text.split())):
        raise ValueError(f"{text!r} is not 0, 1 (stdout), 2 (stderr), 3 (both) or one for each local rank, as 0:1,1:3")
    return StreamChoice(0, {int(slot): int(streams) for slot, streams in re.findall(r"(\d+):(\d)", pairs)})


def _local_ranks(text: str) -> frozenset[int]:
    if not all(word.isdecimal() for word in text.replace(",", " ").split()):
        raise ValueError(f"{text!r} is not a list of local ranks, such as 0,1")
    return frozenset(map(int, text.replace(",", " ").split()))


def _substrings(text: str) -> tuple[str, ...]:
    """Two commas stand for one within an item."""
    return tuple(item.replace(",,", ",") for item in re.findall(r"(?:,,|[^,])+", text))


def _signals(text: str) -> tuple[signal.Signals, ...]:
    names = [f"SIG{word.removeprefix('SIG')}" for word in text.upper().replace(",", " ").split()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(f"{name} is not a signal that can stop an agent, such as SIGTERM or SIGUSR1")
    return tuple(signal.Signals[name] for name in names)


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    for key, _, value in pairs:
        if not (key.strip() and value.strip()):
            raise ValueError(f"{key + _ + value!r} is not KEY=VALUE")
    return {key: value for key, _, value in pairs}


def _backend(text: str) -> str:
    if text.strip().lower().startswith("etcd"):
        raise ValueError(
            "agents cannot meet in etcd: start `rdzv-server --etcd URL`, and use that with the backend rdzv"
        )
    return one_of("static", "c10d", "rdzv")(text)


def _built_in(*names: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if text.strip().lower() not in names:
            raise ValueError(f"{text!r} is a plug-in of torchrun, which rdzv run cannot load: drop it")
        return text

    return choice


def _print_completion(context: click.Context, option: click.Parameter, shell: str | None) -> None:
    if shell is not None:
        from click.shell_completion import get_completion_class

        completion = get_completion_class(shell)
        assert completion is not None
        click.echo(completion(context.find_root().command, {}, "rdzv", "_RDZV_COMPLETE").source())
        context.exit()


_IGNORED: dict[str, Any] = {"expose_value": False}

torchrun_options = together(
    _option("--standalone", is_flag=True, help="Run on this host alone, whatever else names a server."),
    _option("--rdzv-backend", type=_backend, metavar="static|c10d|rdzv", help="Who serves.  [default: static]"),
    _option("--rdzv-endpoint", type=str.strip, metavar="HOST:PORT", help="Where the agents meet."),
    _option("--rdzv-id", type=str.strip, metavar="TEXT", help="The job's name."),
    _option("--rdzv-conf", type=_pairs, metavar="KEY=VALUE,...", help="More settings, such as join_timeout."),
    _option("--master-addr", type=str.strip, metavar="HOST", help="The host with node rank 0.  [default: 127.0.0.1]"),
    _option("--master-port", type=click.IntRange(0, 65535), metavar="N", help="Its port.  [default: 29500]"),
    _option("--local-addr", type=str.strip, metavar="HOST", help="As --address."),
    _option("--module", "-m", is_flag=True, help="Run COMMAND as `python -m` does."),
    _option("--no-python", is_flag=True, help="Run COMMAND as a program, even if it is a Python file."),
    _option("--run-path", is_flag=True, help="Run COMMAND as a Python file under the agent's own Python."),
    _option("--virtual-local-rank", is_flag=True, help="Show each worker one GPU, and give it LOCAL_RANK 0."),
    _option("--numa-binding", type=one_of(*MODES), metavar="|".join(MODES), help="Keep workers near their GPUs."),
    _option(
        "--tee", "-t", type=_streams, metavar="STREAMS", help="To files and the console: 1 stdout, 2 stderr, 3 both."
    ),
    _option("--redirects", "-r", type=_streams, metavar="STREAMS", help="To files alone. By local rank: 0:1,1:3."),
    _option("--local-ranks-filter", type=_local_ranks, metavar="N,...", help="Show only these workers' output."),
    _option(
        "--duplicate-stdout-filters", type=_substrings, metavar="TEXT,...", help="Copy teed lines that hold these."
    ),
    _option("--duplicate-stderr-filters", type=_substrings, metavar="TEXT,...", help="The same for stderr."),
    _option(
        "--log-line-prefix-template", metavar="TEXT", help="Before each teed line, such as '${hostname}:${rank}: '."
    ),
    _option("--signals-to-handle", type=_signals, metavar="NAME,...", help="These stop the agent and its workers."),
    _option("--shutdown-timeout", type=parse_seconds, metavar="TIME", help="As --stop-timeout."),
    _option("--exit-barrier-timeout", type=parse_seconds, metavar="TIME", help="Agents wait while their peers live."),
    _option(
        "--print-completion",
        type=one_of("bash", "zsh", "fish"),
        metavar="bash|zsh|fish",
        callback=_print_completion,
        is_eager=True,
        help="Print a script that completes rdzv's commands in that shell.",
        **_IGNORED,
    ),
    _option("--monitor-interval", type=parse_seconds, metavar="TIME", help="The agent does not poll.", **_IGNORED),
    _option(
        "--start-method",
        type=one_of("spawn", "fork", "forkserver"),
        metavar="TEXT",
        help="Each worker is a new process.",
        **_IGNORED,
    ),
    _option(
        "--event-log-handler",
        type=_built_in("null", "console"),
        metavar="TEXT",
        help="Events go to stderr.",
        **_IGNORED,
    ),
    _option("--logs-specs", type=_built_in("default"), metavar="TEXT", help="Only the default.", **_IGNORED),
)
