"""What torchrun's agents say to a TCPStore. Where the stock client makes two writes running, these make one."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence

from loadtest.hosts import CheckFailed
from loadtest.side_by_side.driver import Script
from rdzv.protocol.tcpstore import GREETING, READY, encode_blobs, encode_number

SLOTS = 8

_SET, _GET, _ADD, _WAIT, _MULTI_GET, _MULTI_SET, _PING, _BARRIER = (bytes([n]) for n in (1, 3, 4, 6, 10, 11, 13, 18))
_HELLO = GREETING + _PING + b"ping"
_ROLE, _RANKS = b"/torchelastic/role_info/%d", b"/torchelastic/assigned_ranks/%d"
_COUNTER, _FLAG = (b"/torchelastic/agent/terminal_state/" + name for name in (b"num_members", b"last_member"))


def _keys(opcode: bytes, keys: Sequence[bytes]) -> bytes:
    return opcode + encode_number(len(keys)) + encode_blobs(keys)


def _expect(request: bytes, reply: bytes) -> Script:
    if (received := (yield request, len(reply))) != reply:
        raise CheckFailed(f"the store answered {received!r:.60}, not {reply!r:.60}")


class Recipes:
    """All requests and replies are made beforehand. Each method is one host's script."""

    def __init__(self, hosts: int) -> None:
        self._hosts = hosts
        roles = [json.dumps({"role": "default", "rank": i, "local_world_size": SLOTS}).encode() for i in range(hosts)]
        ranks = [json.dumps([i * SLOTS, hosts * SLOTS] * 2).encode() for i in range(hosts)]
        role_keys, rank_keys = ([pattern % i for i in range(hosts)] for pattern in (_ROLE, _RANKS))
        self._set_role = [_SET + encode_blobs(pair) for pair in zip(role_keys, roles, strict=True)]
        self._get_ranks = [
            (_keys(_WAIT, [key]), _GET + encode_blobs([key]), encode_blobs([value]))
            for key, value in zip(rank_keys, ranks, strict=True)
        ]
        self._get_all_roles = _keys(_WAIT, role_keys), _keys(_MULTI_GET, role_keys), encode_blobs(roles)
        pairs = (each for pair in zip(rank_keys, ranks, strict=True) for each in pair)
        self._set_all_ranks = _MULTI_SET + encode_number(hosts) + encode_blobs(pairs)
        self._count = _ADD + encode_blobs([_COUNTER]) + encode_number(1)
        self._await_flag = _keys(_WAIT, [_FLAG])

    def linear(self, host: int) -> Script:
        """As of torch 2.13: host 0 assigns the ranks, and the exit barrier is a counter plus a flag."""
        yield from self.ranks(host)
        (arrived,) = struct.unpack("=q", (yield self._count, 8))
        raise_flag = _SET + encode_blobs([_FLAG, b"done"]) if arrived == self._hosts else b""
        yield from _expect(raise_flag + self._await_flag, READY)

    def linear_with_barrier(self, host: int) -> Script:
        yield from self.ranks(host)
        yield from self.barrier(0)

    def ranks(self, host: int) -> Script:
        yield from _expect(_HELLO, b"ping")
        before = self._set_role[host]
        if host == 0:
            wait, get, values = self._get_all_roles
            yield from _expect(before + wait, READY)
            yield from _expect(get, values)
            before = self._set_all_ranks
        wait, get, value = self._get_ranks[host]
        yield from _expect(before + wait, READY)
        yield from _expect(get, value)

    def barrier(self, number: int) -> Script:
        return _expect(_BARRIER + encode_blobs([b"/barrier/%d" % number]) + encode_number(self._hosts), READY)
