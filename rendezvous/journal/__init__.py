"""Makes the core's changes durable, in SQLite or etcd. A server with no storage has no journal.

A storage is only a sorted map with one writer. One journal runs on both SQLite and etcd: it packs all the changes that
came during one write into the next record, and cuts records into checksummed pieces that fit an etcd request. When the
log outgrows the last snapshot, it folds both into a new one, from what is stored, while commits go on.

A server is active in *terms* (`server/role.py`). Each starts with a core restored from the storage. The core runs ahead
of the journal, so when a write cannot be made, the server does not undo anything: it throws the core away with its
unsent replies, and waits for a new term. A full disk, a lost lease and a lost etcd all end that way.
"""

from rendezvous.journal.journal import Journal
from rendezvous.journal.storage import BadState, Storage, StorageLost

__all__ = ["BadState", "Journal", "Storage", "StorageLost"]
