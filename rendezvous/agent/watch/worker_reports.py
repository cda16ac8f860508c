"""Turns the probes' looks, and what the agent knows of each worker's process, into the report for the server."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import psutil

from rdzv.protocol.errors import InvalidRequest
from rdzv.protocol.reports import (
    NOTE_LENGTH_MAX,
    STACK_LENGTH_MAX,
    HostReport,
    Stack,
    WorkerReport,
    WorkerState,
    WorkerWait,
    decode_report,
)
from rendezvous.agent import process_tree
from rendezvous.agent.watch.last_words import lines_of
from rendezvous.agent.watch.probe.process import STOPPED_STATES, Look, ProbedProcess
from rendezvous.frames import count_frames, format_frame, innermost_own, is_users

_STACKS_BYTES_MAX, _STACK_BYTES_MIN = 64 * 1024, 1024
_OUTPUT_LENGTH_MAX = 200
_LAUNCHER = re.compile(r"/torch/distributed/elastic/agent/")
_CHILD_START = re.compile(r"/multiprocessing/process\.py:\d+ in run$")
_LOADER_LOOP, _LOADER_WAIT = "/torch/utils/data/_utils/worker.py:", "/torch/utils/data/dataloader.py:"
_IDLE = re.compile(r"/(threading|selectors|queue|asyncio/runners|uvloop/__init__|multiprocessing/connection)\.py:")
_SPAWNED_RANK = re.compile(r"/torch/multiprocessing/spawn\.py:\d+ in _wrap$")
_THREAD_WAIT = re.compile(r"/threading\.py:")
_EVENT_LOOP = re.compile(r"/(asyncio|uvloop)/")

Looks = Mapping[ProbedProcess, Look]


class WorkerProcess(NamedTuple):
    """What an agent that has started the worker itself knows of it."""

    pid: int | None
    code: int | None
    output: bytes  # the end of the stream that it wrote to last


def describe_worker(
    rank: int, looks: Looks, gone: ProbedProcess | None, process: WorkerProcess | None, has_gpus: bool
) -> tuple[WorkerReport, list[Stack]]:
    """`looks` are of the worker's live Pythons, and `gone` is the last that had a sample and has exited."""
    looks = {each: look for each, look in looks.items() if not any(map(_LAUNCHER.search, look.main))}
    if not looks or (process is not None and process.code is not None):
        report = _with_error(_without_python(rank, gone, process), gone)
        return report, [Stack(report.note, "", [rank])]
    main = min(looks, key=lambda each: _standing(each, looks[each]))
    wait = _with_python(rank, main, looks[main]).wait
    main = (holdup := _inner_holdup(rank, looks, wait, has_gpus)) or main
    look, children = looks[main], {each: look for each, look in looks.items() if each is not main}
    report = _with_python(rank, main, look)
    if report.state == "held" and has_gpus and not main.is_stopped():  # `torch.save` waits for the GPU with the GIL.
        report = report._replace(state="may_wait", note=f"{report.note}, perhaps in a wait for its GPU")
    if any(_LOADER_WAIT in frame for frame in look.main) and report.state != "held":
        report = _in_data_loader(report, children)
    elif report.state == "running" and report.wait is None:
        report = _with_awaited_thread(report, look)
    report = _with_error(report, main)
    if holdup is not None:
        note = " and ".join(filter(None, [report.note, f"holds up its other processes from there (pid {main.pid})"]))
        report = report._replace(state="running", note=note, wait=wait, is_culprit=True)
    stacks = [(look.silence, look.main), *_threads(look, "")]
    for child in children.values():
        stacks += _child_stacks(child)
    return report, [Stack(title, _within("\n".join(frames), STACK_LENGTH_MAX), [rank]) for title, frames in stacks]


