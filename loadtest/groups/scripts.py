"""That traffic as scripts for the light driver: each worker's own, and what a relay makes of a host's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import count

from loadtest.groups.traffic import Exchange, Job
from loadtest.side_by_side import native_scripts, stock_scripts
from loadtest.side_by_side.driver import Script, Step
from loadtest.side_by_side.stock_scripts import SLOTS
from rdzv.protocol.framing import encode_request, reply_frame, request_frame
from rdzv.protocol.messages import Fault
from rdzv.protocol.tcpstore import READY, Command, Fetched, as_relayed, encode_blobs, encode_number

_INIT = b"init/"
_LATER_ID = 1000


def of_workers(job: Job, hosts: int) -> list[Script]:
    scripts: list[Script] = []
    for host in native_scripts.ranks_of(hosts):
        for slot in range(SLOTS):
            steps: list[Step] = [stock_scripts.HELLO, stock_scripts.add_one(_INIT)]
            for own_key, keys, size in job(hosts, host, slot):
                wait, get = _wait_and_get(keys, size)
                steps += [(stock_scripts.set_key(own_key, bytes(size)) + wait[0], READY) if own_key else wait, get]
            scripts.append(steps)
    return scripts


def of_relays(job: Job, hosts: int) -> list[Script]:
    """Each also joins, since that is a relay's connection."""
    joins = zip(native_scripts.joins(hosts, ttl=600), native_scripts.ranks_of(hosts), strict=True)
    return [[*join, *_steps(relayed(job, hosts, host), 1, 2)] for join, host in joins]


def of_restart(job: Job, hosts: int) -> list[Script]:
    """After `of_relays`. The last host reports a killed worker, and each joins again when it hears of that."""
    report = native_scripts.request(_LATER_ID, "abort", Fault("died", "rank 0 was killed"), False), 1
    hearing = native_scripts.PING[0], len(reply_frame(0, "pong")) + 1  # A script cannot wait without a request.
    return [
        [
            report if place == hosts - 1 else hearing,
            (native_scripts.join(hosts, host, _LATER_ID + 1, None), 1),
            *_steps(relayed(job, hosts, host), 2, _LATER_ID + 2),
        ]
        for place, host in enumerate(native_scripts.ranks_of(hosts))
    ]


def relayed(job: Job, hosts: int, host: int) -> Iterator[list[tuple[Command, bytes]]]:
    """The writes of a relay whose server is busy, each with its commands and their replies.

    One worker is ahead, so its commands go alone. The other seven's gather until its write has been answered. If it
    had none, their waits go one by one, but for those that are equal. A wait for several keys is shared only if it has
    not been sent yet, so none of those is counted as shared.
    """
    yield from ([(Command("add", [_INIT], [], number), encode_number(0))] for number in (1, SLOTS - 1))
    for first, *others in zip(*(job(hosts, host, slot) for slot in range(SLOTS)), strict=True):
        setters = [each for each in others if each.own_key]
        fetches = list(
            {each.keys if len(each.keys) == 1 else n: _fetch(each) for n, each in enumerate(others)}.values()
        )
        if first.own_key:
            yield [_set([first])]
            yield [_set(setters), *fetches] if setters else fetches
        else:
            yield from [[_set(setters)]] if setters else []
            yield from ([each] for each in fetches)
        yield [_fetch(first)]


def _set(exchanges: list[Exchange]) -> tuple[Command, bytes]:
    keys, values = [each.own_key or b"" for each in exchanges], [bytes(each.value_bytes) for each in exchanges]
    return Command("set" if len(keys) == 1 else "multi_set", keys, values), b""


def _fetch(exchange: Exchange) -> tuple[Command, bytes]:
    values = _wait_and_get(exchange.keys, exchange.value_bytes)[1][1]
    return Command("fetch", list(exchange.keys), []), Fetched(0, True, False, values).encode()


def _steps(writes: Iterator[list[tuple[Command, bytes]]], generation: int, first_id: int) -> Iterator[Step]:
    """Replies are checked by their length, since they hold a time or a sum."""
    ids = count(first_id)
    for commands in writes:
        requests = (encode_request("tcpstore", (generation, *as_relayed(command))) for command, _ in commands)
        data = b"".join(request_frame(next(ids), lane, each) for lane, each in enumerate(requests))
        yield data, sum(len(reply_frame(0, "ok", reply)) for _, reply in commands)


@cache
def _wait_and_get(keys: tuple[bytes, ...], value_bytes: int) -> tuple[tuple[bytes, bytes], tuple[bytes, bytes]]:
    return stock_scripts.get_all(keys, encode_blobs([bytes(value_bytes)] * len(keys)))
