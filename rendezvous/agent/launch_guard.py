"""Keeps an agent that has outlived its first host out of a new launch there.

Under static flags, a launch that was stopped, edited and started again has the same name and ranks as the last. Hosts'
commands may differ, so an agent only leaves if its command was rank 0's and is so no longer.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import rdzv
import rdzv.aio

_KEY = "rdzv/command-of-rank-0"
_WAIT_SECONDS = 10.0


class LaunchGuard:
    def __init__(self, command: Sequence[str]) -> None:
        self._checksum = hashlib.sha256(ascii(command).encode()).digest()
        self._has_matched = False

    async def check(self, group: rdzv.aio.Group) -> None:
        """Raises `Conflict`. Any other trouble is left to the generation's own handling."""
        theirs = None
        with suppress(rdzv.Error):
            if group.rank == 0:
                await group.store.set(_KEY, self._checksum, timeout=_WAIT_SECONDS)
            else:
                theirs = await group.store.get(_KEY, timeout=_WAIT_SECONDS)
        if theirs == self._checksum:
            self._has_matched = True
        elif theirs is not None and self._has_matched:
            raise rdzv.Conflict(
                "node rank 0 was started again with another command, so this agent of the last one leaves"
            )