def merge_stacks(stacks: Iterable[Stack]) -> tuple[list[Stack], int]:
    """Within a bound, which the main threads share first. It also returns how many were left out."""
    ranks: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
    for stack in stacks:
        ranks[stack.title, stack.frames].update(dict.fromkeys(stack.ranks))
    merged, room = [], _STACKS_BYTES_MAX
    share = max(room // max(sum(not title for title, _ in ranks), 1), _STACK_BYTES_MIN)
    for title, frames in sorted(ranks, key=lambda key: (key[0].startswith("thread"), bool(key[0]))):
        if (size := len(title) + len(shown := _within(frames, share))) <= room:
            merged.append(Stack(title, shown, list(ranks[title, frames])))
            room -= size
    return merged, len(ranks) - len(merged)


def _within(frames: str, length_max: int) -> str:
    """The middle goes, since the ends tell what the program is doing and where it stands."""
    if len(frames) <= length_max:
        return frames
    outer, inner = frames[: length_max // 4].rpartition("\n")[0], frames[-length_max * 3 // 4 + 32 :].partition("\n")[2]
    count = count_frames(frames) - count_frames(outer) - count_frames(inner)
    return "\n".join(filter(None, [outer, format_frame("", count, ""), inner]))


def _inner_holdup(rank: int, looks: Looks, wait: WorkerWait | None, has_gpus: bool) -> ProbedProcess | None:
    """Of ranks that the worker has started itself, as with `mp.spawn`, one that the others wait for."""
    inner = {each: _with_python(rank, each, look) for each, look in looks.items() if _is_rank(each, look)}
    if len(inner) < 2:
        return None
    can_hold = ("running",) if has_gpus else ("running", "held")
    idle = (each for each, report in inner.items() if wait and report.wait is None and report.state in can_hold)
    return next(chain((each for each in inner if each.sample and each.sample.raised), idle), None)


def _is_rank(process: ProbedProcess, look: Look) -> bool:
    has_groups = look.facts.get("counts") is not None or bool(look.silence and process.sample)
    return has_groups or any(map(_SPAWNED_RANK.search, _own_part(look.main)))


def _with_error(report: WorkerReport, process: ProbedProcess | None) -> WorkerReport:
    """A clean-up that blocks, or is slow, keeps the exception from being printed."""
    if process is None or process.sample is None or not process.sample.raised or report.state == "unknown":
        return report
    if not process.is_alive and report.state != "failed":
        return report
    doing = (
        "has exited" if not process.is_alive else "is cleaning up" if process.sample.ending is None else "is exiting"
    )
    return report._replace(note=f"{doing} after {process.sample.raised}", is_culprit=True)


def _with_awaited_thread(report: WorkerReport, look: Look) -> WorkerReport:
    """It cannot be known which thread a lock waits for, so those that run the program's own code are named."""
    others = [(name, frames) for name, frames in look.others if any(map(is_users, frames))]
    if not (look.main and _THREAD_WAIT.search(look.main[-1]) and others):
        return report
    more = f", or for {len(others) - 1} more" * (len(others) > 1)
    name = re.sub(r"[0-9]+", "N", others[0][0])
    return report._replace(note=f"seems to wait for its thread {name}, which is at {innermost_own(others[0][1])}{more}")


def _standing(process: ProbedProcess, look: Look) -> tuple[bool, bool, float]:
    """The Python that stands for a worker sorts first: one that takes part in the job, or else the oldest."""
    return process.sample is None, look.facts.get("wait") is None, process.started_at


def _with_python(rank: int, process: ProbedProcess, look: Look) -> WorkerReport:
    where, facts = innermost_own(look.main)[-NOTE_LENGTH_MAX:], look.facts
    ending = None if process.sample is None else process.sample.ending
    if ending is not None:
        return WorkerReport(
            rank, "failed" if ending else "left", where, f"is exiting{' after ' * bool(ending)}{ending}"
        )
    if look.silence:
        return WorkerReport(rank, "unknown" if look.is_busy else "held", where, look.silence)
    if facts.get("is_unread"):
        return WorkerReport(rank, "unknown", where, "has recorders that could not be read")
    if facts.get("has_had_groups") and facts.get("counts") is None and facts.get("wait") is None:
        return WorkerReport(rank, "left", where, "has destroyed its process groups")
    is_in_loop = look.main and _IDLE.search(look.main[-1]) and any(map(_EVENT_LOOP.search, look.main[-3:]))
    state: WorkerState = "in_loop" if is_in_loop else "may_wait" if facts.get("may_wait") else "running"
    with suppress(InvalidRequest, TypeError, OverflowError):  # The server would refuse the whole host's report.
        report = WorkerReport(rank, state, where, "", facts.get("wait"), facts.get("counts"))
        return decode_report(HostReport([report]).encode()).workers[0]
    return WorkerReport(rank, "unknown", where, "has recorders that could not be read")


def _in_data_loader(report: WorkerReport, children: Looks) -> WorkerReport:
    """The worker waits for a batch, so the line that matters is that of a child which is making one."""
    for process, look in children.items():
        frames = _own_part(look.main)
        is_fetching = any(_LOADER_LOOP in frame for frame in frames) and (look.silence or not _IDLE.search(frames[-1]))
        if (is_fetching or (look.silence and not frames)) or any(map(is_users, frames)):
            child = f"its data loader (pid {process.pid}{', which ' * bool(look.silence)}{look.silence})"
            if not frames:
                return report._replace(note=f"waits for {child}")
            return report._replace(where=innermost_own(frames), note=f"waits for that in {child}, at {report.where}")
    return report


def _own_part(frames: list[str]) -> list[str]:
    """A fork still has its parent's frames."""
    starts = [index for index, frame in enumerate(frames) if _CHILD_START.search(frame)]
    return frames[starts[-1] + 1 :] if starts else frames


def _child_stacks(look: Look) -> Iterator[tuple[str, list[str]]]:
    """Libraries' idle helpers are left out."""
    frames = _own_part(look.main)
    is_loader = any(_LOADER_LOOP in frame for frame in frames)
    title = "data loader" if is_loader else "child process"
    if is_loader or look.silence or any(map(is_users, frames)):
        yield f"{title}{', which ' * bool(look.silence)}{look.silence}", frames
    yield from _threads(look, f" of a {title}")


def _threads(look: Look, owner: str) -> Iterator[tuple[str, list[str]]]:
    """Libraries' own threads are left out, unless they are busy inside PyTorch, as in a backward pass."""
    for name, frames in look.others:
        if any(map(is_users, frames)) or (frames and "/torch/" in frames[-1]):
            yield f"thread {re.sub(r'[0-9]+', 'N', name)}{owner}", frames


def _without_python(rank: int, gone: ProbedProcess | None, process: WorkerProcess | None) -> WorkerReport:
    """An exit code comes a moment after the exit, or much later if a script has more to do."""
    if process is not None and process.code is not None:
        return WorkerReport(rank, "failed" if process.code else "left", note=f"has exited with code {process.code}")
    if gone is not None and gone.sample is not None and (process is None or gone.has_just_gone()):
        ending, done = gone.sample.ending, "has exited" if process is None else "has ended its Python"
        return WorkerReport(
            rank, "left" if ending == "" else "failed", note=f"{done}{' after ' * bool(ending)}{ending or ''}"
        )
    if process is None or process.pid is None:
        return WorkerReport(rank, "unknown", note="has no Python with a probe")
    if (command := _running_command(process.pid)) is None:
        return WorkerReport(rank, "left", note="has exited")
    (name, status), lines = command, lines_of(process.output)
    output = f"last wrote {lines[-1][-_OUTPUT_LENGTH_MAX:]!r}" if lines else "has written nothing"
    return WorkerReport(
        rank, "held" if status in STOPPED_STATES else "unknown", note=f"has no probe: {name} is {status}, and {output}"
    )


def _running_command(pid: int) -> tuple[str, str] | None:
    """Of a script, it is the command that is running, unless some part of it is stopped."""
    found = []
    with suppress(psutil.Error):
        for each in filter(process_tree.is_alive, process_tree.through_shells([psutil.Process(pid)])):
            with suppress(psutil.Error):
                found.append((each.name(), str(each.status())))
    return next((each for each in found if each[1] in STOPPED_STATES), found[-1] if found else None)
