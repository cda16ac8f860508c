"""Turns those of torchrun's flags that have a twin among ours into that twin."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rdzv.session.arguments import given_or_environment, parse_seconds
from rdzv.tls import Tls
from rendezvous.agent.plan import rdzv_conf
from rendezvous.agent.plan.flags import RunFlags

_STOP_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_SAME_NAME = ("store", "finish_timeout", "serve", "hang_warning", "hang_timeout")  # as a field and in --rdzv-conf
_UNREAD_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "rdzv run has no timer server",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "rdzv run has no health port",
}


def merge_synonyms(flags: RunFlags, say: Callable[[str], None]) -> RunFlags:
    """Raises `ValueError` for two flags that disagree. A flag wins over a variable."""
    for name, value, source in list(_synonyms(flags, say)):
        other = flags.sources.get(name)
        if other is None or (source.startswith("-") and not other.startswith("-")):
            flags = replace(flags, **{name: value}, sources={**flags.sources, name: source})
        elif getattr(flags, name) != value and source.startswith("-"):
            raise ValueError(f"{source} and {other} are one setting, and differ: drop one")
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
    conf = rdzv_conf.read_keys(flags.rdzv_conf or {}, say, source)
    if "timeout" in conf and flags.rdzv_backend in (None, "static"):
        conf.setdefault("join_timeout", conf["timeout"])
    for name, value in (rdzv_conf.join_arguments(conf) | {key: conf[key] for key in _SAME_NAME if key in conf}).items():
        yield name, value, f"{source} {name}"
    if "probe" in conf:
        yield "no_probe", not conf["probe"], f"{source} probe"
    if "is_host" in conf or not conf.get("serve", True):
        yield "is_host", conf.get("serve", True) and conf.get("is_host"), f"{source} is_host"
    if any(files := [*map(conf.get, rdzv_conf.TLS_KEYS), None]):
        yield "tls", Tls._make(flag or key for flag, key in zip(flags.tls or Tls(), files, strict=True)), source
