"""Bugs to plant in the real server, to show that the checks can fail.

As a program, this is `rdzv-server` with the bug that its first argument names.
"""

import asyncio
import sys
from unittest.mock import patch

from rdzv.session.route import Route
from rendezvous.core.rounds import Round
from rendezvous.core.sessions import Request
from rendezvous.journal import Journal


def reply_before_commit():
    commit = Journal.commit

    def hasty(self, changes, acknowledges, then):
        asyncio.get_running_loop().call_soon(then)
        commit(self, changes, acknowledges, lambda: None)

    return patch.object(Journal, "commit", hasty)


def no_retry_record():
    return patch.object(Request, "commit", Request.answer)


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
            self.absent.clear()

    return patch.object(Round, "arrive", miscounted)


def no_fresh_lease():
    return patch("rendezvous.core.leases.Leases._grace", lambda self, session: 0.01)


def ever_longer_connects():
    return patch.object(Route, "connect_patience", Route.patience)


if __name__ == "__main__":
    from rendezvous.cli.server import main

    with globals()[sys.argv.pop(1)]():
        main()
