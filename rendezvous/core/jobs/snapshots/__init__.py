"""Which snapshots the agents keep, and which one a generation restores.

- Rounds. Ranks may be a step apart, so each has two slots, and overwrites the older only once the server says that the
  newer is on every host and its partner. The verdict names the call for the next snapshot. A rank that hears it too
  late takes a later one, which voids the round and doubles the interval. So no rank waits, and no round loses the safe
  step.
- A slot is whole only on the worker's word, which comes after the copy. A kill leaves it empty.
- Snapshots are ordered by generation and call, since steps may go backwards, and belong to the run of the record. Each
  restore, checkpoint or safe round raises a floor, so a host that returns with old ones changes nothing.
- Workers vote in a barrier of their own before any loads its snapshot. So a failed fetch, or an answer that a restart
  of the server has cut off, gives all of them None.
- Replicated means equal. A plain tensor may be sharded by hand, so at another size the agents hash what they hold.
"""
