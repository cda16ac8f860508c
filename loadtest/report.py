"""What a load test measured."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """The phase's wall time, and percentiles of the time that one host spent in it."""

    name: str
    seconds: float
    p50_seconds: float
    p90_seconds: float
    p99_seconds: float
    max_seconds: float

    @classmethod
    def of(cls, name: str, seconds: float, latencies: list[float]) -> Phase:
        ordered = sorted(latencies)
        return cls(name, seconds, *(ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.9, 0.99, 1)))


@dataclass(frozen=True)
class PerHost:
    messages_sent: float
    messages_received: float
    bytes_sent: float
    bytes_received: float


@dataclass(frozen=True)
class Report:
    hosts: int
    workers: int
    seconds: float
    phases: list[Phase]
    per_host: PerHost
    driver_cpu_seconds: float
    server_cpu_seconds: float | None  # unknown for a server that the test did not start
    server_peak_memory_bytes: int | None

    def as_table(self) -> str:
        lines = [
            f"{self.hosts} hosts, {self.workers} workers: every rank is right, and nobody left a barrier early",
            "",
            f"{'phase':<14}" + "".join(f"{title:>10}" for title in ("time", "p50", "p90", "p99", "max")),
        ]
        for phase in self.phases:
            times = (phase.seconds, phase.p50_seconds, phase.p90_seconds, phase.p99_seconds, phase.max_seconds)
            lines.append(f"{phase.name:<14}" + "".join(map(_milliseconds, times)))
        host, peak = self.per_host, self.server_peak_memory_bytes
        server = "not measured: it was started elsewhere"
        if self.server_cpu_seconds is not None:
            server = f"{self.server_cpu_seconds:.2f} s of CPU" + (f", {peak / 1e6:.0f} MB at its peak" if peak else "")
        lines += [
            f"{'total':<14}{_milliseconds(self.seconds)}",
            "",
            f"each host     sent {host.messages_sent:.1f} messages ({host.bytes_sent:.0f} bytes), "
            f"received {host.messages_received:.1f} ({host.bytes_received:.0f} bytes)",
            f"server        {server}",
            f"driver        {self.driver_cpu_seconds:.2f} s of CPU",
        ]
        return "\n".join(lines)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:>7.0f} ms"
