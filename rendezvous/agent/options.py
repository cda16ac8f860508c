"""The flags of `rdzv run` and `rdzv sidecar`, once parsed. The commands' help says what each means."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

_Options = TypeVar("_Options", bound="AgentOptions")


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    join_arguments: dict[str, Any]
    token_file: Path | None
    no_probe: bool
    stop_timeout: float
    linger_timeout: float | None
    finish_timeout: float
    store: str = "rank0"
    mpi: bool = False

    @classmethod
    def from_flags(cls: type[_Options], flags: dict[str, Any]) -> _Options:
        """A flag sets the field of its name. A flag with no field is an argument of `rdzv.join`."""
        own = {field.name: flags[field.name] for field in fields(cls) if field.name in flags}
        return cls(join_arguments={name: value for name, value in flags.items() if name not in own}, **own)

    @property
    def linger_seconds(self) -> float:
        """A thread may still be writing a checkpoint. But an MPI rank waits for the others, and would never exit."""
        return self.linger_timeout if self.linger_timeout is not None else 4 if self.mpi else 300


@dataclass(frozen=True, kw_only=True)
class RunOptions(AgentOptions):
    command: tuple[str, ...]
    log_dir: Path | None


@dataclass(frozen=True, kw_only=True)
class SidecarOptions(AgentOptions):
    once: bool
    join_at_once: bool
    folder: Path
    http_port: int
    probe_address: str | None
