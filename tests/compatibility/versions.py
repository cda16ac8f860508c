"""Runs programs with the code of a released commit, or with today's."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import ROOT

# Add each release here. Every test in this folder runs against all of them.
RELEASED_COMMITS = [
    "89e808950ede03098531df9f5033bc7575f79550",
    "33ce31b767cabfafe0e4b028d733bcef2cebcd2d",
]

# The environment has today's code installed too, so each process proves which code it has imported.
_CHECK_IMPORTS = """
import os, pathlib, rdzv, rendezvous
root = pathlib.Path(os.environ["EXPECTED_SOURCE_ROOT"])
for package, folder in ((rdzv, root / "client/rdzv"), (rendezvous, root / "rendezvous")):
    assert pathlib.Path(package.__file__).parent == folder, f"{package.__file__} is not in {folder}"
"""


def checked_python(source):
    """A command that is the same for every version, as the workers' command of a job must be."""
    return [sys.executable, "-c", _CHECK_IMPORTS + source]


@dataclass(frozen=True)
class Version:
    root: Path

    @property
    def environment(self):
        return {"PYTHONPATH": f"{self.root / 'client'}:{self.root}", "EXPECTED_SOURCE_ROOT": self.root}

    @property
    def entry_points(self):
        """By table of pyproject.toml and name, each `module:function`."""
        text = (self.root / "pyproject.toml").read_text()
        tables = re.findall(r"^\[project\.(scripts|entry-points\S+)\]\n((?:.+\n)+)", text, re.MULTILINE)
        return {
            (table, name): target for table, lines in tables for name, target in re.findall(r'(\S+) = "(.+)"', lines)
        }

    def program(self, processes, name, *arguments, env=None):
        """Starts a file of the folder `programs`."""
        source = (Path(__file__).parent / "programs" / name).read_text()
        return processes.start(*checked_python(source), *arguments, env=self.environment | (env or {}))

    def rdzv(self, processes, *arguments, env=None):
        return processes.start(*self._command("rdzv"), *arguments, env=self.environment | (env or {}))

    def server(self, processes, *arguments, port=0):
        return processes.server(*arguments, command=self._command("rdzv-server"), port=port, env=self.environment)

    def _command(self, name):
        module, function = self.entry_points["scripts", name].split(":")
        return checked_python(f"from {module} import {function}; {function}(prog_name={name!r})")


TODAY = Version(ROOT)


def extract(commit, folder):
    try:
        subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"the released commit {commit[:7]} is not in the git history here: use a full clone")
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Version(folder.resolve())
