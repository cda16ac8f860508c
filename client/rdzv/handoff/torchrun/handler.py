"""torchrun's rendezvous handler: one member for one agent."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch.distributed.elastic.rendezvous import api

import rdzv
from rdzv.agents.growth import GrowthRule, growth_reason
from rdzv.handoff.torch.store import as_timedelta, prefer_batched_reads
from rdzv.handoff.torchrun.agent_store import AgentStore
from rdzv.handoff.torchrun.config import log, read_config
from rdzv.handoff.torchrun.exit_barrier import pass_exit_barrier
from rdzv.handoff.torchrun.hang_monitor import HangMonitor
from rdzv.handoff.torchrun.relay_thread import RelayThread
from rdzv.handoff.torchrun.server_thread import ServerThread
from rdzv.protocol.reports import PEER_LOSS, PEER_LOSS_DELAY_SECONDS, TIMED_OUT

_TORCH_ERRORS: dict[type[rdzv.Error], type[Exception]] = {
    rdzv.Timeout: api.RendezvousTimeoutError,
    rdzv.JobClosed: api.RendezvousClosedError,
    rdzv.OtherLaunch: api.RendezvousClosedError,
    rdzv.Unavailable: api.RendezvousConnectionError,
    rdzv.StateLost: api.RendezvousStateError,
}


class Handler(api.RendezvousHandler):
    _growth: GrowthRule  # of the current generation

    def __init__(self, parameters: api.RendezvousParameters) -> None:
        self._config = read_config(parameters)
        self._job = self._config.join.session.job
        self._group: rdzv.Group | None = None
        self._relay: RelayThread | None = None
        self._monitor: HangMonitor | None = None
        self._hangs = 0
        self._server: ServerThread | None = None
        self._failure: rdzv.Error | None = None  # why the current generation has ended
        self._workers_running = False
        self._closed = False
        self._exit_barrier_error: rdzv.Error | None = None

    def get_backend(self) -> str:
        return "rdzv"

    def get_run_id(self) -> str:
        return self._job

    @property
    def use_agent_store(self) -> bool:
        return self._config.relay

    def next_rendezvous(self) -> api.RendezvousInfo:
        self._workers_running = False
        self._stop_relay()
        with self._as_torch_errors():
            group = self._group = self._next_group()
        self._monitor = HangMonitor(group, self._config.hang_times, self._config.with_probe, _say)
        self._failure, self._growth = None, GrowthRule(self._config.join.config.job_spec, group.size)
        group.on_failure(lambda error: self._on_failure(group, error))

        store = AgentStore(group, self._pass_exit_barrier)
        store.set_timeout(as_timedelta(self._config.read_timeout))
        master = (group.master_addr, group.master_port)
        if self._config.relay:
            self._relay = RelayThread(group, _say)
            master = self._relay.address
        self._set_workers_variables(group)
        self._workers_running = True
        return api.RendezvousInfo(store, group.rank, group.size, api.RendezvousStoreInfo(*master))

    def num_nodes_waiting(self) -> int:
        """Above 0 makes the agent restart its workers without spending a restart. It costs no round trip.

        It is above 0 only once the generation has ended. Otherwise peers would report our workers' end as a failure.
        """
        group = self._group
        if group is None:
            return 0
        with self._as_torch_errors():
            if isinstance(self._failure, rdzv.GroupFailed):
                return 1
            if self._failure is not None:
                raise self._failure
            newcomers = group.waiting
            if self._growth.seconds_left(newcomers, time.monotonic()):
                return 0
            group.abort(growth_reason(newcomers), kind="resize")
        return newcomers

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._close_as_failed("its agent closed the rendezvous")

    def shutdown(self) -> bool:
        """torchrun passes no outcome. If the workers have not reached the exit barrier, it has given up on them."""
        if sys._getframe(1).f_globals.get("__name__", "").endswith(".local_elastic_agent"):
            return True  # An older PyTorch calls early, even on a signal. torchrun calls again when it means it.
        if self._workers_running:
            self._close_as_failed(_describe_giving_up(sys.exc_info()[1]) + self._describe_timeout())
        self._stop_relay()
        self._stop_monitor()
        if self._group is not None:
            self._group.leave()
        server, self._server = self._server, None
        if server is not None:
            server.stop(self._config.finish_timeout)
        error, self._exit_barrier_error = self._exit_barrier_error, None
        if error is not None and sys.exc_info()[1] is None:  # torchrun logged it, and would now exit with 0
            is_unknown = isinstance(error, (rdzv.Unavailable, rdzv.StateLost))
            outcome = "the job's outcome is unknown" if is_unknown else "the job did not"
            raise api.RendezvousError(f"the workers here succeeded, but {outcome}: {error}")
        return True

    def _next_group(self) -> rdzv.Group:
        if self._group is None:
            self._forget_outer_launch()
            if self._config.serves and self._server is None:
                self._server = ServerThread(self._config.join, self._config.is_host, _say)
            address = self._config.join.address or (self._server.own_address if self._server else None)
            return rdzv.join(**replace(self._config.join, address=address).arguments(), on_wait=_say)
        if self._failure is None:
            self._report_failure(self._group)
        else:
            self._spend_restart_on_hang(self._failure)
        self._stop_monitor()
        return self._group.rejoin()

    def _report_failure(self, group: rdzv.Group) -> None:
        """A worker that only lost a peer must not get its host benched, so the peer's agent gets the time to report."""
        reason = f"a worker failed, as torchrun's log on that host tells{self._describe_timeout()}"
        if group.size > 1 and (error := self._monitor and self._monitor.error_like(PEER_LOSS)):
            reason += f"; one which seems to have lost a peer ended with {error}"
            has_ended = threading.Event()
            group.on_failure(lambda _: has_ended.set())
            has_ended.wait(PEER_LOSS_DELAY_SECONDS)
        group.abort(reason, kind="raised")

    def _describe_timeout(self) -> str:
        """The server then looks for the rank that the worker waited for."""
        error = self._monitor and self._monitor.error_like(TIMED_OUT)
        return f"; one which timed out waiting for others ended with {error}" if error else ""

    def _spend_restart_on_hang(self, failure: rdzv.Error) -> None:
        """torchrun counts only its own workers' failures, so a job that always hangs would restart for ever."""
        if isinstance(failure, rdzv.GroupFailed) and failure.kind == "hung" and self._monitor is not None:
            self._hangs += 1
            if (allowed := self._monitor.max_restarts) is not None and self._hangs > allowed:
                self._close_as_failed(f"it hung, with no restarts left ({allowed} allowed): {failure.reason}")

    def _forget_outer_launch(self) -> None:
        """Under an outer agent, neither this agent nor a bare join in its workers must enter the outer job."""
        if os.environ.pop("RDZV_GENERATION", "").strip() and os.environ.get("RDZV_JOB", "").strip() != self._job:
            os.environ.pop("RDZV_JOB", None)

    def _on_failure(self, group: rdzv.Group, error: rdzv.Error) -> None:
        if self._group is group:
            self._failure = error
        _say(str(error))

    def _pass_exit_barrier(self) -> None:
        assert self._group is not None
        self._workers_running = False
        try:  # The relay stays until shutdown, since the workers' last writes may still be on their way.
            pass_exit_barrier(self._group, self._config.finish_timeout, _say)
        except rdzv.Error as error:
            self._exit_barrier_error = error
            raise
        self._closed = True

    def _close_as_failed(self, reason: str) -> None:
        self._workers_running, self._closed = False, True
        if self._group is not None:
            with suppress(rdzv.Error):
                self._group.abort(reason, final=True, kind="raised", timeout=self._config.close_timeout)

    def _stop_monitor(self) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor is not None:
            monitor.stop()

    def _stop_relay(self) -> None:
        relay, self._relay = self._relay, None
        if relay is not None:
            relay.stop()

    def _set_workers_variables(self, group: rdzv.Group) -> None:
        """torchrun has no other way for a handler to reach the workers."""
        prefer_batched_reads()
        if os.environ.get("RDZV_JOB", "").strip() == group.job:  # A bare join would otherwise enter the agents' group.
            os.environ["RDZV_GENERATION"] = str(group.generation)

    @contextmanager
    def _as_torch_errors(self) -> Iterator[None]:
        try:
            yield
        except rdzv.Error as error:
            self._workers_running = False
            if isinstance(error, rdzv.JobClosed):
                self._closed = True
                if not error.failed:  # torchrun's own exception for spares would end in a crash and exit code 1.
                    _say("; ".join(filter(None, ["the job has finished without this host", error.reason])))
                    raise SystemExit(0) from None
            raise _TORCH_ERRORS.get(type(error), api.RendezvousError)(str(error)) from None


def _say(text: str) -> None:
    log.warning("rdzv: %s", text)


def _describe_giving_up(exception: BaseException | None) -> str:
    failures = getattr(exception, "failures", None)
    if not failures:
        return f"its agent ended with {type(exception).__name__}: {exception}" if exception else "its agent ended"
    rank, failure = min(failures.items(), key=lambda item: item[1].timestamp)
    return f"rank {rank} (pid {failure.pid}) ended with code {failure.exitcode}, and torchrun had no restart left"
