import os

import pytest

from rdzv.protocol.tokens import job_token
from rendezvous.core.sessions.access import session_id
from tests.support.world import World

SECRET = "the server's secret"


@pytest.fixture
def world():
    return World(SECRET)


def refusal(peer):
    (error,) = peer.told("refused")
    return f"{error[0]}: {error[1]}"


def test_a_jobs_token_opens_that_job_and_its_workers_and_no_other(world):
    token = job_token(SECRET, "job")
    agent = world.peer(token=token)
    assert agent.join("agent", 1).result
    assert world.peer(token=token, workers_of=1).told("welcome")
    for job, wrong in [("other", token), ("job ", token), ("job", job_token("another secret", "job"))]:
        assert refusal(world.peer(job, token=wrong)).startswith(f"AuthError: a client of job {job!r} has another token")
    assert list(world.core.jobs.by_name) == ["job"]
    assert world.peer("other", token=SECRET).told("welcome")


def test_no_part_of_a_token_can_be_changed(world):
    token = job_token(SECRET, "1.job", 100)
    assert world.peer("1.job", token=token).told("welcome")
    forgeries = [token[:at] + chr(ord(token[at]) ^ 1) + token[at + 1 :] for at in range(len(token))]
    for forged in [*forgeries, token[:-1], token.replace(".100.", ".0."), token.replace(".100.", ".0100."), "é" * 70]:
        assert refusal(world.peer("1.job", token=forged)).startswith("AuthError")


def test_an_expiry_stops_new_sessions_but_not_a_running_job(world):
    token = job_token(SECRET, "job", 100)
    member = world.peer(token=token)
    member.join("member", 1)
    world.advance(130)
    assert "expired 30 s ago" in refusal(world.peer(token=token))
    world.restart()
    assert member.barrier().result is None


def test_a_session_cannot_be_resumed_with_what_the_journal_holds(world):
    member = world.peer(token=SECRET)
    member.session = os.urandom(16)
    member.attempt = 0
    member.connect().join("member", 1)
    stored = repr(world.rows)
    assert repr(session_id(member.session)) in stored
    assert repr(member.session) not in stored
    assert SECRET not in stored

    for job, session, told in [
        ("job", session_id(member.session), "StateLost"),
        ("other", member.session, "AuthError"),
    ]:
        stranger = world.peer(job, token=job_token(SECRET, job))
        stranger.session, stranger.attempt = session, 5
        assert refusal(stranger.connect()).startswith(told)
    assert member.barrier().result is None


def test_one_job_cannot_take_all_sessions():
    world = World(max_job_sessions=2)
    world.group(1)
    world.peer(workers_of=1)
    assert refusal(world.peer()).endswith("of job 'job' is 3, past the server's limit of 2 (--max-job-sessions)")
    assert world.peer("other").told("welcome")
