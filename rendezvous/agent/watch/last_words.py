"""Reads the end of a failed worker's stderr, and makes the detail of its cause from that."""

from __future__ import annotations

import re
from itertools import accumulate

from rdzv.protocol.messages import DETAIL_LENGTH_MAX
from rdzv.session.masking import masked

TAIL_BYTES = 32 * 1024  # that an agent keeps of each stream
DUMP_START = "Fatal Python error: "  # faulthandler's, whose stacks may be longer than the tail

_LAST_LINES, _LINES_BEFORE_DUMP, _MESSAGE_AND_REMARK_LINES = 20, 3, 3
_CUT_MARK = "[earlier output is cut]"
_STDERR_MARK, _TRACEBACK_MARK = "[the end of its stderr]", "[its uncaught exception]"
_MARKS_LENGTH = sum(len(mark) + 1 for mark in (_CUT_MARK, _STDERR_MARK, _TRACEBACK_MARK))
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_TRACEBACK_START = "Traceback (most recent call last):"
_CHAIN_LINK = re.compile("During handling of the above exception|The above exception was the direct cause")
_UNCAUGHT_IN_CPP = re.compile(r"terminate called (?:after throwing an instance of '(.*)'|without an active exception)")
# What the C library, Abseil and Python itself print just before they abort.
_LAST_BEFORE_ABORT = re.compile(
    r"Assertion .* failed|^(?:free|malloc|realloc|munmap_chunk)\w*\(\): |^double free|^corrupted |^\*\*\* .* \*\*\*"
    rf"|Check failed: |^F\d{{4}} |^OMP: Error|^{DUMP_START}(?!Aborted$)"
)


def lines_of(output: bytes) -> list[str]:
    text = masked(_COLOUR.sub("", output.decode(errors="replace")))
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def reason_for_abort(lines: list[str]) -> tuple[int, str]:
    """Where it starts, and its text. That is empty unless the line is one that only comes just before an abort."""
    for index in reversed(range(len(lines))):
        if found := _UNCAUGHT_IN_CPP.search(lines[index]):
            what = next((line.partition("what():")[2] for line in lines[index:][:4] if "what():" in line), "")
            return index, ": ".join(filter(None, [found[1], what.strip()])) or found[0]
    end = _last_with(DUMP_START, lines)
    near = range(max(end - _LINES_BEFORE_DUMP, 0), min(end + 1, len(lines)))
    return next(((index, lines[index]) for index in near if _LAST_BEFORE_ABORT.search(lines[index])), (len(lines), ""))


def place_of_crash(lines: list[str]) -> str:
    """The innermost frame of the thread that has crashed, in faulthandler's dump."""
    return "".join(lines[_last_with("Current thread 0x", lines) + 1 :][:1])


def last_printed_exception(lines: list[str]) -> str:
    """The message of a traceback that nothing but a remark follows."""
    after = [_TORCH_PREFIX.sub("", line) for line in lines[_last_with(_TRACEBACK_START, lines) + 1 :]]
    unindented = [line for line in after if line[:1].strip()]
    return unindented[0] if 0 < len(unindented) <= _MESSAGE_AND_REMARK_LINES else ""


def describe_detail(stderr_tail: bytes, traceback: str) -> str:
    """`traceback` is that of the worker's uncaught exception, or empty."""
    lines = _without(lines_of(stderr_tail), lines_of(traceback.encode(errors="backslashreplace")))
    start = min(max(len(lines) - _LAST_LINES, 0), _start_of_last_stack(lines), reason_for_abort(lines)[0])
    if traceback:  # Other output must not take the room that it needs.
        room = DETAIL_LENGTH_MAX - len(traceback) - _MARKS_LENGTH
        lengths = accumulate(len(line) + 1 for line in reversed(lines))
        start = max(start, sum(length > room for length in lengths))
    is_cut = start > 0 or len(stderr_tail) >= TAIL_BYTES
    excerpt = [_CUT_MARK] * is_cut + lines[start:]
    if traceback and excerpt:
        excerpt = [_STDERR_MARK, *excerpt, _TRACEBACK_MARK]
    return "\n".join(excerpt + traceback.splitlines())


def _last_with(text: str, lines: list[str]) -> int:
    return next((index for index in reversed(range(len(lines))) if text in lines[index]), len(lines))


def _without(lines: list[str], block: list[str]) -> list[str]:
    """Leaves out the last copy of `block`, which PyTorch prints with the rank before each line."""
    plain = [(index, text) for index, line in enumerate(lines) if (text := _TORCH_PREFIX.sub("", line))]
    texts = [text for _, text in plain]
    for first in reversed(range(len(texts) - len(block) + 1) if block else ()):
        if texts[first : first + len(block)] == block:
            return lines[: plain[first][0]] + lines[plain[first + len(block) - 1][0] + 1 :]
    return lines


def _start_of_last_stack(lines: list[str]) -> int:
    """A stack is a traceback with those that it is chained to, or what faulthandler printed and the lines before."""
    start = len(lines)
    for index in reversed(range(len(lines))):
        if DUMP_START in lines[index]:
            return max(index - _LINES_BEFORE_DUMP, 0)
        if _TRACEBACK_START in lines[index]:
            start = index
            if not any(map(_CHAIN_LINK.search, lines[max(index - 2, 0) : index])):
                break
    return start
