"""Turns a worker's failed exit into the report that its agent sends.

Only what the worker's own process told the probe is given as the cause. Anything else, such as the last line of stderr,
is quoted with its source.
"""

from __future__ import annotations

import hashlib
import json
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rdzv.protocol.errors import Symptom
from rdzv.protocol.messages import SIGNATURE_LENGTH_MAX, Fault
from rdzv.session.masking import masked
from rdzv.session.symptoms import ABORTED, STORE_ERROR, symptom_in_output, symptom_of
from rendezvous.agent.watch.last_words import (
    describe_detail,
    last_printed_exception,
    lines_of,
    place_of_crash,
    reason_for_abort,
)
from rendezvous.agent.watch.memory import Shortage
from rendezvous.agent.watch.probe.reader import MainThreadError, ProbeReader

ERROR_FILE_BYTES_MAX = 2**20
PEER_LOSS_DELAY_SECONDS = 5.0  # A worker that raised may be slower to exit than the peers that it brought down.
REMARKS: dict[Symptom | None, str] = {
    "lost_peer": ", which seems to have lost a peer,",
    "timed_out": ", which timed out waiting for others,",
    None: "",
}

_STOP_DELAY_SECONDS = 0.25  # A scheduler that stops a host signals the workers and their agent one by one.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FATAL_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTERM)
_SHELL_SIGNAL_BASE = 128
_LINES_SEARCHED = 8
_QUOTED_LENGTH_MAX = 300
_TORCHRUN_FAILED = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
_DEBUGGER_QUIT = "bdb.BdbQuit"
_OLD_OUTPUT_MARK = "[its last output, which may be old and is not the reason]"
_QUOTED_TRACEBACK = re.compile(r"(?:Original )?Traceback \(most recent call last\):\n(?:  .*\n|\[\.\.\. .*\n.*\n)*")
_VARYING = re.compile(r"[\d/]|\btmp")
# Several hosts with one of these are several bad hosts.
_OF_HARDWARE = re.compile(r"(?i)\b(?:ecc|xid|nvlink|uncorrectable|hardware error|fallen off|launch failure)\b")


@dataclass(frozen=True)
class Failure:
    """A fault, and what only the agent needs to know of it."""

    fault: Fault
    delay_seconds: float = 0  # before it is reported, in case a better cause is on its way
    final: bool = False  # whether a restart could only end the same way
    exit_code: int | None = None
    lost_store: bool = False  # whether the worker could not reach a store of PyTorch's
    is_unexplained: bool = False  # whether a Python chose to exit, and left no sign of why
    rank: int | None = None

    @classmethod
    def of_agent(cls, reason: str, final: bool = False) -> Failure:
        """For trouble that the agent itself has met."""
        return cls(Fault("raised", reason), final=final)

    @classmethod
    def of_exit(
        cls, worker: str, code: int, stderr_tail: bytes, probe: ProbeReader, error_file: Path, shortage: Shortage
    ) -> Failure:
        """A negative `code` is a signal."""
        number = -code if code < 0 else code - _SHELL_SIGNAL_BASE
        error, lines = probe.error(), lines_of(stderr_tail)
        if error is not None and not _explains(error, code, number):
            error = None
        is_death = error is None and (code < 0 or number in _FATAL_SIGNALS)
        # A program that loses a peer exits, or aborts itself. Any other signal is a cause in its own right.
        symptom = _symptom(error, lines, is_death) if not is_death or number == signal.SIGABRT else None
        delay = PEER_LOSS_DELAY_SECONDS if symptom == "lost_peer" else _STOP_DELAY_SECONDS * (number in _STOP_SIGNALS)
        # A Python that chose to exit may have handled what it printed, so that only delays its report.
        if symptom and not (error and error.message) and probe.python_has_run() and not is_death:
            symptom = symptom_in_output(last_printed_exception(lines))
            delay = delay if symptom else PEER_LOSS_DELAY_SECONDS

        reason, signed = f"{worker}{REMARKS[symptom]} {describe_exit(code)}", ""
        detail = describe_detail(stderr_tail, error.traceback if error is not None else "")
        if error is not None and error.message:
            reason += _describe_error(error, code, _recorded_exception(error_file))
            signed = error.message
        elif is_death or number == signal.SIGABRT:
            why = reason_for_abort(lines)[1] if number == signal.SIGABRT else ""
            reason += f", a shell's word for {_signal_name(number)}" * (code > 0) + f": {_quote(why)}" * bool(why)
            signed = why or (place_of_crash(lines) if number == signal.SIGSEGV else "")
        elif recorded := _recorded_exception(error_file):
            reason += f" after @record noted {_quote(recorded)}"
            signed = recorded
        elif lines and not probe.python_has_run():
            reason += f"; the last line on its stderr: {_quote(lines[-1])}"
        elif printed := last_printed_exception(lines):
            reason += f"; its stderr ends with the traceback of {_quote(printed)}"
            signed = printed
        is_killed = is_death and number == signal.SIGKILL
        if is_killed or (shortage.is_shown and error is not None and "kill" in error.message.lower()):
            reason += f"; {shortage.text}"
        if is_killed:
            signed, detail = shortage.text * shortage.is_shown, detail and f"{_OLD_OUTPUT_MARK}\n{detail}"
        return cls(
            Fault("died" if is_death else "raised", reason, detail, symptom, "" if symptom else signature_of(signed)),
            delay,
            final=_has_quit_debugger(error),
            exit_code=_SHELL_SIGNAL_BASE - code if code < 0 else code,
            is_unexplained=not (symptom or signed or is_death or code < 0) and probe.python_has_run(),
            lost_store=error is not None and any(each.type == STORE_ERROR for each in error.chain),
        )

    @classmethod
    def of_stalled_exit(cls, worker: str, error: MainThreadError, seconds: float, stderr_tail: bytes) -> Failure:
        """For a failed process that waits for a thread, or in an exit handler, as mpi4py does for the other ranks."""
        symptom = _symptom(error, [], is_death=False)
        subject = "its main thread" if error.is_worker else _program(error)
        outcome = _quote(error.message) or f"sys.exit({error.code})"
        reason = f"{worker}{REMARKS[symptom]} had not exited {seconds:g} s after {subject} ended with {outcome}"
        signature = "" if symptom else signature_of(error.message)
        fault = Fault("raised", reason, describe_detail(stderr_tail, error.traceback), symptom, signature)
        delay = PEER_LOSS_DELAY_SECONDS * (symptom == "lost_peer")
        return cls(fault, delay, _has_quit_debugger(error), error.code)


