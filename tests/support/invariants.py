"""What holds of a whole core between any two steps."""

from rendezvous.core.invariants import check_job
from rendezvous.core.jobs.registry import JOB_BYTES


def check_invariants(core):
    jobs = core.jobs.by_name.values()
    for job in jobs:
        check_job(job)
    assert not core.jobs.context.unsettled, "a job has not settled"
    assert core.used_bytes == sum(JOB_BYTES + job.account.used for job in jobs), "its memory is not its jobs'"
    sessions = {each.id: each for top in jobs for job in top.with_children() for each in job.sessions}
    assert sessions == core.sessions, "its sessions are not those of its jobs"
    connected = {each.connection: each for each in sessions.values() if each.connection is not None}
    by_connection = {number: each.session for number, each in core._manager.connections.items()}
    assert connected == by_connection, "its connections and its sessions disagree"
