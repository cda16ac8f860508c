"""torchrun's names for our settings: its flags that have a twin among ours, and the keys of `--rdzv-conf`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rdzv.session.arguments import given_or_environment, parse_seconds
from rdzv.session.credentials import read_token
from rdzv.tls import Tls
from rendezvous.agent.plan.agent import parse_hang_seconds
from rendezvous.agent.plan.flags import RunFlags

_STOP_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_SAME_NAME = (
    "store",
    "peer_port",
    "finish_timeout",
    "serve",
    "hang_warning",
    "hang_timeout",
)  # as a field and in --rdzv-conf
_WAITS_FOR_PEERS = "an agent waits at the end for as long as its peers live"
_UNREAD_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "rdzv run has no timer server",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "rdzv run has no health port",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "--hang-timeout ends a job that waits for such a worker",
    "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT": _WAITS_FOR_PEERS,
}
STORES = ("rank0", "relay", "agent")
TLS_KEYS = ("tls_ca", "tls_cert", "tls_key")

_KEEP_ALIVE = {"keep_alive_interval": 5.0, "keep_alive_max_attempt": 3}  # c10d's, whose product is our default ttl


def one_of(*choices: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if (word := text.strip().lower()) not in choices:
            raise ValueError(f"{text!r} is not {' or '.join(filter(None, [', '.join(choices[:-1]), choices[-1]]))}")
        return word

    return choice


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise ValueError(f"{text!r} is not 1 or 0")
    return text[0] in "1tTyY"


def _positive_seconds(text: str) -> float:
    if not (number := parse_seconds(text)):
        raise ValueError("it must be above 0, or 'inf' for no limit")
    return number


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _port(text: str) -> int:
    if (port := _count(text)) > 65535:
        raise ValueError(f"{text!r} is not a port")
    return port


def _positive_count(text: str) -> int:
    if not (count := _count(text)):
        raise ValueError("it must be above 0")
    return count


# How to read each key, and the argument of `join` that it sets, if any.
KEYS: dict[str, tuple[Callable[[str], object], str | None]] = {
    "join_timeout": (parse_seconds, "timeout"),
    "last_call_timeout": (parse_seconds, "last_call"),
    "keep_alive_interval": (_positive_seconds, None),
    "keep_alive_max_attempt": (_positive_count, None),
    "read_timeout": (parse_seconds, None),
    "close_timeout": (parse_seconds, None),
    "heartbeat_timeout": (parse_seconds, None),
    "timeout": (parse_seconds, None),  # torchrun always adds this, and only its static backend reads it
    "is_host": (_switch, None),
    "store_type": (str, None),
    "use_libuv": (_switch, None),
    "serve": (_switch, None),
    "store": (one_of(*STORES), None),
    "token_file": (read_token, "token"),
    "insecure": (_switch, "insecure"),
    **dict.fromkeys(TLS_KEYS, (str, None)),
    "name": (str, "name"),
    "host": (str, "host"),
    "topology": (str, "topology"),
    "rank": (_count, "rank"),
    "multiple_of": (_count, "multiple_of"),
    "ttl": (parse_seconds, "ttl"),
    "reconnect_grace": (parse_seconds, "reconnect_grace"),
    "rejoin_timeout": (parse_seconds, "rejoin_timeout"),
    "server_timeout": (parse_seconds, "server_timeout"),
    "exit_timeout": (parse_seconds, "exit_timeout"),
    "finish_timeout": (_positive_seconds, None),
    "peer_port": (_port, None),
    "hang_warning": (parse_hang_seconds, None),
    "hang_timeout": (parse_hang_seconds, None),
    "probe": (_switch, None),
    "bench": (_switch, "bench_hosts"),
    "restart_backoff": (parse_seconds, "restart_backoff"),
}


def read_keys(
    typed: Mapping[str, object], warn: Callable[[str], object], source: str = "--rdzv-conf"
) -> dict[str, Any]:
    """Raises `ValueError` for a bad value. An unknown key may be another backend's, so it only gets a warning."""
    given = {}
    for spelling, value in typed.items():
        key = spelling.strip().lower().replace("-", "_")
        if key not in KEYS:
            from difflib import get_close_matches

            advice = "".join(f" (did you mean {match}?)" for match in get_close_matches(key, KEYS, n=1))
            warn(f"ignoring the unknown key {spelling!r} in {source}{advice}")
            continue
        try:
            given[key] = KEYS[key][0](str(value).strip())
        except ValueError as problem:
            raise ValueError(f"{source} {key}: {problem}") from None
    return given


def join_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {argument: value for key, value in given.items() if (argument := KEYS[key][1])}
    if given.keys() & _KEEP_ALIVE:
        interval, attempts = (given.get(key, default) for key, default in _KEEP_ALIVE.items())
        arguments.setdefault("ttl", interval * attempts)
    return arguments


def is_store_unshared() -> bool:
    """Under torchrun this leaves the store to rank 0's worker, except with the static backend."""
    return os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "").strip() == "1"


def merge_synonyms(flags: RunFlags, say: Callable[[str], None]) -> RunFlags:
    """Raises `ValueError` for two flags that disagree. A flag wins over a variable."""
    for name, value, source in list(_synonyms(flags, say)):
        other = flags.sources.get(name)
        if other is None or (source.startswith("-") and not other.startswith("-")):
            flags = replace(flags, **{name: value}, sources={**flags.sources, name: source})
        elif getattr(flags, name) != value and source.startswith("-"):
            raise ValueError(f"{source} and {other} are one setting, and differ: drop one")
    if flags.exit_barrier_timeout is not None:
        say(f"{flags.sources['exit_barrier_timeout']} has no effect: {_WAITS_FOR_PEERS}")
    for variable, reason in _UNREAD_VARIABLES.items():
        if given_or_environment(None, variable) not in (None, "0"):
            say(f"{variable} has no effect: {reason}")
    return flags


def _synonyms(flags: RunFlags, say: Callable[[str], None]) -> Iterator[tuple[str, Any, str]]:
    """Each field that is given under another name, with its value and its source."""
    sources = flags.sources
    if flags.local_addr:
        yield "address", flags.local_addr, sources["local_addr"]
    if flags.shutdown_timeout is not None:
        yield "stop_timeout", flags.shutdown_timeout, sources["shutdown_timeout"]
    if text := given_or_environment(None, _STOP_VARIABLE):
        try:
            yield "stop_timeout", parse_seconds(text), _STOP_VARIABLE
        except ValueError as problem:
            raise ValueError(f"the variable {_STOP_VARIABLE}: {problem}") from None

    source = sources.get("rdzv_conf", "")
    conf = read_keys(flags.rdzv_conf or {}, say, source)
    if "timeout" in conf and flags.rdzv_backend in (None, "static"):
        conf.setdefault("join_timeout", conf["timeout"])
    for name, value in (join_arguments(conf) | {key: conf[key] for key in _SAME_NAME if key in conf}).items():
        yield name, value, f"{source} {name}"
    if "probe" in conf:
        yield "no_probe", not conf["probe"], f"{source} probe"
    if "is_host" in conf or not conf.get("serve", True):
        yield "is_host", conf.get("serve", True) and conf.get("is_host"), f"{source} is_host"
    if any(files := [*map(conf.get, TLS_KEYS), None]):
        yield "tls", Tls._make(flag or key for flag, key in zip(flags.tls or Tls(), files, strict=True)), source
