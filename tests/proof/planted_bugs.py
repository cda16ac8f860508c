"""Bugs to plant in the real server, to show that the checks can fail.

As a program, this is `rdzv-server` with the bug that its first argument names.
"""

import asyncio
import sys
from unittest.mock import patch

from rdzv.session.reconnect import ReconnectPolicy
from rendezvous.core.persistence.generations import RoundWriter
from rendezvous.core.persistence.jobs import JobWriter
from rendezvous.core.sessions.session import LaneRequest
from rendezvous.core.sync.round import Round
from rendezvous.journal import Journal


def reply_before_commit():
    commit = Journal.commit

    def hasty(self, changes, acknowledges, then):
        # A welcome waits as it should. Else clients would get `StateLost`, and no check would see a lost write.
        if any(path[-2:-1] == ("session",) for path, _ in changes):
            commit(self, changes, acknowledges, then)
        else:
            asyncio.get_running_loop().call_soon(then)
            commit(self, changes, acknowledges, lambda: None)

    return patch.object(Journal, "commit", hasty)


def no_retry_record():
    return patch.object(LaneRequest, "commit", LaneRequest.answer)


def no_fence_on_reads():
    commit = Journal.commit
    return patch.object(Journal, "commit", lambda self, changes, _, then: commit(self, changes, False, then))


def no_fence_in_etcd():
    """The trap of etcd's gateway: a field that it does not know is ignored."""
    from rendezvous.journal.etcd_gateway import Gateway

    ask = Gateway.ask

    def misspelt(self, method, request, patience):
        is_fence = len(request.get("compare", ())) == 1
        return ask(self, method, {"compares": 0, "success": request["success"]} if is_fence else request, patience)

    return patch.object(Gateway, "ask", misspelt)


def barrier_opens_one_early():
    arrive = Round.arrive

    def miscounted(self, rank, request, parts=()):
        arrive(self, rank, request, parts)
        if self.key.kind == "barrier" and len(self.absent) == 1 < self.size - 1:
            self.absent.discard(next(iter(self.absent)))

    return patch.object(Round, "arrive", miscounted)


def reply_kept_for_a_departed_member():
    return patch("rendezvous.core.persistence.generations._forget_lanes_of_departed", lambda job, generation: None)


def size_outlives_a_restart():
    return patch.object(JobWriter, "repair", lambda self, node: self.sessions.drop_orphans(node))


def arrival_is_not_stored():
    return patch.object(RoundWriter, "arrived", lambda *_: None)


def no_fresh_lease():
    return patch("rendezvous.core.sessions.leases.Leases._grace", lambda self, session: 0.01)


def ever_longer_connects():
    return patch.object(ReconnectPolicy, "connect_timeout", ReconnectPolicy.look_up_timeout)


def lowest_step_is_agreed():
    return patch("rendezvous.core.jobs.planned_stop.max", min, create=True)


def planned_stop_is_never_taken():
    return patch("rendezvous.core.jobs.planned_stop.PlannedStop.is_taken", False)


def nobody_is_benched():
    return patch("rendezvous.core.membership.standing.Standing.note_failure", lambda *_: None)


def cordon_is_not_stored():
    return patch("rendezvous.core.persistence.restarts.StandingWriter.marked", lambda *_: None)


if __name__ == "__main__":
    from rendezvous.cli.server import main

    with globals()[sys.argv.pop(1)]():
        main()
