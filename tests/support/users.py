"""A real second user."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

NOBODY = 65534
AS_NOBODY = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
# Python may be installed in root's home. This lets that user load it, and is never used to test a file's mode.
WITH_PYTHON = (*AS_NOBODY, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")


@contextmanager
def public_folder():
    """Everyone can write to it, and rename what is in it."""
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("a second user needs root and setpriv")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def home_of_nobody(folder):
    (home := folder / "nobody").mkdir(exist_ok=True)
    os.chown(home, NOBODY, NOBODY)
    return {"HOME": home, "XDG_CONFIG_HOME": ""}


def readable_by_nobody(folder):
    found = subprocess.run([*AS_NOBODY, "find", folder, "-type", "f", "-readable"], capture_output=True, text=True)
    return sorted(Path(each).name for each in found.stdout.splitlines())
