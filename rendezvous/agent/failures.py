"""A worker's bad end, as the report that its agent makes."""

from __future__ import annotations

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from rdzv.protocol.errors import FailureKind

_SHELL_SIGNAL_BASE = 128
_LINES_SEARCHED = 8
_QUOTED_LENGTH_MAX = 300
# What libraries say when the trouble is at the other end of a connection.
_ECHO = re.compile(
    r"(closed|reset) by peer|remote process exited|Failed to recv|Broken pipe|pair closure|rdzv\.GroupFailed"
    r"|first cause is elsewhere"
)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Failed|Interrupt|Timeout|Closed)\b(?::.*)?)")


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: str
    last_lines: tuple[str, ...] = ()
    is_echo: bool = False  # it looks like the result of another worker's failure

    @classmethod
    def of_exit(cls, rank: int, pid: int, code: int, last_lines: list[str], recorded: str | None) -> Failure:
        worker = f"worker {rank} (pid {pid})"
        recent = last_lines[-_LINES_SEARCHED:]
        # A program that loses a peer exits, or aborts itself. Any other signal is news, whatever it had printed.
        is_echo = (code == -signal.SIGABRT or code > 0) and any(map(_ECHO.search, recent))
        if code < 0:
            return cls("died", f"{worker} was killed by {_signal_name(-code)}", tuple(last_lines), is_echo)
        if code - _SHELL_SIGNAL_BASE in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTERM):
            reason = f"{worker} exited with code {code}, a shell's word for {_signal_name(code - _SHELL_SIGNAL_BASE)}"
            return cls("died", reason, tuple(last_lines))
        reason = f"{worker} exited with code {code}"
        printed = (match[1] for line in reversed(recent) if (match := _EXCEPTION.fullmatch(line)))
        if exception := recorded or next(printed, None):
            reason += f": {exception[:_QUOTED_LENGTH_MAX]}"
        return cls("raised", reason, tuple(last_lines), is_echo)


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
