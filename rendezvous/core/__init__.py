"""The rules of the service. Nothing here touches a socket, a disk or a clock."""

from rendezvous.core.access import Access
from rendezvous.core.batch import Batch, Change, Path, Row
from rendezvous.core.core import Core
from rendezvous.core.invariants import BrokenInvariant
from rendezvous.core.limits import Limits
from rendezvous.core.rows import Rows

__all__ = ["Access", "Batch", "BrokenInvariant", "Change", "Core", "Limits", "Path", "Row", "Rows"]
