"""The link between a job's agents, and what rests on it: the network check, and the fence around the workers.

- The workers have a lease, which counts from when the agent sent the last request that the server has answered. The
  supervisor, the wrapper, or a small guard under torchrun enforces it, so a frozen agent cannot prolong it.
- A promise needs no consensus. An agent that has lost the server promises not to join before a certain time, and passes
  on the earliest promise that it holds, along a tree. No generation seals while a member's seat is kept, so the workers
  may run until then. A promise is never taken back, so a lost message can only cause a pause.
- A closed connection is taken to be closed at both ends, so that a killed agent is replaced within `reconnect_grace`.
  If a middlebox resets only the server's end, the other agents tell that one of the next generation before they start.
- The agents keep the server's memory. It is told as of the latest seal, and their claims repeat how that generation
  ended. So a failure is counted once, whether or not the lost server had announced it.
- Claims wait for every member, since one that is late may be running. Only the agent that ran the server is known to be
  gone. Agents that have waited through an outage form no job in a new server's first 3.5 s, for the same reason.
"""
