"""The server's `--config`: a TOML file whose keys are the names of the flags."""

from __future__ import annotations

import os
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import click

from rendezvous.server.settings import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PATHS = {"token_file", *(name for name, field in Settings.model_fields.items() if Path in get_args(field.annotation))}


def read_config(path: Path, names: list[str]) -> dict[str, Any]:
    """By the names of the settings. A relative path starts at the file's own folder."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise click.UsageError(f"cannot read {path} as UTF-8 text ({type(error).__name__})") from None
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{path} is not TOML: {error}") from None
    settings: dict[str, Any] = {}
    for typed, value in table.items():
        name = typed.strip().lower().replace("-", "_").lstrip("_")
        if name not in names:
            raise click.UsageError(f"{path} has the unknown key {typed!r}: {_advice(name, value, names)}")
        if name in settings:
            raise click.UsageError(f"{path} sets {typed!r} twice, in two spellings")
        if isinstance(value, bool) and not isinstance(getattr(Settings.model_fields.get(name), "default", None), bool):
            raise click.UsageError(f"{path}: {typed} is no switch, so it cannot be {str(value).lower()}")
        if name in _PATHS and not (isinstance(value, str) and value.strip()):
            raise click.UsageError(f"{path}: {typed} must be a path in quotes")
        if name in _PATHS:
            value = path.parent / os.path.expanduser(value.strip())
        settings[name] = ",".join(map(str, value)) if name == "etcd" and isinstance(value, list) else value
    return settings


def _advice(name: str, value: object, names: list[str]) -> str:
    if isinstance(value, dict):
        return "all keys go at the top, in no table"
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0].replace('_', '-')}?" if close else "the keys are the flags of `rdzv-server --help`"
