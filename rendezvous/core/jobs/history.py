"""How a job's latest generations ended."""

from __future__ import annotations

from rdzv.protocol.errors import GroupFailed
from rendezvous.core.base.accounts import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply
from rendezvous.core.membership.generation import Ending

HISTORY_LENGTH = 100


class HistoryRecorder:
    def added(self, generation: int, ending: Ending) -> None: ...
    def removed(self, generation: int) -> None: ...


class History:
    def __init__(self, account: Account, recorder: HistoryRecorder) -> None:
        self._account = account
        self._recorder = recorder
        self.endings: dict[int, Ending] = {}  # by generation, oldest first

    def add(self, generation: int, ending: Ending) -> None:
        self.endings[generation] = ending
        self._account.adjust(_weight(ending))
        self._recorder.added(generation, ending)
        if len(self.endings) > HISTORY_LENGTH:
            oldest = next(iter(self.endings))
            self._account.adjust(-_weight(self.endings.pop(oldest)))
            self._recorder.removed(oldest)

    def failures(self) -> Reply:
        failed = [ending for ending in self.endings.values() if isinstance(ending, GroupFailed)]
        return Reply("ok", [ending.to_wire() for ending in failed], sum(map(_weight, failed)))


def _weight(ending: Ending) -> int:
    return ENTRY_BYTES + len(str(ending)) + len(ending.reason) + len(ending.detail)
