"""A job's life: its generations in turn, its restarts, its history and its outcome.

- The agreed step. The program stores its step and then reads a flag, and the client's thread sets the flag and then
  reads the step. One of them must see the other's write, so the quick path needs no lock. The server answers each later
  call itself. That is how it knows, before any worker exits with 0, that the exit is not the job's end.
- Benching changes only the seal's choice. When to seal is decided as if no host were benched, so nobody waits longer. A
  cordoned host is held outside the queue's counts.
"""
