"""The rules of the service. Nothing here touches a socket, a disk or a clock. `core.py` is the way in.

The core is told what happened and what time it is, and fills a `Batch`: rows to persist, replies to send, connections
to close. The driver takes one batch for each turn of the event loop, gives its changes to the journal, and sends only
when the journal has them. The changes are complete: a test restores a core from the rows after every step, and demands
that it knows the same. Rows are state, not requests, so their meaning does not depend on the rules that wrote them.

A *step* is one event: a request, a lost connection or a timer. It runs whole, so a very large job should have a server
of its own. During a step, the rules only note who came or went. At its end each such job *settles*: it admits those who
were blocked, seals, or finds itself deserted.

After a step that raises, the core gives out no more batches, and the server stops. The tests check the invariants after
every step, and the server when it restores a job.
"""
