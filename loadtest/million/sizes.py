"""The benchmark: the largest job that a server allows, beside one of 4000 hosts."""

from __future__ import annotations

from functools import partial
from statistics import median

from loadtest.figures import Figures, at_most, spread, table
from loadtest.million.runs import in_memory, over_sockets, run
from loadtest.side_by_side.contenders import in_turn
from loadtest.side_by_side.driver import most_hosts
from rendezvous.core.base.limits import Limits

_GROWTH_TARGET = 1.25
_KEEP_MEMORY = ("Start", "Start with `--state-dir`", "Restore")  # The other phases leave too little to compare.


def benchmark(runs: int, base: int = 4000, largest: int = Limits().max_job_members) -> Figures:
    testbeds = {"over sockets": (over_sockets, min(largest, most_hosts())), "in memory": (in_memory, largest)}
    cases = {
        (where, hosts): partial(run, testbed, hosts)
        for where, (testbed, large) in testbeds.items()
        for hosts in (base, large)
    }
    samples = in_turn(cases, runs)
    rows = []
    verdicts: dict[str, bool] = {}
    for where, (_, large) in testbeds.items():
        for phase in samples[where, base][0]:
            (cpu_before, memory_before, _), (cpu, memory, seconds) = (
                zip(*(each[phase] for each in samples[where, hosts]), strict=True) for hosts in (base, large)
            )
            subject = f"{phase} of {large:,}, {where}"
            growth = median(cpu) / median(cpu_before)
            cells = [subject, f"{median(cpu_before):.0f}", spread(cpu, 0), f"{growth:.2f}", "", ""]
            verdicts |= at_most(f"{subject}: a member's CPU time over that at {base}", growth, _GROWTH_TARGET)
            if phase in _KEEP_MEMORY:
                growth = median(memory) / median(memory_before)
                cells[-2:] = f"{median(memory):.1f}", f"{growth:.2f}"
                verdicts |= at_most(f"{subject}: a member's memory over that at {base}", growth, _GROWTH_TARGET)
            rows.append((*cells, spread(seconds, 2)))
    titles = "Phase", f"CPU at {base}, µs a member", "CPU", "Ratio", "kB a member", "Ratio", "Seconds"
    return table(titles, rows), verdicts
