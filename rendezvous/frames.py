"""A stack's frames as text, and which of them are the user's own code."""

from __future__ import annotations

import re
from collections.abc import Sequence

_PYTHONS = (
    r"^\.\.\. |^<frozen |^<string>:|/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)|/bin/[^/.]+:\d+ in "
    r"|/_rdzv_\w+\.py:"
)
_FRAMEWORKS = re.compile(rf"{_PYTHONS}|-packages/torch/|/rdzv/(aio|blocking|handoff|session)/|/sitecustomize\.py:")
_PACKAGES = re.compile(r"/(site|dist)-packages/")


def format_frame(file: str, line: int, function: str) -> str:
    """With no file, it stands for that many frames."""
    return f"{file}:{line} in {function}".replace("\n", "\\n") if file else f"... {line} frames"


def count_frames(lines: str) -> int:
    return sum(int(cut[1]) if (cut := re.fullmatch(r"\.\.\. (\d+) frames", line)) else 1 for line in lines.splitlines())


def is_users(frame: str) -> bool:
    return not (_FRAMEWORKS.search(frame) or _PACKAGES.search(frame))


def innermost_own(frames: Sequence[str]) -> str:
    """The innermost comes last. A program that is itself installed has no frames outside the packages."""
    inward = list(reversed(frames))
    installed = (frame for frame in inward if not _FRAMEWORKS.search(frame))
    given_as_text = (frame for frame in inward if frame.startswith("<string>:"))  # with python -c
    return (
        next(filter(is_users, inward), None)
        or next(installed, None)
        or next(given_as_text, inward[0] if inward else "")
    )
