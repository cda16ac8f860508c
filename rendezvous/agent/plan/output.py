"""Where the flags send each stream of each worker."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from rendezvous.agent.plan.flags import RunFlags, StreamChoice

STREAM_NAMES = {1: "stdout", 2: "stderr"}

_NONE = StreamChoice(0, {})
_PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"


class Route(NamedTuple):
    to_file: bool
    to_console: bool
    prefix: str  # a template for the start of each line on the console

    def prefix_for(self, role: str, slot: int, rank: int) -> bytes:
        values = {"role_name": role, "local_rank": slot, "rank": rank, "hostname": socket.gethostname()}
        return os.fsencode(Template(self.prefix).safe_substitute(values))


class OutputPlan(NamedTuple):
    log_dir: Path | None
    routes: Mapping[tuple[int, int], Route]  # by slot and descriptor
    filters: Mapping[int, tuple[str, ...]]  # by descriptor: the teed lines to copy to a file of their own


def plan_output(flags: RunFlags, say: Callable[[str], None]) -> OutputPlan:
    tee, redirects, slots = flags.tee or _NONE, flags.redirects or _NONE, range(flags.slots)
    log_dir = flags.log_dir
    if log_dir == Path(os.devnull):
        if flags.tee or flags.redirects:
            say(f"with {flags.sources['log_dir']} {os.devnull} there are no files, so all output stays on the console")
        log_dir, tee, redirects = None, _NONE, _NONE
    tee_prefix = flags.log_line_prefix_template or os.environ.get(_PREFIX_VARIABLE) or "[${role_name}${local_rank}]:"

    def route(slot: int, descriptor: int) -> Route:
        is_teed, is_redirected = tee.has(slot, descriptor), redirects.has(slot, descriptor)
        is_shown = not flags.local_ranks_filter or slot in flags.local_ranks_filter
        prefix = "[${rank}] " if flags.prefix else tee_prefix * is_teed
        return Route(is_teed or is_redirected, is_shown and (is_teed or not is_redirected), prefix)

    filters = {1: flags.duplicate_stdout_filters or (), 2: flags.duplicate_stderr_filters or ()}
    for descriptor, name in STREAM_NAMES.items():
        if filters[descriptor] and not any(tee.has(slot, descriptor) for slot in slots):
            say(f"{flags.sources[f'duplicate_{name}_filters']} copies only teed lines, so add --tee {descriptor}")
    if flags.log_line_prefix_template and (flags.prefix or not flags.tee):
        remedy = "drop --prefix" if flags.prefix else "add --tee 3"
        say(f"{flags.sources['log_line_prefix_template']} has no effect here: {remedy}")
    if flags.local_ranks_filter and flags.local_ranks_filter.isdisjoint(slots):
        say(f"{flags.sources['local_ranks_filter']} names none of the local ranks here, so no output is shown")
    for name, choice in (("tee", tee), ("redirects", redirects)):
        if choice.by_slot and choice.by_slot.keys().isdisjoint(slots):
            say(f"{flags.sources[name]} names none of the local ranks here, so it has no effect")
    routes = {(slot, descriptor): route(slot, descriptor) for slot in slots for descriptor in STREAM_NAMES}
    return OutputPlan(log_dir, routes, filters)
