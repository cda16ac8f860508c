"""Makes the core's changes durable, in SQLite or etcd. A server with no storage has no journal."""

from rendezvous.journal.journal import Journal
from rendezvous.journal.storage import BadState, Storage, StorageLost

__all__ = ["BadState", "Journal", "Storage", "StorageLost"]
