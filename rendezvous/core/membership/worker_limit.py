"""The limit on a job's workers. Each member says how many it stands for, and their sum sizes loops and stores."""

from __future__ import annotations

from collections.abc import Mapping

from rdzv.protocol.messages import JobSpec
from rendezvous.core.base.limits import Limits
from rendezvous.core.membership.generation import Generation
from rendezvous.core.membership.join_queue import JoinQueue
from rendezvous.core.membership.ranks import order_members


def check_newcomer(limits: Limits, job_spec: JobSpec, slots: int, queue: JoinQueue, running: Generation | None) -> None:
    """A newcomer that would be a spare is checked again by `check_seal`, when it is about to get a seat."""
    members, workers = len(queue.by_name), queue.workers
    if running is not None:
        members, workers = members + running.size, workers + running.world_size
    if members >= job_spec.max_size:
        members = workers = 0
    still_to_come = job_spec.min_size - members - 1 if members < job_spec.min_size else 0
    if (least := workers + slots + still_to_come) > limits.max_job_workers:
        limits.check("max_job_workers", least, "the least number of the job's workers")


def check_seal(limits: Limits, size: int, queue: JoinQueue, last_ranks: Mapping[str, int]) -> None:
    if queue.workers > limits.max_job_workers:
        specs = [candidate.spec for candidate in queue.by_name.values()]
        workers = sum(spec.slots for spec in order_members(specs, size, last_ranks, len(last_ranks)))
        limits.check("max_job_workers", workers, "the number of the job's workers")