OnExit = Callable[[Failure | None], None]  # None for a worker that has succeeded


def describe_exit(code: int) -> str:
    return f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"


def signature_of(message: str) -> str:
    """Numbers and paths are left out, since they tell ranks, shards, temporary files and addresses apart."""
    if not message or _OF_HARDWARE.search(message):
        return ""
    text = _quote(" ".join(word for word in _QUOTED_TRACEBACK.sub("", message).split() if not _VARYING.search(word)))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:SIGNATURE_LENGTH_MAX]


def _has_quit_debugger(error: MainThreadError | None) -> bool:
    """A restart would only come to the same breakpoint."""
    return error is not None and (error.was_debugged or any(each.type == _DEBUGGER_QUIT for each in error.chain))


def _explains(error: MainThreadError, code: int, signal_number: int) -> bool:
    """Whether the error led to this exit. A worker may crash after it, but a script with another code failed anew."""
    if signal_number in _STOP_SIGNALS:
        return False
    return error.code == code or (error.is_worker and bool(error.traceback))


def _symptom(error: MainThreadError | None, stderr_lines: list[str], is_death: bool) -> Symptom | None:
    if error is not None and error.message:
        symptom = symptom_of(error.chain) if error.chain else symptom_in_output(error.message)
        is_vague = symptom is not None and ABORTED in error.message
        return (symptom_in_output("\n".join(stderr_lines)) if is_vague else None) or symptom
    # NCCL's watchdog prints its reason long before the last lines, which hold its C++ stack.
    return symptom_in_output("\n".join(stderr_lines if is_death else stderr_lines[-_LINES_SEARCHED:]))


def _describe_error(error: MainThreadError, code: int, recorded: str) -> str:
    # torchrun copies the error file of its worker that failed first.
    message = _quote(recorded if recorded and error.message.startswith(_TORCHRUN_FAILED) else error.message)
    if error.message.startswith(_DEBUGGER_QUIT):
        return ", as its debugger was quit"
    if _has_quit_debugger(error):
        message += "; it has just left a debugger, so it is not restarted"
    if error.then:
        message += f"; then its clean-up failed with {_quote(error.then)}"
    if not error.is_worker:
        return f" just after {_program(error)} ended with {message}"
    if code != error.code:
        return f" on its way out after {message}"
    return f"{' after catching' if error.was_caught else ':'} {message}"


def _program(error: MainThreadError) -> str:
    return "a Python command" if error.program in ("", "-", "-c") else error.program


def _quote(text: str) -> str:
    """Makes one line of bounded length. Rows of dashes are left out, and so are the frames of a child's traceback."""
    lines = masked(_QUOTED_TRACEBACK.sub("", text)).splitlines()
    line = " ".join(line.strip() for line in lines if re.search(r"\w", line))
    return line if len(line) <= _QUOTED_LENGTH_MAX else f"{line[:_QUOTED_LENGTH_MAX]}..."


def _recorded_exception(error_file: Path) -> str:
    """What a worker's `@record` decorator wrote to TORCHELASTIC_ERROR_FILE."""
    try:
        with error_file.open("rb") as file:
            return str(json.loads(file.read(ERROR_FILE_BYTES_MAX))["message"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
