"""Keeps tokens out of reports and logs, where a worker that prints its variables would put them."""

from __future__ import annotations

import re

from rdzv.protocol.tokens import is_job_token

MASK = "[token]"
_WORD_LENGTH_MAX = 16
_patterns = {"": re.compile(r"job\.[0-9]{1,18}\.[0-9a-f]{8,64}")}  # A job's token is known by its form, even if cut.


def hide(token: str) -> None:
    """From now on. A short one may be a part of other words, so it counts only where it stands alone."""
    if token not in _patterns and not is_job_token(token):
        text = re.escape(token)
        _patterns[token] = re.compile(text if len(token) > _WORD_LENGTH_MAX else rf"{text}(?<!\w{text})(?!\w)")


def masked(text: str) -> str:
    for pattern in list(_patterns.values()):
        text = pattern.sub(MASK, text)
    return text
