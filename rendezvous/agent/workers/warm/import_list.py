"""What one slot's standby is to import. probe/site/_rdzv_imports.py describes the lines."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

_LINE = re.compile(r"[!$?@.]?(\w+(?:\.\w+)*)( .+)?")
_LINES_MAX = 50_000


class ImportList:
    """It only grows. A spare gets it through the server, so each line is checked."""

    def __init__(self, own_package: str | None) -> None:
        self._own_package = own_package
        self._lines: dict[str, None] = {}
        self._log: Path | None = None
        self._log_bytes = 0
        self.late_variable: str | None = None  # one that shows the list to be out of date
        self.why_cut: str | None = None

    def __len__(self) -> int:
        return len(self._lines)

    def follow(self, log: Path) -> None:
        self._log, self._log_bytes = log, 0

    def read_log(self) -> None:
        if self._log is not None:
            with suppress(OSError), self._log.open("rb") as file:
                file.seek(self._log_bytes)
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
                self._log_bytes += len(whole_lines)
                self.add(whole_lines.decode(errors="replace"))

    def add(self, text: str) -> None:
        for line in text.split("\n"):
            if line in self._lines or len(self._lines) >= _LINES_MAX or not (match := _LINE.fullmatch(line)):
                continue
            parts = match[1].split(".")
            if line.startswith("?"):
                self.late_variable = match[1]
            elif line.startswith("."):
                self.why_cut = (match[2] or "").strip()
            elif "__main__" not in parts:
                self._lines[f"!{parts[0]}" if parts[0] == self._own_package else line] = None

    def text(self, start: int = 0) -> str:
        return "".join(f"{line}\n" for line in list(self._lines)[start:])
