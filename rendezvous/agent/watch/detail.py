"""The detail of a worker's failure: its traceback, and the end of its stderr."""

from __future__ import annotations

import re
from itertools import accumulate

from rdzv.protocol.messages import DETAIL_LENGTH_MAX

TAIL_BYTES = 32 * 1024  # that an agent keeps of each stream

_LAST_LINES = 20
_CUT_MARK = "[earlier output is cut]"
_STDERR_MARK, _TRACEBACK_MARK = "[the end of its stderr]", "[its uncaught exception]"
_MARKS_LENGTH = sum(len(mark) + 1 for mark in (_CUT_MARK, _STDERR_MARK, _TRACEBACK_MARK))
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_STACK_START = re.compile(r"Traceback \(most recent call last\):|Fatal Python error: ")
_CHAIN_LINK = re.compile("During handling of the above exception|The above exception was the direct cause")


def lines_of(output: bytes) -> list[str]:
    text = _COLOUR.sub("", output.decode(errors="replace"))
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def describe(stderr_tail: bytes, traceback: str) -> str:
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
