"""Scenarios for locust. Each user is one host, on the real blocking client.

    locust -f loadtest/locustfile.py --headless --host HOST:29400 -u 500 -r 500 -t 5m SteadyBarriers

A run ends when every user has done its `--rounds`. docs/testing.md has more.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import gevent
from locust import User, events
from locust.runners import WorkerRunner

import rdzv

T = TypeVar("T")

_SMALL_JOB_SIZE = 4
_VALUE = bytes(100)


class WrongAnswer(Exception):
    pass


def _add_options(parser: Any) -> None:
    parser.add_argument("--rounds", type=int, default=10, help="How often each host goes through the scenario.")
    parser.add_argument("--call-timeout", type=float, default=120, help="Seconds for each call.")
    parser.add_argument("--job", default=f"locust-{os.urandom(4).hex()}", help="The start of the jobs' names.")
    parser.add_argument("--job-size", type=int, default=0, help="Hosts in the job. By default, all users.")


def _prepare(environment: Any, **_: object) -> None:
    """Runs on locust's master, which sends its options to the workers with each spawn message."""
    if isinstance(environment.runner, WorkerRunner):
        return
    options = environment.parsed_options
    options.job_size = options.job_size or options.num_users or 1
    if options.headless:
        gevent.spawn(_quit_when_all_are_done, environment.runner, options)


def _quit_when_all_are_done(runner: Any, options: Any) -> None:
    while runner.stats.get("done", "host").num_requests < (options.num_users or 1):
        time.sleep(0.1)
    runner.quit()


events.init_command_line_parser.add_listener(_add_options)
events.init.add_listener(_prepare)


class Host(User):  # type: ignore[misc]
    abstract = True
    host = os.environ.get("RDZV_ENDPOINT", "127.0.0.1:29400")

    def play(self) -> None:
        raise NotImplementedError

    def _play_once(self) -> None:
        self.options = self.environment.parsed_options
        with self.environment.events.request.measure("host", "done"):  # this counts an exception, and swallows it
            self.play()
        gevent.sleep(float("inf"))  # a user that ended would be replaced

    tasks: ClassVar = [_play_once]

    def timed(self, name: str, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        began = time.perf_counter()
        result = call(*arguments, **options)
        milliseconds = 1000 * (time.perf_counter() - began)
        self.environment.events.request.fire(
            request_type="rdzv", name=name, response_time=milliseconds, response_length=0
        )
        return result

    def join(self, suffix: object, size: int | None = None) -> rdzv.Group:
        options = self.options
        job, size = f"{options.job}-{suffix}", size or options.job_size
        return self.timed("join", rdzv.join, job, size=size, endpoint=self.host, timeout=options.call_timeout)

    def store(self) -> rdzv.Store:
        return rdzv.Store(self.options.job, endpoint=self.host, timeout=self.options.call_timeout)


class StartUpStorm(Host):
    """All hosts connect, get their ranks and pass the exit barrier."""

    def play(self) -> None:
        for number in range(self.options.rounds):
            with self.join(number) as group:
                self.timed("close", group.close)


class SteadyBarriers(Host):
    def play(self) -> None:
        with self.join("barriers") as group:
            for _ in range(self.options.rounds):
                self.timed("barrier", group.barrier)


class StoreTraffic(Host):
    def play(self) -> None:
        with self.store() as store:
            key, last_sum = f"host-{store.add('hosts')}", 0
            for _ in range(self.options.rounds):
                self.timed("set", store.set, key, _VALUE)
                value, total = self.timed("get", store.get, key), self.timed("add", store.add, "count")
                if value != _VALUE or total <= last_sum:
                    raise WrongAnswer("the store lost a write")
                last_sum = total
            store.delete(key)


class ManySmallJobs(Host):
    def play(self) -> None:
        with self.store() as store:
            job = (store.add("hosts") - 1) // _SMALL_JOB_SIZE
        size = min(_SMALL_JOB_SIZE, self.options.job_size - job * _SMALL_JOB_SIZE)
        for number in range(self.options.rounds):
            with self.join(f"{job}-{number}", size) as group:
                if self.timed("all_gather", group.all_gather, group.rank) != list(range(size)):
                    raise WrongAnswer("all_gather mixed up the ranks")


class Churn(Host):
    """In each round one host is killed, and comes back as a newcomer."""

    def play(self) -> None:
        group = self.join("churn")
        for number in range(self.options.rounds):
            group.barrier()
            victim, rank = number % group.size, group.rank
            if rank == victim:
                _kill(group)
                group = self.join("churn")
            else:
                group = self.timed("recovery", _survive, group, victim)
            if group.rank != rank:
                raise WrongAnswer(f"rank {rank} became {group.rank}")
        group.close()


def _kill(group: rdzv.Group) -> None:
    """Close the connection without sending `bye`, which is how the server sees a killed process."""
    link = group._link  # noqa: SLF001 (No program should be able to do this, so the client has no name for it.)
    link._post(link.session.detach)  # noqa: SLF001


def _survive(group: rdzv.Group, victim: int) -> rdzv.Group:
    try:
        group.barrier()
    except rdzv.GroupFailed as failure:
        if (failure.rank, failure.kind) == (victim, "died"):
            return group.rejoin()
        raise
    raise WrongAnswer("a barrier opened without the host that was killed")
