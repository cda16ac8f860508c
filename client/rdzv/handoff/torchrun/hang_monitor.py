"""The probe and the monitor for torchrun's workers in one generation. They inherit the agent's variables."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import rdzv
from rdzv.agents.hang_times import HangTimes


class HangMonitor:
    def __init__(self, group: rdzv.Group, times: HangTimes, with_probe: bool, say: Callable[[str], object]) -> None:
        from rendezvous.agent.diagnosis.monitor import Monitor, Watched
        from rendezvous.agent.process import probe

        self._folder = Path(tempfile.mkdtemp(prefix="rdzv-"))
        variables = probe.variables(self._folder) if with_probe else {}
        # An outer agent's rank would stand for all of the workers here.
        self._variables_before = {name: os.environ.pop(name, None) for name in (*variables, "RDZV_PROBE_RANK")}
        os.environ.update(variables)
        self._monitor = Monitor(group, Watched(self._folder, None), times, group._link.start, say)

    @property
    def max_restarts(self) -> int | None:
        return self._monitor.max_restarts

    def error_like(self, pattern: re.Pattern[str]) -> str:
        self._monitor.catch_up()
        return self._monitor.error_like(pattern)

    def stop(self) -> None:
        self._monitor.stop()
        for name, value in self._variables_before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        shutil.rmtree(self._folder, ignore_errors=True)
