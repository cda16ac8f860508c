"""The probe, which runs inside each Python worker, and the agent's side of it.

A Python in which rdzv is installed loads it through rdzv_probe.pth, however it was started. Any other needs `site/` on
its PYTHONPATH, so that holds only `sitecustomize.py` and modules whose names no program uses. A script would see that
variable, so it is set only for a command that is Python itself, where the probe takes it back.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

SITE_FOLDER = Path(__file__).parent / "site"


def is_python(command: Sequence[str]) -> bool:
    return re.fullmatch(r"python[\d.]*t?", os.path.basename(command[0])) is not None


def variables(folder: Path) -> dict[str, str]:
    return {"RDZV_PROBE_SITE": str(SITE_FOLDER), "RDZV_PROBE_DIR": str(folder)}


def path_variables(own_path: str | None) -> dict[str, str]:
    """`own_path` is the PYTHONPATH that the worker is to see."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE_FOLDER), own_path])),
        "RDZV_PROBE_PYTHONPATH": "" if own_path is None else f"={own_path}",
    }
