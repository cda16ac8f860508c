"""Keeps a host's workers from running once their seat may have been given away.

The workers have a lease, which their supervisor enforces even if this agent is frozen. It ends before the server could
declare this host dead. Only a promise from all other members makes it longer: see link.py.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Protocol

from rdzv.protocol.messages import Rivals
from rendezvous.agent.peers.link import PeerLink
from rendezvous.agent.session import AgentSession
from rendezvous.agent.workers.pausing import FROZEN_SECONDS

_TTL_SHARE, _GRACE_SHARE, _REJOIN_SHARE = 5 / 6, 1 / 2, 9 / 10  # The rest is the time for pausing.
_SUSPENDED_SECONDS = 1.0  # by which the wall clock gains on the monotonic one, which stands still in a suspend


class Fenced(Protocol):
    def run_until(self, lease_ends_at: float) -> None: ...
    def kill(self) -> None: ...


def contact_ends_at(session: AgentSession) -> float:
    """When the server counts as lost, if nothing more is heard."""
    return session.lease.confirmed_at + _TTL_SHARE * session.options.session.ttl


class Fence:
    """For one generation's workers."""

    def __init__(self, session: AgentSession, link: PeerLink, say: Callable[[str], object]) -> None:
        self._session, self._group, self._link, self._say = session, session.group, link, say
        self._is_rigid = session.options.config.job_spec.is_rigid  # The loss of a host then ends the job.
        self._workers: Fenced | None = None
        self._granted: float | None = None
        self._ended_at = math.inf
        self._updated_at = time.monotonic()
        self._clock_lead, self._woke_at = time.time() - self._updated_at, -math.inf
        self._gap: tuple[float, float] | None = None  # in which this agent did not run, until the lease is renewed
        self._is_confirmed = False  # by all other hosts, at some time in this outage
        self._told_of: float | None = None  # the outage, by the last confirmation before it
        self.paused_since = math.inf
        self._is_lifted = self._has_given_up = self._has_killed = False

    def guard(self, workers: Fenced | None) -> None:
        self._workers, self._granted = workers, None
        self.paused_since = math.inf

    def lift(self) -> None:
        """Nobody can get the seat."""
        self._is_lifted = True

    def give_up(self) -> None:
        """The workers are about to be stopped, and the server may never say whether they still have their seat."""
        self._has_given_up = True
        is_promised = self._promised_until() > time.monotonic()
        if self._session.is_server_away and (self._is_rigid or is_promised or self._has_seen_server_end()):
            self.lift()

    def _has_seen_server_end(self) -> bool:
        """The agent that ran it has ended while this host had its seat. So it is no partition."""
        briefing, confirmed_at = self._session.briefing, self._session.lease.confirmed_at
        was_in_time = briefing.outage_since == confirmed_at >= self._woke_at
        return briefing.server_host is not None and was_in_time and self._session.has_server_exited

    def lease_ends_at(self) -> float:
        session, briefing = self._session, self._session.briefing
        is_alone = self._group.size == 1 and not any(briefing.rivals)
        if self._has_lost_seat():
            return -math.inf
        is_irreplaceable = self._is_rigid and self._is_confirmed and session.is_server_down  # even if a peer has gone
        if self._is_lifted or is_alone or is_irreplaceable or briefing.outcome is not None:
            return math.inf
        dropped = session.lease.dropped_at
        if self._gap is not None and self._gap[0] <= dropped < math.inf:  # It may have closed at any time in the gap.
            dropped = self._gap[0]
        if session.lease.confirmed_at < self._woke_at:
            dropped = -math.inf
        dropped += _GRACE_SHARE * session.options.session.reconnect_grace
        ends_at = max(min(contact_ends_at(session), dropped), self._promised_until())
        if session.is_server_away:  # A server that nobody reaches seals nothing.
            return ends_at
        return min(ends_at, self._seat_ends_at())

    def limit_of_promises(self) -> float:
        """Rank 0 answers for the agents that could run the job without any of its members."""
        waiting, away, silent = self._session.briefing.rivals if self._session.group.rank == 0 else Rivals()
        away = silent if self._session.is_server_down else away
        if waiting + away < self._session.options.config.job_spec.smallest:
            return math.inf
        return -math.inf if away else self._link.held_from_spares(waiting)

    def update(self) -> None:
        now = time.monotonic()
        self._note_state(now)
        if (workers := self._workers) is None or self._has_killed:
            return
        ends_at = self.lease_ends_at()
        if ends_at <= now and (why := self._why_kill(now)):
            self._has_killed = True
            self._say(f"killing the workers, with no time to save: {why}")
            self.paused_since = math.inf
            workers.run_until(-math.inf)
            workers.kill()
            return
        # After a gap the supervisor may have paused them, and only a new word from the server or the peers ends that.
        may_renew = self._gap is None or self._granted is None or not now < ends_at < math.inf
        if may_renew and (self._granted is None or _is_worth_sending(ends_at - now, self._granted - now)):
            self._granted = ends_at
            workers.run_until(ends_at)
        if ends_at <= now and self.paused_since == math.inf:
            self.paused_since = now
            why = self._why()
            self._say(f"pausing the workers until the server answers, since their ranks may be given away: {why}")
        elif ends_at > now and self.paused_since < math.inf and not self._has_given_up:
            self._say(f"the workers run on, after a pause of {now - self.paused_since:.1f} s")
            self.paused_since = math.inf
        elif now < ends_at and self._told_of != (lease := self._session.lease).confirmed_at and self._is_in_outage(now):
            self._told_of = lease.confirmed_at
            self._say(f"the server is away, and the workers run on meanwhile: {self._session.describe_outage()}")

    def _is_in_outage(self, now: float) -> bool:
        """For so long that this host would otherwise count as dead."""
        session = self._session
        is_long = now >= max(contact_ends_at(session), session.away_since + 1)
        return is_long and not (self._has_given_up or session.ending or session.briefing.server_host)

    def _note_state(self, now: float) -> None:
        session, is_promised = self._session, self._promised_until() > now
        if session.ending is not None:
            self._ended_at = min(self._ended_at, now)
        lead_before, self._clock_lead = self._clock_lead, time.time() - time.monotonic()
        if self._clock_lead - lead_before > _SUSPENDED_SECONDS:
            self._woke_at = now
            session.confirm_lease()
        if now - self._updated_at > FROZEN_SECONDS:
            self._gap = self._updated_at if self._gap is None else self._gap[0], now
            session.confirm_lease()
        elif self._gap is not None and (session.lease.confirmed_at >= self._gap[1] or is_promised):
            self._gap = self._granted = None
        self._updated_at = now
        self._is_confirmed = session.is_server_away and (self._is_confirmed or is_promised)
        if self._is_confirmed or (session.is_server_down and now < contact_ends_at(session)):
            session.briefing.outage_since = session.lease.confirmed_at

    def _promised_until(self) -> float:
        if not self._session.is_server_away:
            return -math.inf
        return min(self._link.held_until(), self.limit_of_promises())

    def _seat_ends_at(self) -> float:
        return self._ended_at + _REJOIN_SHARE * self._session.options.config.job_spec.rejoin_timeout

    def _has_lost_seat(self) -> bool:
        """A server that has lost its state cannot vouch for a seat, unless all members have come back to theirs."""
        briefing = self._session.briefing
        if self._link.is_superseded and self._session.generation_number == self._group.generation:
            return True
        if briefing.reclaimed == self._group.generation and self._session.ending and self.paused_since < math.inf:
            return True
        return briefing.unseated == self._group.generation and (briefing.is_succeeded or self._group.size > 1)

    def _why_kill(self, now: float) -> str | None:
        if self._has_lost_seat():
            return "this host has lost its seat, so others may have their ranks"
        if self._has_given_up:
            return "without the server, this host cannot know whether others have their ranks"
        return "their time to rejoin is up (--rejoin-timeout)" if self._seat_ends_at() <= now else None

    def _why(self) -> str:
        if self._session.lease.confirmed_at < self._woke_at:
            return "the clock has jumped, as after a suspend"
        if self._session.away_since > contact_ends_at(self._session):
            return "this agent was frozen or held up"
        if self._link.held_until() <= time.monotonic():
            return f"{self._session.describe_outage()}, and not all other hosts confirm that they have lost it too"
        return f"{self._session.describe_outage()}, and spares could take the job over"


def _is_worth_sending(seconds: float, seconds_granted: float) -> bool:
    """Each renewal costs a pod's wrapper a process, so a small gain is not."""
    return seconds < seconds_granted or seconds > max(1.25 * seconds_granted, 0)
