"""What rdzv's client says to its server."""

from __future__ import annotations

import os
import random
from functools import lru_cache
from typing import Any

from loadtest.hosts import CheckFailed
from loadtest.side_by_side.driver import Script
from loadtest.side_by_side.stock_scripts import SLOTS
from rdzv.protocol.framing import Reply, decode_reply, encode_request, request_frame
from rdzv.protocol.messages import VERSION, Hello, Profile, Seat, Terms
from rendezvous.core import Limits

TOKEN = os.urandom(16).hex()

_WELCOME_BYTES = len(b"".join(Reply("welcome", (VERSION, Limits().max_frame_bytes)).frame(0)))
_HOSTS_A_RACK = 32


class Recipes:
    """For the first generation of a job on a fresh server. The hosts come in another order than that of their ranks."""

    def __init__(self, hosts: int, ttl: float = 15) -> None:
        self._hosts = hosts
        self._ranks = random.Random(0).sample(range(hosts), hosts)
        self._openings = [self._opening(rank, ttl) for rank in self._ranks]
        self._welcomes_and_seats = [b""] * hosts

    def start_up(self, host: int) -> Script:
        yield from self.join(host)
        yield from self.call(2, "close")

    def join(self, host: int) -> Script:
        self._welcomes_and_seats[host] = yield self._openings[host], _WELCOME_BYTES + 1

    def call(self, request_id: int, operation: str, *arguments: Any, result: Any = None) -> Script:
        request, reply = _exchange(request_id, operation, arguments, result)
        if (received := (yield request, len(reply))) != reply:
            raise CheckFailed(f"{operation} was answered {received!r:.200}")

    def check_seats(self) -> None:
        for rank, received in zip(self._ranks, self._welcomes_and_seats, strict=True):
            _, kind, payload = decode_reply(received[_WELCOME_BYTES + 4 :])
            if kind != "ok" or ((seat := Seat(*payload)).rank, seat.first_worker) != (rank, rank * SLOTS):
                raise CheckFailed(f"node{rank} was answered {payload!r:.200}")

    def _opening(self, rank: int, ttl: float) -> bytes:
        address = f"10.0.{rank >> 8}.{rank & 255}"
        hello = Hello(VERSION, "job", os.urandom(16), 1, False, ttl, 1.0, address, TOKEN, 0)
        terms = Terms(self._hosts, self._hosts, 1, 5.0, 60.0, None, None)
        name, topology = f"pid{1000 + rank}-{os.urandom(6).hex()}", [f"rack{rank // _HOSTS_A_RACK}"]
        profile = Profile(name, f"node{rank}", None, 40000, None, SLOTS, "default", topology)
        join = encode_request("join", (*terms, *profile, None))
        return request_frame(0, 0, encode_request("hello", hello)) + request_frame(1, 0, join)


@lru_cache(maxsize=4)
def _exchange(request_id: int, operation: str, arguments: tuple[Any, ...], result: Any) -> tuple[bytes, bytes]:
    request = request_frame(request_id, 0, encode_request(operation, (1, *arguments)))
    return request, b"".join(Reply("ok", result).frame(request_id))
