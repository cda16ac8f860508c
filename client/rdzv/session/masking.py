"""Keeps tokens out of reports and logs, where a worker that prints its variables would put them."""

from __future__ import annotations

import re

from rdzv.protocol.tokens import is_job_token

MASK = "[token]"
_WORD_LENGTH_MAX = 12
# Colours, a wrapped line or a cut may break a token up. So a long run of digits counts if it is a part of one.
_DIGITS = re.compile(r"[0-9a-f]{16,}")
_patterns = {"": re.compile(r"job\.[0-9]{1,18}\.[0-9a-f]{64}")}
_tokens: set[str] = set()


def hide(token: str) -> None:
    """From now on. A short one may be an ordinary word or number, so it counts only as the value of a variable."""
    _tokens.add(token)
    if token not in _patterns and not is_job_token(token):
        _patterns[token] = re.compile("(?<=TOKEN=)" * (len(token) <= _WORD_LENGTH_MAX) + re.escape(token))


def masked(text: str) -> str:
    for pattern in list(_patterns.values()):
        text = pattern.sub(MASK, text)
    return _DIGITS.sub(lambda run: MASK if any(run[0] in each for each in list(_tokens)) else run[0], text)
