"""Runs the core on real sockets, a real clock and a journal.

Why it is fast
--------------
About two fifths of what a host costs is system calls, so the design saves messages.

- The proof of the token costs one round trip. A join is one request, in the same write as the proof, and one reply of
  constant size, in the same write as the welcome if it comes within a second. The member list is fetched on demand.
- A barrier or a collective is one request and one reply.
- Nothing polls. Any request renews the lease, so only idle clients send heartbeats. They send them at common moments of
  the wall clock, so that the server wakes once for many.
- No reply grows with the job unless the client asked for that. Absent ranks travel as ranges, with details for 32.
- No step costs more in a larger job than its own request and replies do, with one exception: `close` looks at each open
  barrier. `tests/core/test_costs.py` counts lines, memory and stored bytes at two sizes.
- A reply for many is encoded once. Large values are written in slices of the stored bytes.

The rest is the interpreter, so the server works in batches and repeats nothing for each member.

- `server/net/epoll.py` accepts and reads hundreds of connections in a turn, on an epoll inside the event loop. The
  protocols above it are ordinary `asyncio.Protocol`s, which run on the loop's own transports where there is no epoll.
  It admits fewer newcomers in a turn than it can read, so other jobs do not queue behind a crowd.
- `server/short_reads.py` serves a turn's requests in passes, and equal ones are decoded and checked once.
- `server/egress/fan_out.py` writes a large job's seats, releases and failures 512 a turn, and serves others in between.
- Ranks are sorted by one string each, and counted by columns.
- Sessions whose leases end in the same second share a timer.
- The daemon freezes what it has loaded, and collects garbage only after 200,000 new objects. So whatever may be large
  is freed by hand when its job goes, and does not wait for the collector.

Each of these pays. Without the epoll a start of 4000 hosts takes 1.6 times as long, without the short reads 1.2, and
without any one of the others 1.03 to 1.17.

Time
----
The client alone keeps a call's deadline, and sends a cancel when it passes. The server answers the cancel with who is
missing, so it needs no timer for any request.

Leases run on the server's monotonic clock, less any time in which the server was paused, too busy to listen or waiting
for its storage (`server/driver.py`). After such a stall, members whose connections are down get as long again, up to
their `ttl` or 15 s, since clients abandon a silent connection. While new connections queue to be admitted, such members
get the queue's wait too, since they may be in it. The record of a session is kept for ten minutes after its connection,
so a member that was given up can still learn why.

Back-pressure
-------------
A connection is read only while its replies are being taken. In one turn of the loop it is served at most 256 requests,
5 ms, or about 256 KiB of replies, and while the journal is behind it waits for its last requests to be safe. Large
frames are decoded with a budget of items, since msgpack can turn one byte into sixty. A job's account is charged for
its keys, rounds, waiting requests, lanes, large kept replies and history. Sessions are limited by number, and each
connection may hold one frame on its way in.
"""
