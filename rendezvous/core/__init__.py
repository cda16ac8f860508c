"""The rules of the service. Nothing here touches a socket, a disk or a clock."""

from rendezvous.core.base.batch import Batch, Change
from rendezvous.core.base.limits import Limits
from rendezvous.core.core import Core
from rendezvous.core.invariants import BrokenInvariant
from rendezvous.core.persistence.tree import RowTree
from rendezvous.core.sessions.access import Access

__all__ = ["Access", "Batch", "BrokenInvariant", "Change", "Core", "Limits", "RowTree"]
