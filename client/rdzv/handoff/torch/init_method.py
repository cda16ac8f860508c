"""`init_method="rdzv://HOST:PORT/JOB"`, for a script that never sees a group."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import rdzv
from rdzv.handoff.exits import exit_watch
from rdzv.handoff.torch.backends import reset_group_count, restore_group_count
from rdzv.handoff.torch.gpu import publish_local_rank, uses_nccl
from rdzv.handoff.torch.hand_off import HandOff, end_last_start
from rdzv.session.arguments import parse_seconds

_OPTIONS: dict[str, Callable[[str], object]] = {
    "rank": int,
    "world_size": int,
    "name": str,
    "host": str,
    "address": str,
    "topology": str,
    "ttl": parse_seconds,
    "reconnect_grace": parse_seconds,
    "failure_grace": parse_seconds,
}


class _Membership(NamedTuple):
    group: rdzv.Group
    options: dict[str, Any]
    failures: list[rdzv.Error]


_memberships: dict[tuple[int, str | None, str | None], _Membership] = {}  # by pid, endpoint and job


def rendezvous_handler(
    url: str, timeout: timedelta = timedelta(minutes=30), **_: object
) -> Iterator[tuple[Any, int, int]]:
    """PyTorch takes one item, and drops this generator when its `init_process_group` returns.

    If that raises, the traceback keeps the generator alive. So the next start must not depend on its `finally` block.
    """
    reset_group_count()  # PyTorch has already named this group
    end_last_start()
    endpoint, job, options = _parse(url)
    grace = options.pop("failure_grace", None)
    group = _current_group(endpoint, job, options, timeout)
    nccl = uses_nccl(None)  # PyTorch does not say which backend it was asked for
    hand_off = HandOff(group, timeout, nccl=nccl, may_rejoin=False, grace=grace)
    if nccl:
        publish_local_rank(group)
    try:
        yield hand_off.source.store, group.rank, group.size
    finally:
        restore_group_count()
        hand_off.after_start()


def _current_group(endpoint: str | None, job: str | None, options: dict[str, Any], timeout: timedelta) -> rdzv.Group:
    key = (os.getpid(), endpoint, job)
    last = _memberships.get(key)
    if last is not None and last.options == options:
        if not last.failures:
            return last.group
        group = last.group.rejoin(timeout=timeout)
    else:
        if last is not None:
            with suppress(rdzv.GroupFailed):
                last.group.close(timeout=timeout)
            last.group.leave()
        group = _join(job, endpoint=endpoint, timeout=timeout, **options)
    _memberships[key] = _Membership(group, options, [])
    group.on_failure(_memberships[key].failures.append)
    exit_watch().begin()
    # A forked child of multiprocessing runs no atexit function, but it runs these.
    multiprocessing.util.Finalize(None, _close_groups, exitpriority=0)
    return group


def _join(job: str | None, **options: Any) -> rdzv.Group:
    try:
        return rdzv.join(job, **options)
    except rdzv.JobClosed as closed:
        if closed.failed:
            raise
    # The last script under this name was still running elsewhere, since no script waits for the others at its end.
    return rdzv.join(job, **options)


@atexit.register
def _close_groups() -> None:
    """On a normal exit, arrive in the exit barrier without waiting there. Otherwise report the exception."""
    for key in [key for key in _memberships if key[0] == os.getpid()]:
        group = _memberships.pop(key).group
        if (exception := exit_watch().failure()) is None:
            with suppress(rdzv.Error):
                group.close(wait=False)
        else:
            group.__exit__(type(exception), exception, None)


def _parse(url: str) -> tuple[str | None, str | None, dict[str, Any]]:
    """PyTorch adds `rank` and `world_size` to the URL where its caller gave them."""
    location, _, query = url.partition(":")[2].removeprefix("//").partition("?")
    endpoint, _, job = location.partition("/")
    options: dict[str, Any] = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name not in _OPTIONS:
            raise ValueError(f"init_method {url!r} has the unknown option {name!r}: use one of {', '.join(_OPTIONS)}")
        try:
            options["size" if name == "world_size" else name] = _OPTIONS[name](text)
        except ValueError as problem:
            raise ValueError(f"init_method {url!r} has a wrong {name}: {problem}") from None
    given = {name: value for name, value in options.items() if value != -1}
    return endpoint.strip() or None, unquote(job).strip("/ ") or None, given
