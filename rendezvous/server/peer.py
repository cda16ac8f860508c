"""What the driver needs of a connection. `connections/` has a class for each protocol."""

from __future__ import annotations

from typing import Protocol

from rendezvous.core.base.batch import Replies

REPLY_BYTES_A_TURN = 256 * 1024  # a peer that causes more is not read again until the others have had their turn


class Peer(Protocol):
    number: int  # by which the core knows it
    serving: bool  # whether its requests still go to the core

    def send(self, replies: Replies) -> None: ...
    def wait_for_turn(self) -> None: ...
    def stop_serving(self) -> None: ...
    def hang_up(self) -> None: ...
    def has_delivered_all(self) -> bool: ...
    def describe_peer(self) -> str: ...
