"""Barriers and collectives.

A barrier is a counter plus a flag. The counter is the set of absent ranks, which also says who is missing. The flag is
the reply that the release leaves on each member's lane. A member that timed out keeps its lane, so calling again is a
retry: it waits on, or finds the flag. A released round is forgotten at once, so a job can use any number of names.

Collectives are rounds that carry bytes. The exit barrier has one more condition: it stays shut while a member's
connection is down, since that member may be dead. An agent is exempt, as its work is done when it arrives.
"""
