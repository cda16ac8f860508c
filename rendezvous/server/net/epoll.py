"""Transports that accept and read in batches, on an epoll of their own inside the event loop.

The event loops' own transports accept one connection a turn, or make a task for each. When thousands connect at once,
that costs more than serving them. Where there is no epoll, the server uses `LoopSockets` instead.
"""

from __future__ import annotations

import asyncio
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

Factory = Callable[[], asyncio.Protocol]

_ACCEPTS_A_TURN = 512  # many, since a host that finds the backlog full waits a second
_ADMISSIONS_A_TURN = 128  # fewer than are read, so that open connections do not wait behind thousands of new ones
EVENTS_A_TURN = 256
_READ_BYTES = 64 * 1024
_ACCEPT_PAUSE_SECONDS = 0.1  # when out of descriptors or memory


class EpollSockets:
    def __init__(
        self,
        note_queue: Callable[[float], None],
        log_drop: Callable[[str], object],
    ) -> None:
        """`note_queue` is told for how many seconds those who are now admitted have waited."""
        self._note_queue = note_queue
        self._log_drop = log_drop
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._listeners: dict[socket.socket, Factory] = {}
        self._accepted: deque[tuple[int, object, Factory, float]] = deque()  # descriptor, peer, factory and time
        self._transports: dict[int, _Transport] = {}
        self._ended: list[_Transport] = []
        self._loop.add_reader(self._epoll.fileno(), self._take_turn)

    async def listen(self, listener: socket.socket, factory: Factory) -> None:
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # which each connection inherits
        self._listeners[listener] = factory
        self._start_accepting(listener)

    def stop_listening(self) -> None:
        while self._listeners:
            listener, _ = self._listeners.popitem()
            self._loop.remove_reader(listener.fileno())
            listener.close()
        while self._accepted:
            os.close(self._accepted.pop()[0])

    def close(self) -> None:
        self.stop_listening()
        for transport in self._transports.values():
            transport.abort()
        self._close_ended()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def _take_turn(self) -> None:
        """All reads come first, since switching between the kernel and the protocols would empty the CPU's caches."""
        arrivals, readable = [], select.EPOLLIN
        for descriptor, events in self._epoll.poll(0, EVENTS_A_TURN):
            transport = self._transports[descriptor]
            if events != readable:
                transport.write_unsent()
                if events == select.EPOLLOUT or not transport.events & readable:
                    continue
            try:
                arrivals.append((transport, os.read(descriptor, _READ_BYTES)))
            except BlockingIOError:
                pass
            except OSError:
                transport.abort()
        for transport, data in arrivals:
            try:
                if not data:
                    transport.close()
                elif not transport.closing:
                    transport.protocol.data_received(data)
            except Exception as error:
                self._report(error)
                transport.abort()

    def _accept(self, listener: socket.socket) -> None:
        is_admitting, factory, now = bool(self._accepted), self._listeners[listener], time.monotonic()
        try:
            for _ in range(_ACCEPTS_A_TURN):
                # Unlike `accept`, this makes no socket object, which takes as long again.
                descriptor, peer = listener._accept()  # type: ignore[attr-defined]  # noqa: SLF001
                self._accepted.append((descriptor, peer, factory, now))
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            self._log_drop(f"cannot accept a connection: {error}")
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._start_accepting, listener)
        if not is_admitting:
            self._admit()

    def _admit(self) -> None:
        if self._accepted:
            self._note_queue(time.monotonic() - self._accepted[0][-1])
        admitted = []
        for _ in range(min(len(self._accepted), _ADMISSIONS_A_TURN)):
            newcomer = self._accepted.popleft()
            descriptor = newcomer[0]
            try:
                os.set_blocking(descriptor, False)
                self._epoll.register(descriptor, select.EPOLLIN)
                admitted.append(newcomer)
            except OSError as error:
                os.close(descriptor)
                self._log_drop(f"cannot accept a connection: {error}")
        if self._accepted:
            self._loop.call_soon(self._admit)
        for descriptor, peer, factory, _ in admitted:
            transport = self._transports[descriptor] = _Transport(self, descriptor, peer)
            try:
                transport.protocol = factory()
                transport.protocol.connection_made(transport)  # type: ignore[arg-type]
            except Exception as error:
                self._report(error)
                transport.abort()

    def _start_accepting(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def watch(self, transport: _Transport, events: int) -> None:
        """A transport with no events is unregistered, or epoll would report its hang-up again and again."""
        before, transport.events = transport.events, events
        if not before and events:
            self._epoll.register(transport.descriptor, events)
        elif before and not events:
            self._epoll.unregister(transport.descriptor)
        elif before != events:
            self._epoll.modify(transport.descriptor, events)

    def end(self, transport: _Transport) -> None:
        """Its descriptor stays open for the rest of this turn, so that no new connection can take the number."""
        if not self._ended:
            self._loop.call_soon(self._close_ended)
        self._ended.append(transport)

    def _close_ended(self) -> None:
        ended, self._ended = self._ended, []
        for transport in ended:
            del self._transports[transport.descriptor]
            os.close(transport.descriptor)
            try:
                transport.protocol.connection_lost(None)
                del transport.protocol  # they refer to each other
            except Exception as error:
                self._report(error)
            transport.descriptor = -1

    def _report(self, error: Exception) -> None:
        """This costs one connection. If the error came out of the core, that stops the server at its next batch."""
        self._loop.call_exception_handler({"message": "a connection has failed", "exception": error})


class _Transport:
    """As much of `asyncio.Transport` as the server uses. Any byte that has to wait pauses the protocol's writing."""

    __slots__ = ("_peer", "_sockets", "_unsent", "closing", "descriptor", "events", "protocol")

    protocol: asyncio.Protocol

    def __init__(self, sockets: EpollSockets, descriptor: int, peer: object) -> None:
        self._sockets = sockets
        self._peer = peer
        self._unsent: list[memoryview] | None = None  # no copies, since many may be sent the same
        self.descriptor = descriptor
        self.events = select.EPOLLIN
        self.closing = False

    def write(self, data: bytes | memoryview) -> None:
        if self.closing:
            return
        if self._unsent is not None:
            self._unsent.append(memoryview(data))
            return
        try:
            sent = os.write(self.descriptor, data)
        except BlockingIOError:
            sent = 0
        except OSError:
            self.abort()
            return
        if sent < len(data):
            self._unsent = [memoryview(data)[sent:]]
            self._sockets.watch(self, self.events | select.EPOLLOUT)
            self.protocol.pause_writing()

    def write_unsent(self) -> None:
        if self._unsent is None:
            return
        try:
            while self._unsent:
                if rest := self._unsent[0][os.write(self.descriptor, self._unsent[0]) :]:
                    self._unsent[0] = rest
                    return
                del self._unsent[0]
        except BlockingIOError:
            return
        except OSError:
            self.abort()
            return
        if self.closing:
            self.abort()
        else:
            self._unsent = None
            self._sockets.watch(self, self.events & ~select.EPOLLOUT)
            self.protocol.resume_writing()

    def pause_reading(self) -> None:
        self._sockets.watch(self, self.events & ~select.EPOLLIN)

    def resume_reading(self) -> None:
        if not self.closing:
            self._sockets.watch(self, self.events | select.EPOLLIN)

    def close(self) -> None:
        if self._unsent is None:
            self.abort()
        else:
            self.closing = True
            self.pause_reading()

    def abort(self) -> None:
        if not self.closing or self._unsent is not None:
            self.closing, self._unsent = True, None
            self._sockets.watch(self, 0)
            self._sockets.end(self)

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self.protocol = protocol

    def is_closing(self) -> bool:
        return self.closing

    def set_write_buffer_limits(self, high: int) -> None:
        """It is always 0."""

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unsent or ()))

    def get_extra_info(self, name: str) -> Any:
        if name == "sockname":
            with socket.socket(fileno=os.dup(self.descriptor)) as copy:
                return copy.getsockname()
        return {"peername": self._peer, "socket": self}.get(name)

    def fileno(self) -> int:
        return self.descriptor
