"""Makes text that may come from another host safe to print on a terminal."""

from __future__ import annotations

import re

# Control characters but for tab and newline, and those that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return escape_controls(text).replace("\n", "\\n")
