"""The commands and programs of the manual, for tests to run as they are printed.

A test gets one with `shown(PAGE, TEXT)`, written with literal arguments. tests/docs/test_pages.py looks for those
calls, and fails if there is a snippet that none of them asks for.
"""

import os
import re
from dataclasses import dataclass, replace
from functools import cache

from tests.support.processes import BIN, ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}

# What differs from one run to the next: times of day, durations, pids, generated names, and a script's folder.
_VOLATILE = re.compile(
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(,\d+)?|\b[\d.]+ s\b|(?<=pid) ?\d+(-\w+)?|/[\w./-]*/(?=\w+\.py\b)"
)


@dataclass(frozen=True)
class Snippet:
    """One shell command with the output that the page shows for it, or a whole block in any other language."""

    page: str
    language: str
    text: str
    output: str = ""

    def replacing(self, changes):
        """For what a test must change, such as a host name. It fails if the page no longer has that text."""
        text = self.text
        for old, new in changes.items():
            assert old in text, f"{old!r} is not in {text!r}"
            text = text.replace(old, str(new))
        return replace(self, text=text)

    def adding(self, *flags):
        return replace(self, text=" ".join([self.text, *map(str, flags)]))

    def start(self, processes, env=None, **options):
        env = {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {})
        if self.language == "python":
            return processes.python(self.text, env=env, **options)
        return processes.start("bash", "-c", self.text, env=env, **options)

    def run(self, processes, **options):
        """The command must succeed, and print the output that the page shows."""
        child = self.start(processes, **options)
        child.succeeds()
        self.check_output(child.raw_stderr + child.stdout)
        return child.stdout

    def check_output(self, printed):
        missing = self.missing_from(printed)
        assert not missing, f"{self.page} shows {missing}, but the output was:\n{printed}"

    def missing_from(self, printed):
        """The lines of the page's output that match no printed line. `...` stands for any text."""
        lines = [_shape(line) for line in printed.splitlines()]

        def is_printed(line):
            pattern = re.compile(".*".join(map(re.escape, _shape(line).split("..."))))
            return any(map(pattern.fullmatch, lines))

        return [line for line in self.output.splitlines() if line.strip(". ") and not is_printed(line)]


def _shape(line):
    return " ".join(_VOLATILE.sub("_", line).split())


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```$", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@cache
def snippets(page):
    return [snippet for language, text in blocks(page) for snippet in _split(page, language, text)]


def _split(page, language, text):
    if language in ("sh", "diff", "console"):
        prompt = {"sh": "", "diff": "[-+] ", "console": r"\$ "}[language]
        _, *parts = re.split(rf"^{prompt}(.+)\n", re.sub(r"\\\n\s*", "", text), flags=re.MULTILINE)
        for command, output in zip(parts[::2], parts[1::2], strict=True):
            yield Snippet(page, "sh", re.sub(r"\s+# .*", "", command), output)
    elif language:  # A block with no language is a diagram.
        yield Snippet(page, language, text, output=text if language == "text" else "")


def shown(page, text):
    """The snippet that is exactly this text, or else the only one that contains it."""
    found = [each for each in snippets(page) if each.text == text] or [e for e in snippets(page) if text in e.text]
    assert len(found) == 1, f"{page} has {len(found)} snippets with {text!r}"
    return found[0]
