"""Prometheus metrics. No label comes from a client, so the number of series does not grow with the jobs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rdzv.protocol.errors import FailureKind
from rendezvous.core.core import Core
from rendezvous.core.jobs.job import JOB_STATES
from rendezvous.core.sessions.access import Access
from rendezvous.core.sync.round import EXIT, Round
from rendezvous.core.views import status
from rendezvous.web.api import check_opens_all
from rendezvous.web.state import ServerState

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics(Collector):
    def __init__(self, state: Callable[[], ServerState], access: Access) -> None:
        self._state = state
        self._access = access
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def serve(self, request: web.Request) -> web.Response:
        check_opens_all(request, self._access)
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": _CONTENT_TYPE})

    def collect(self) -> Iterator[Metric]:
        state = self._state()
        yield _gauge("active", "Whether this server is the active one.", state.core is not None)
        yield _gauge("standby", "Whether it is ready to take over from another.", state.is_standby)
        yield _counter("dropped_connections", "Connections dropped or refused.", state.dropped_connections)
        if state.core is not None:
            yield _gauge("connections", "Open connections of clients.", state.connections)
            yield from _job_gauges(state.core)
            yield from _term_counters(state.core)


def _job_gauges(core: Core) -> Iterator[Metric]:
    jobs = [job for job in core.jobs.by_name.values() if job.is_known]
    with_workers = [*jobs, *filter(None, (job.workers_job for job in jobs))]
    waits = [wait for job in with_workers for wait in status.open_waits(job)]
    # Hosts that finish early wait in the exit barrier, so its age is left out.
    barrier_ages = (core.now - wait.opened_at for wait in waits if not (isinstance(wait, Round) and wait.key == EXIT))
    join_ages = (core.now - since for since in map(status.joining_since, with_workers) if since is not None)
    states = GaugeMetricFamily("rdzv_jobs", "Jobs, by state.", labels=["state"])
    yield _labelled(states, JOB_STATES, Counter(status.state_of(job)[0] for job in jobs))
    yield _gauge("members", "Members with a seat.", sum(len(job.membership.seats.by_name) for job in jobs))
    yield _gauge("spares", "Members that wait beside a live generation.", sum(map(status.spares_of, jobs)))
    yield _gauge("sessions", "Sessions, connected or not.", len(core.sessions))
    yield _gauge("open_barriers", "Barriers and collectives that wait for someone.", len(waits))
    yield _gauge(
        "longest_barrier_wait_seconds", "Age of the oldest, exit barriers aside.", max(barrier_ages, default=0)
    )
    yield _gauge("longest_join_wait_seconds", "Longest wait for a generation to seal.", max(join_ages, default=0))
    watches = [job.watch for job in jobs if job.watch is not None]
    hang_ages = [core.access.unix_time() - hang.since for watch in watches if (hang := watch.hang)]
    yield _gauge("hung_jobs", "Jobs that have been hung or stalled for --hang-warning.", len(hang_ages))
    yield _gauge("longest_hang_seconds", "Time since the last move in the oldest of those.", max(hang_ages, default=0))
    yield _gauge(
        "slow_jobs", "Jobs with a rank that others keep waiting for.", sum(bool(w.stragglers()) for w in watches)
    )
    hosts = GaugeMetricFamily("rdzv_hosts", "Hosts that are held back from a seat, by standing.", labels=["state"])
    held_back = Counter(state for job in jobs for state, _ in status.marks(job))
    yield _labelled(hosts, ("benched", "cordoned", "unfit"), held_back)
    yield _gauge("record_bytes", "Memory that counts against --max-record-bytes.", core.jobs.records.used_bytes)
    yield _gauge("held_bytes", "Memory that counts against --max-total-bytes.", core.used_bytes)
    yield _gauge("held_bytes_limit", "--max-total-bytes.", core.limits.max_total_bytes)


def _term_counters(core: Core) -> Iterator[Metric]:
    counters = core.counters
    yield _counter("generations_sealed", "Generations that were sealed.", counters.generations_sealed)
    failed = CounterMetricFamily("rdzv_generations_failed", "Generations that ended early, by cause.", labels=["kind"])
    yield _labelled(failed, get_args(FailureKind), counters.generations_failed)
    yield _counter("hangs", "Hangs that were reported.", counters.hangs)
    yield _counter("hosts_benched", "Hosts that were benched.", counters.hosts_benched)
    closed = CounterMetricFamily("rdzv_jobs_closed", "Jobs that were closed, by outcome.", labels=["outcome"])
    yield _labelled(closed, ("finished", "failed"), counters.jobs_closed)
    yield _counter("stalled_seconds", "Time for which the server was paused or held up.", counters.stalled_seconds)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rdzv_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"rdzv_{name}", meaning, value)


def _labelled(
    family: GaugeMetricFamily | CounterMetricFamily, labels: Iterable[str], counts: Mapping[str, int]
) -> Metric:
    for label in labels:
        family.add_metric([label], counts[label])
    return family
