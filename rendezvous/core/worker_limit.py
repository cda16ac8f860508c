"""The limit on a job's workers. A member says how many it stands for, and loops and stores go by their sum."""

from __future__ import annotations

from collections.abc import Mapping

from rdzv.protocol.messages import JobSpec
from rendezvous.core.generation import Generation
from rendezvous.core.limits import Limits
from rendezvous.core.lobby import Lobby
from rendezvous.core.ranks import order_members


def check_newcomer(limits: Limits, terms: JobSpec, slots: int, lobby: Lobby, running: Generation | None) -> None:
    """One that would be a spare is checked when it is about to get a seat."""
    members, workers = len(lobby.candidates), lobby.workers
    if running is not None:
        members, workers = members + len(running.members), workers + running.world_size
    if members >= terms.max_size:
        members = workers = 0
    still_to_come = max(terms.min_size - members - 1, 0)
    if (least := workers + slots + still_to_come) > limits.max_job_workers:
        limits.check("max_job_workers", least, "the least number of the job's workers")


def check_seal(limits: Limits, size: int, lobby: Lobby, last_ranks: Mapping[str, int]) -> None:
    if lobby.workers > limits.max_job_workers:
        profiles = [candidate.profile for candidate in lobby.candidates.values()]
        workers = sum(profile.slots for profile in order_members(profiles, size, last_ranks, len(last_ranks)))
        limits.check("max_job_workers", workers, "the number of the job's workers")
