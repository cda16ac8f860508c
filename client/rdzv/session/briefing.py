"""What the server tells an agent ahead of time, so that the agent knows what to do once the server is away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdzv.protocol.errors import Error, error_from_wire
from rdzv.protocol.messages import Peer, Peers, Rivals


class Briefing:
    def __init__(self) -> None:
        self.server_host: str | None = None  # if the server runs in an agent of this job
        self.peers: Peers | None = None  # of the latest generation that it has heard of
        self.rivals = Rivals()  # Only rank 0 is told of them.
        self.memory: object = None  # for a server that has lost its state, and opaque here
        self.outcome: Error | None = None  # if the job has failed while this agent was stopping its workers
        self.unseated = 0  # the latest generation in which it has lost its seat
        self.is_succeeded = False  # whether anybody could have taken that seat
        self.reclaimed = 0  # the latest generation that a server knows only from its members' claims
        self.outage_since: float | None = None  # the last confirmation, if the server is known to have gone after it
        self.warning: str | None = None  # another agent's, until it is shown
        self.listeners: dict[str, Callable[[Any], object]] = {}  # by event

    def note(self, event: str, payload: Any) -> None:
        if event == "peers":
            *facts, first, neighbours, correction, run = payload
            self.peers = Peers._make([*facts, Peer(*first), [Peer(*each) for each in neighbours], correction, run])
        elif event == "rivals":
            self.rivals = Rivals(*payload)
        elif event == "memory":
            self.memory = payload
        elif event == "closed":
            self.outcome = error_from_wire(payload)
        elif event == "unseated":
            self.unseated, self.is_succeeded = payload
        elif event == "warning":
            self.warning = payload
        elif event in self.listeners:
            self.listeners[event](payload)
