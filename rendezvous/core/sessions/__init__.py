"""Who a client is, for how long, and how each of its requests takes effect exactly once.

Exactly once
------------
Each request travels on a *lane*, and the client reuses a lane only when it has no more interest in its last request.
The server keeps the last request of each lane, with its reply if it took effect. After a reconnection the client sends
everything unanswered again, and each request either finds its reply or runs for the first time. Memory is bounded by
the number of calls that a client has had in flight at once, and needs no acknowledgements.

Access
------
The server proves the token first, so a client says nothing of its session or its work to a stranger. A session that has
been welcomed once takes a wrong proof for an outage, or whoever bound the port of a restarting server could end a job.

The user's secret is written under another name and then linked into place. A link is atomic on NFS too, so of hosts
that start together one wins, and none reads half a file.

`agent/bridges/store_guard.py` decides who may use the workers' store. It asks the kernel who owns a local socket. A
socket that is closed already has no owner and is refused, which spares real workers, as PyTorch starts with a round
trip.
"""
