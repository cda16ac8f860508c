"""The store that torchrun's agent uses between a rendezvous and the next.

The agent does two things with it, and handles a failure in neither: it assigns its workers' ranks, where any
exception ends the agent, and it passes its exit barrier, where any exception is only logged.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import cast

import rdzv
import rdzv.aio
from rdzv.handoff.torch import TorchStore
from rdzv.session.arguments import Value
from rendezvous.loop_thread import LoopThread

_ROLE_INFO = "torchelastic/role_info/"
_ASSIGNED_RANKS = "torchelastic/assigned_ranks/"
_EXIT_COUNTER = "torchelastic/agent/terminal_state/num_members"
_EXIT_FLAG = "torchelastic/agent/terminal_state/last_member"


class _BlockingStore:
    def __init__(self, store: rdzv.aio.Store, loop: LoopThread) -> None:
        self._store, self._loop = store, loop

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *arguments, **options: self._loop.run(getattr(self._store, name)(*arguments, **options))


class AgentStore(TorchStore):
    """If the generation fails during rank assignment, the assignment finishes as if all hosts had this one's workers.

    Those workers cannot connect to their peers. The agent restarts them at its next poll, as after any other failure.
    """

    def __init__(self, group: rdzv.aio.Group, loop: LoopThread, pass_exit_barrier: Callable[[], None]) -> None:
        super().__init__(cast(rdzv.Store, _BlockingStore(group.store, loop)))
        self._group = group
        self._pass_exit_barrier = pass_exit_barrier
        self._own_role_info: bytes | None = None

    def set(self, key: str, value: Value) -> None:
        if not key.startswith(_ROLE_INFO):
            super().set(key, value)
            return
        self._own_role_info = value.encode() if isinstance(value, str) else bytes(value)
        with suppress(rdzv.GroupFailed):
            super().set(key, value)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        try:
            return super().multi_get(keys)
        except rdzv.GroupFailed:
            if self._own_role_info is None or not keys[0].startswith(_ROLE_INFO):
                raise
            return [self._own_role_info] * len(keys)

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        try:
            super().multi_set(keys, values)
        except rdzv.GroupFailed:
            if not keys[0].startswith(_ASSIGNED_RANKS):
                raise

    def get(self, key: str) -> bytes:
        if key == _EXIT_FLAG:  # PyTorch 2.4 reads the flag that later releases wait for
            self._pass_exit_barrier()
            return b""
        try:
            return super().get(key)
        except rdzv.GroupFailed:
            if self._own_role_info is None or not key.startswith(_ASSIGNED_RANKS):
                raise
            workers = json.loads(self._own_role_info)["local_world_size"]
            return json.dumps([self._group.rank * workers, self._group.size * workers] * 2).encode()

    def add(self, key: str, value: int) -> int:
        # The server counts the arrivals at the exit barrier, so no agent is told that it came last.
        return 0 if key == _EXIT_COUNTER else super().add(key, value)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        if list(keys) == [_EXIT_FLAG]:
            self._pass_exit_barrier()
        else:
            super().wait(keys, timeout)
