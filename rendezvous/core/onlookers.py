"""Requests for a job's member list from sessions that are no members, which wait until there is one."""

from __future__ import annotations

from rdzv.protocol.framing import Reply
from rendezvous.core.generation import Generation
from rendezvous.core.sessions import Request, Wait


class Onlookers(Wait):
    def __init__(self, job_title: str) -> None:
        self._job_title = job_title
        self._requests: dict[Request, None] = {}

    def __bool__(self) -> bool:
        return bool(self._requests)

    def list_members(self, request: Request, generation: Generation | None) -> None:
        if generation is not None and generation.live:
            generation.list_members(request)
        else:
            self._requests[request], request.wait = None, self

    def sealed(self, generation: Generation) -> None:
        requests, self._requests = self._requests, {}
        for request in requests:
            generation.list_members(request)

    def job_closed(self, outcome: Reply) -> None:
        requests, self._requests = self._requests, {}
        for request in requests:
            request.commit(outcome)  # kept, or a retry would wait for the next job of this name

    def withdraw(self, request: Request) -> None:
        del self._requests[request]

    def describe(self) -> str:
        return f"for {self._job_title} to have a live generation"
