"""The bytes that torchrun's agents send to a TCPStore. Two consecutive writes of the stock client are one here."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import chain

from loadtest.side_by_side.driver import Script, Step
from rdzv.protocol.tcpstore import GREETING, READY, encode_blob, encode_blobs, encode_number

SLOTS = 8

_SET, _GET, _ADD, _WAIT, _MULTI_GET, _MULTI_SET, _PING, _BARRIER = (bytes([n]) for n in (1, 3, 4, 6, 10, 11, 13, 18))
HELLO = GREETING + _PING + b"ping", b"ping"
_ROLE, _RANKS = b"/torchelastic/role_info/%d", b"/torchelastic/assigned_ranks/%d"
_EXIT = b"/torchelastic/agent/terminal_state/"


def linear(hosts: int) -> list[Script]:
    """As of torch 2.13: host 0 assigns the ranks, and the exit barrier is a counter plus a flag."""
    counter, flag, last = _EXIT + b"num_members", _EXIT + b"last_member", encode_number(hosts)
    wait, raise_flag = _keys(_WAIT, [flag]), set_key(flag, b"done")
    exit_barrier: list[Step] = [
        add_one(counter),
        (lambda arrived: raise_flag + wait if arrived == last else wait, READY),
    ]
    return [steps + exit_barrier for steps in ranks(hosts)]


def linear_with_barrier(hosts: int) -> list[Script]:
    return [[*steps, barrier(hosts, 0)] for steps in ranks(hosts)]


def ranks(hosts: int) -> list[list[Step]]:
    roles, assigned = _roles(hosts), [json.dumps([n * SLOTS, hosts * SLOTS] * 2).encode() for n in range(hosts)]
    role_keys, rank_keys = ([pattern % host for host in range(hosts)] for pattern in (_ROLE, _RANKS))
    scripts: list[list[Step]] = []
    for host in range(hosts):
        set_role, (wait, get) = set_key(role_keys[host], roles[host]), _get(rank_keys[host], assigned[host])
        if host:
            scripts.append([HELLO, _after(set_role, wait), get])
            continue
        wait_all, read_all = get_all(role_keys, encode_blobs(roles))
        set_all = _MULTI_SET + encode_number(hosts) + encode_blobs(chain(*zip(rank_keys, assigned, strict=True)))
        scripts.append([HELLO, _after(set_role, wait_all), read_all, _after(set_all, wait), get])
    return scripts


def barrier(hosts: int, number: int) -> Step:
    return _BARRIER + encode_blob(b"/barrier/%d" % number) + encode_number(hosts), READY


def add_one(key: bytes) -> Step:
    return _ADD + encode_blob(key) + encode_number(1), len(encode_number(0))


def get_all(keys: Sequence[bytes], reply: bytes) -> tuple[tuple[bytes, bytes], tuple[bytes, bytes]]:
    read = _GET + encode_blob(keys[0]) if len(keys) == 1 else _keys(_MULTI_GET, keys)
    return (_keys(_WAIT, keys), READY), (read, reply)


def _roles(hosts: int) -> list[bytes]:
    return [json.dumps({"role": "default", "rank": n, "local_world_size": SLOTS}).encode() for n in range(hosts)]


def _keys(opcode: bytes, keys: Sequence[bytes]) -> bytes:
    return opcode + encode_number(len(keys)) + encode_blobs(keys)


def set_key(key: bytes, value: bytes) -> bytes:
    return _SET + encode_blobs([key, value])


def _get(key: bytes, value: bytes) -> Sequence[tuple[bytes, bytes]]:
    return get_all([key], encode_blob(value))


def _after(write: bytes, step: tuple[bytes, bytes]) -> Step:
    return write + step[0], step[1]
