"""Turns a worker's failed exit into the report that its agent sends.

Only what the worker's own process told the probe is given as the cause. Anything else, such as the last line of stderr,
is quoted with its source.
"""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from rdzv.protocol.errors import Symptom
from rdzv.protocol.messages import DETAIL_LENGTH_MAX, Fault
from rdzv.session.masking import masked
from rdzv.session.symptoms import ABORTED, STORE_ERROR, symptom_in_output, symptom_of
from rendezvous.agent.watch.probe.reader import MainThreadError, ProbeReader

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
TAIL_BYTES = 32 * 1024  # that an agent keeps of each stream

_LAST_LINES = 20
_CUT_MARK = "[earlier output is cut]"
_STDERR_MARK, _TRACEBACK_MARK = "[the end of its stderr]", "[its uncaught exception]"
_MARKS_LENGTH = sum(len(mark) + 1 for mark in (_CUT_MARK, _STDERR_MARK, _TRACEBACK_MARK))
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_STACK_START = re.compile(r"Traceback \(most recent call last\):|Fatal Python error: ")
_CHAIN_LINK = re.compile("During handling of the above exception|The above exception was the direct cause")


@dataclass(frozen=True)
class Failure:
    """A fault, and what only the agent needs to know of it."""

    fault: Fault
    delay_seconds: float = 0  # before it is reported, in case a better cause is on its way
    final: bool = False  # whether a restart could only end the same way
    exit_code: int | None = None
    lost_store: bool = False  # whether the worker could not reach a store of PyTorch's

    @classmethod
    def of_agent(cls, reason: str, final: bool = False) -> Failure:
        """For trouble that the agent itself has met."""
        return cls(Fault("raised", reason), final=final)

    @classmethod
    def of_exit(cls, worker: str, code: int, stderr_tail: bytes, probe: ProbeReader, error_file: Path) -> Failure:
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
            symptom, delay = None, PEER_LOSS_DELAY_SECONDS

        reason = f"{worker}{REMARKS[symptom]} {describe_exit(code)}"
        if is_death:
            reason += f", a shell's word for {_signal_name(number)}" if code > 0 else ""
        elif error is not None and error.message:
            reason += _describe_error(error, code, _recorded_exception(error_file))
        elif recorded := _recorded_exception(error_file):
            reason += f" after @record noted {_quote(recorded)}"
        elif lines and not probe.python_has_run():
            reason += f"; the last line on its stderr: {_quote(lines[-1])}"
        excerpt = describe_detail(stderr_tail, error.traceback if error is not None else "")
        return cls(
            Fault("died" if is_death else "raised", reason, excerpt, symptom),
            delay,
            exit_code=_SHELL_SIGNAL_BASE - code if code < 0 else code,
            lost_store=error is not None and any(each.type == STORE_ERROR for each in error.chain),
        )

    @classmethod
    def of_stalled_exit(cls, worker: str, error: MainThreadError, seconds: float, stderr_tail: bytes) -> Failure:
        """For a failed process that waits for a thread, or in an exit handler, as mpi4py does for the other ranks."""
        symptom = _symptom(error, [], is_death=False)
        subject = "its main thread" if error.is_worker else _program(error)
        outcome = _quote(error.message) or f"sys.exit({error.code})"
        reason = f"{worker}{REMARKS[symptom]} had not exited {seconds:g} s after {subject} ended with {outcome}"
        fault = Fault("raised", reason, describe_detail(stderr_tail, error.traceback), symptom)
        return cls(fault, PEER_LOSS_DELAY_SECONDS * (symptom == "lost_peer"), exit_code=error.code)


OnExit = Callable[[Failure | None], None]  # None for a worker that has succeeded


def describe_exit(code: int) -> str:
    return f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"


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
    if not error.is_worker:
        return f" just after {_program(error)} ended with {message}"
    return f": {message}" if code == error.code else f" on its way out after {message}"


def _program(error: MainThreadError) -> str:
    return "a Python command" if error.program in ("", "-", "-c") else error.program


def _quote(text: str) -> str:
    """Makes one line of bounded length. Lines with no word in them, such as rows of dashes, are left out."""
    line = " ".join(line.strip() for line in masked(text).splitlines() if re.search(r"\w", line))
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


def lines_of(output: bytes) -> list[str]:
    text = masked(_COLOUR.sub("", output.decode(errors="replace")))
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def describe_detail(stderr_tail: bytes, traceback: str) -> str:
    """`traceback` is that of the worker's uncaught exception, or empty."""
    lines = _without(lines_of(stderr_tail), lines_of(traceback.encode(errors="backslashreplace")))
    start = min(max(len(lines) - _LAST_LINES, 0), _start_of_last_stack(lines))
    if traceback:  # Other output must not take the room that it needs.
        room = DETAIL_LENGTH_MAX - len(traceback) - _MARKS_LENGTH
        lengths = accumulate(len(line) + 1 for line in reversed(lines))
        start = max(start, sum(length > room for length in lengths))
    is_cut = start > 0 or len(stderr_tail) >= TAIL_BYTES
    excerpt = [_CUT_MARK] * is_cut + lines[start:]
    if traceback and excerpt:
        excerpt = [_STDERR_MARK, *excerpt, _TRACEBACK_MARK]
    return "\n".join(excerpt + traceback.splitlines())


def _without(lines: list[str], block: list[str]) -> list[str]:
    """Leaves out the last copy of `block`, which PyTorch prints with the rank before each line."""
    plain = [(index, text) for index, line in enumerate(lines) if (text := _TORCH_PREFIX.sub("", line))]
    texts = [text for _, text in plain]
    for first in reversed(range(len(texts) - len(block) + 1) if block else ()):
        if texts[first : first + len(block)] == block:
            return lines[: plain[first][0]] + lines[plain[first + len(block) - 1][0] + 1 :]
    return lines


def _start_of_last_stack(lines: list[str]) -> int:
    """A stack is a traceback with those that it is chained to, or what faulthandler printed."""
    start = len(lines)
    for index in reversed(range(len(lines))):
        if _STACK_START.search(lines[index]):
            start = index
            if not any(map(_CHAIN_LINK.search, lines[max(index - 2, 0) : index])):
                break
    return start
