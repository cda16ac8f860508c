"""torchrun's rendezvous handler: one member for one agent."""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.elastic.rendezvous import api

import rdzv
from rdzv.handoff.torch.store import as_timedelta, prefer_batched_reads
from rendezvous.agent.peers.neighbourhood import FirstHostLost
from rendezvous.agent.torchrun.agent_store import AgentStore
from rendezvous.agent.torchrun.config import read_config, say
from rendezvous.agent.torchrun.host import Host
from rendezvous.loop_thread import LoopThread

_TORCH_ERRORS: dict[type[rdzv.Error], type[Exception]] = {
    rdzv.Timeout: api.RendezvousTimeoutError,
    rdzv.JobClosed: api.RendezvousClosedError,
    rdzv.OtherLaunch: api.RendezvousClosedError,
    rdzv.Unavailable: api.RendezvousConnectionError,
    rdzv.StateLost: api.RendezvousStateError,
}


class Handler(api.RendezvousHandler):
    """torchrun's calls block, so the host runs on a thread of its own, from the first rendezvous until the shutdown."""

    def __init__(self, parameters: api.RendezvousParameters) -> None:
        self._config = read_config(parameters)
        self._job = self._config.join.job
        self._host = Host(self._config)
        self._loop: LoopThread | None = None
        self._workers_running = self._have_workers_succeeded = self._closed = False
        self._exit_barrier_error: rdzv.Error | None = None

    def get_backend(self) -> str:
        return "rdzv"

    def get_run_id(self) -> str:
        return self._job

    @property
    def use_agent_store(self) -> bool:
        return self._config.store != "rank0"

    def next_rendezvous(self) -> api.RendezvousInfo:
        self._workers_running = False
        with self._as_torch_errors():
            if self._loop is None:
                self._forget_outer_launch()
                self._loop = LoopThread(asyncio.new_event_loop(), "rdzv-torchrun")
                self._loop.run(self._host.open())
                atexit.register(self._leave_if_signalled)
            master = self._loop.run(self._host.join())
        group = self._host.session.group
        store = AgentStore(group, self._loop, self._pass_exit_barrier)
        store.set_timeout(as_timedelta(self._config.read_timeout))
        prefer_batched_reads()
        if os.environ.get("RDZV_JOB", "").strip() == group.job:  # A bare join would otherwise enter the agents' group.
            os.environ["RDZV_GENERATION"] = str(group.generation)
        self._workers_running = True
        return api.RendezvousInfo(store, group.rank, group.size, api.RendezvousStoreInfo(*master))

    def num_nodes_waiting(self) -> int:
        """Above 0 makes the agent restart its workers, and leave the count of restarts to the server.

        It is above 0 only once the generation has ended. Otherwise peers would report our workers' end as a failure.
        """
        ending = (self._host.session.ending or self._host.trouble) if self._workers_running else None
        with self._as_torch_errors():
            if ending is not None and not isinstance(ending, rdzv.GroupFailed | FirstHostLost):
                raise ending
        return int(ending is not None)

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._close_as_failed("its agent closed the rendezvous")

    def shutdown(self) -> bool:
        """torchrun passes no outcome. If the workers have not reached the exit barrier, it has given up on them."""
        if sys._getframe(1).f_globals.get("__name__", "").endswith(".local_elastic_agent"):
            return True  # An older PyTorch calls early, even on a signal. torchrun calls again when it means it.
        if self._workers_running:
            self._close_as_failed(_describe_giving_up(sys.exc_info()[1]))
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.run(self._host.close())
            loop.close()
        error, self._exit_barrier_error = self._exit_barrier_error, None
        if error is not None and sys.exc_info()[1] is None:  # torchrun logged it, and would now exit with 0
            is_unknown = isinstance(error, (rdzv.Unavailable, rdzv.StateLost))
            opening = "" if is_unknown else "the workers here succeeded, but the job did not: "
            raise api.RendezvousError(f"{opening}{error}")
        return True

    def _leave_if_signalled(self) -> None:
        """After a signal, torchrun exits with an exception and calls no `shutdown`. That is no failure of the job."""
        if self._loop is not None and type(getattr(sys, "last_value", None)).__name__ == "SignalException":
            self._loop.run(self._host.leave_after_signal(self._have_workers_succeeded))

    def _forget_outer_launch(self) -> None:
        """Under an outer agent, neither this agent nor a bare join in its workers must enter the outer job."""
        if os.environ.pop("RDZV_GENERATION", "").strip() and os.environ.get("RDZV_JOB", "").strip() != self._job:
            os.environ.pop("RDZV_JOB", None)

    def _pass_exit_barrier(self) -> None:
        assert self._loop is not None
        self._workers_running, self._have_workers_succeeded, seconds = False, True, self._config.finish_timeout
        try:
            self._loop.run(self._host.finish(seconds))
        except rdzv.Error as error:
            self._exit_barrier_error = error
            raise
        self._closed = True

    def _close_as_failed(self, reason: str) -> None:
        self._workers_running, self._closed = False, True
        if self._loop is not None and self._host.session.has_joined:
            self._loop.run(self._host.report(reason, final=True))

    @contextmanager
    def _as_torch_errors(self) -> Iterator[None]:
        try:
            yield
        except rdzv.Error as error:
            self._workers_running = False
            if isinstance(error, rdzv.JobClosed):
                self._closed = True
                if not error.failed:  # torchrun's own exception for spares would end in a crash and exit code 1.
                    say("; ".join(filter(None, ["the job has finished without this host", error.reason])))
                    raise SystemExit(0) from None
            raise _TORCH_ERRORS.get(type(error), api.RendezvousError)(str(error)) from None


def _describe_giving_up(exception: BaseException | None) -> str:
    failures = getattr(exception, "failures", None)
    if not failures:
        return f"its agent ended with {type(exception).__name__}: {exception}" if exception else "its agent ended"
    rank, failure = min(failures.items(), key=lambda item: item[1].timestamp)
    return f"rank {rank} (pid {failure.pid}) ended with code {failure.exitcode}, and torchrun had no restart left"
