"""Where the core's changes are kept: nowhere, or in a storage, which is SQLite or etcd."""

from rendezvous.journal.journal import Journal
from rendezvous.journal.storage import BadState, Storage, StorageLost

__all__ = ["BadState", "Journal", "Storage", "StorageLost"]
