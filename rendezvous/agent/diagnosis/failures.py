"""A worker's bad end, as the report that its agent makes.

The reason states as the cause only what the worker's own process told the probe. Anything else that it quotes is
worded as what it is.
"""

from __future__ import annotations

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from rdzv.protocol.errors import FailureKind
from rendezvous.agent.diagnosis import detail
from rendezvous.agent.process.probe.reader import Ending, ProbeReader

_ECHO_SECONDS = 5.0  # a worker that raised may be slower to exit than the peers that it brought down
_STOP_SECONDS = 0.25  # a scheduler that stops a host signals the workers and their agent one by one
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTERM)
_SHELL_SIGNAL_BASE = 128
_LINES_SEARCHED = 8
_QUOTED_LENGTH_MAX = 300
# What the backends and rdzv say when the trouble is with a peer. A bare "reset by peer" may be about anything.
_ECHO = re.compile(
    r"gloo/transport|Connection closed by peer|pair closure|ncclRemoteError|DistNetworkError"
    r"|rdzv\.GroupFailed|first cause is elsewhere"
)
_STORE_ERROR = "DistNetworkError"
_LOST_A_PEER = ", which seems to have lost a peer,"
_TORCHRUN_FAILED = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: str
    detail: str = ""
    hold_seconds: float = 0  # before it is reported, in case a better cause is on its way
    final: bool = False  # whether a restart could only end the same way
    lost_store: bool = False  # whether the worker could not reach a store of PyTorch's

    @classmethod
    def of_exit(cls, worker: str, code: int, stderr_tail: bytes, probe: ProbeReader, error_file: Path) -> Failure:
        """A negative `code` is a signal."""
        number = -code if code < 0 else code - _SHELL_SIGNAL_BASE
        ending, lines = probe.ending(), detail.lines_of(stderr_tail)
        if ending is not None and not _explains(ending, code, number):
            ending = None
        is_death = ending is None and (code < 0 or number in _DEATHS)
        evidence = _messages(ending) or "\n".join(lines[-_LINES_SEARCHED:])
        # A program that loses a peer exits, or aborts itself. Any other signal is news, whatever it had printed.
        is_echo = (not is_death or number == signal.SIGABRT) and _ECHO.search(evidence) is not None

        # A Python that chose to exit may have handled what it printed. Its report still waits for a better one.
        is_guess = not _messages(ending) and probe.python_has_run() and not is_death
        reason = worker + _LOST_A_PEER * (is_echo and not is_guess)
        reason += f" was killed by {_signal_name(number)}" if code < 0 else f" exited with code {code}"
        if is_death:
            reason += f", a shell's word for {_signal_name(number)}" if code > 0 else ""
        elif ending is not None and ending.message:
            reason += _describe_ending(ending, code, _recorded_exception(error_file))
        elif recorded := _recorded_exception(error_file):
            reason += f" after @record noted {_quote(recorded)}"
        elif lines and not probe.python_has_run():
            reason += f"; the last line on its stderr: {_quote(lines[-1])}"
        hold = _ECHO_SECONDS if is_echo else _STOP_SECONDS if number in _STOPS else 0
        traceback = ending.traceback if ending is not None else ""
        kind: FailureKind = "died" if is_death else "raised"
        lost_store = _STORE_ERROR in _messages(ending)
        return cls(kind, reason, detail.describe(stderr_tail, traceback), hold, lost_store=lost_store)

    @classmethod
    def of_stalled_exit(cls, worker: str, ending: Ending, seconds: float, stderr_tail: bytes) -> Failure:
        """The process waits for a thread or in an exit handler, as mpi4py's does for the other ranks."""
        is_echo = _ECHO.search(_messages(ending)) is not None
        subject = "its main thread" if ending.is_worker else _program(ending)
        outcome = _quote(ending.message) or f"sys.exit({ending.code})"
        reason = f"{worker}{_LOST_A_PEER * is_echo} had not exited {seconds:g} s after {subject} ended with {outcome}"
        return cls("raised", reason, detail.describe(stderr_tail, ending.traceback), _ECHO_SECONDS * is_echo)


def _explains(ending: Ending, code: int, signal_number: int) -> bool:
    """A process may crash on its way out. But a script that exits with another code has its own reasons."""
    if signal_number in _STOPS:
        return False
    return ending.code == code or (ending.is_worker and bool(ending.traceback))


def _messages(ending: Ending | None) -> str:
    """Those of the whole chain of exceptions. The lines of source code between them are indented."""
    if ending is None:
        return ""
    return "\n".join(line for line in ending.traceback.splitlines() if not line.startswith(" ")) + ending.message


def _describe_ending(ending: Ending, code: int, recorded: str) -> str:
    # torchrun copies the error file of its worker that failed first.
    message = _quote(recorded if recorded and ending.message.startswith(_TORCHRUN_FAILED) else ending.message)
    if not ending.is_worker:
        return f" just after {_program(ending)} ended with {message}"
    return f": {message}" if code == ending.code else f" on its way out after {message}"


def _program(ending: Ending) -> str:
    return "a Python command" if ending.program in ("", "-", "-c") else ending.program


def _quote(text: str) -> str:
    """One line, of bounded length. Rules and blank lines say nothing, so they are left out."""
    line = " ".join(line.strip() for line in text.splitlines() if re.search(r"\w", line))
    return line if len(line) <= _QUOTED_LENGTH_MAX else f"{line[:_QUOTED_LENGTH_MAX]}..."


def _recorded_exception(error_file: Path) -> str:
    """What a worker's `@record` decorator wrote to TORCHELASTIC_ERROR_FILE."""
    try:
        return str(json.loads(error_file.read_bytes())["message"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
