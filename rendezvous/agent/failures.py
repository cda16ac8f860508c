"""A worker's bad end, as the report that its agent makes."""

from __future__ import annotations

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from rdzv.protocol.errors import FailureKind

_ECHO_SECONDS = 5.0  # a worker that raised may be slower to exit than the peers that it brought down
_STOP_SECONDS = 0.25  # a scheduler that stops a host signals the workers and their agent one by one
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHELL_SIGNAL_BASE = 128
_LINES_SEARCHED = 8
_QUOTED_LENGTH_MAX = 300
# What the backends and rdzv say when the trouble is with a peer. A bare "reset by peer" may be about anything.
_ECHO = re.compile(
    r"gloo/transport|Connection closed by peer|pair closure|ncclRemoteError|DistNetworkError"
    r"|rdzv\.GroupFailed|first cause is elsewhere"
)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Failed|Interrupt|Timeout|Closed)\b(?::.*)?)")


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: str
    last_lines: tuple[str, ...] = ()
    hold_seconds: float = 0  # before it is reported, in case a better cause is on its way
    final: bool = False  # whether a restart could only end the same way

    @classmethod
    def of_exit(cls, worker: str, code: int, last_lines: list[str], recorded: str | None) -> Failure:
        recent = last_lines[-_LINES_SEARCHED:]
        # A program that loses a peer exits, or aborts itself. Any other signal is news, whatever it had printed.
        is_echo = (code == -signal.SIGABRT or code > 0) and any(map(_ECHO.search, recent))
        stop_hold = _STOP_SECONDS if -code in _STOPS or code - _SHELL_SIGNAL_BASE in _STOPS else 0
        hold = _ECHO_SECONDS if is_echo else stop_hold
        if is_echo:
            worker += ", which seems to have lost a peer,"
        if code < 0:
            return cls("died", f"{worker} was killed by {_signal_name(-code)}", tuple(last_lines), hold)
        if code - _SHELL_SIGNAL_BASE in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTERM):
            reason = f"{worker} exited with code {code}, a shell's word for {_signal_name(code - _SHELL_SIGNAL_BASE)}"
            return cls("died", reason, tuple(last_lines), stop_hold)
        reason = f"{worker} exited with code {code}"
        printed = (match[1] for line in reversed(recent) if (match := _EXCEPTION.fullmatch(line)))
        if exception := recorded or next(printed, None):
            reason += f": {exception[:_QUOTED_LENGTH_MAX]}"
        return cls("raised", reason, tuple(last_lines), hold)


def last_lines_of(output: str) -> list[str]:
    return [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()][-20:]


def recorded_exception(error_file: Path) -> str | None:
    """What a worker's `@record` decorator wrote to TORCHELASTIC_ERROR_FILE."""
    try:
        return str(json.loads(error_file.read_bytes())["message"]["message"]).partition("\n")[0]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
