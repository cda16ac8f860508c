"""A session kept connected by a daemon thread.

Only that thread changes the session or uses the socket. Callers post work to it and wait. Python raises Ctrl-C and runs
signal handlers in the main thread, so neither can interrupt a change to the session, and a handler may make calls.
"""

from __future__ import annotations

import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from rdzv.host import Address, literal_address, local_address, look_up
from rdzv.process_hooks import CLOSE_WAIT_SECONDS, open_links
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import Error, GroupFailed
from rdzv.session.arguments import Duration, seconds
from rdzv.session.calls import Call, Operation, T
from rdzv.session.causes import CLOSED, CloseReason, process_exited
from rdzv.session.options import SessionOptions
from rdzv.session.session import Session
from rdzv.threads import WAIT_SLICE_SECONDS, run_in_thread, start_reserve, start_thread

_READ_BYTES = 64 * 1024
_POLL_SECONDS_MAX = 3600.0


class Link:
    def __init__(self, options: SessionOptions) -> None:
        self.session = Session(options, _run_on_own_thread, time.time() - time.monotonic())
        self._posted: deque[Callable[[], object]] = deque()
        self.told: dict[int, int] = {}  # by thread, the last generation that it knows to have ended
        self._started = False
        self._finished = threading.Event()
        self._thread_running = threading.Lock()  # an interrupted `_start` can start two threads, and only one may run
        self._lifecycle = threading.RLock()  # keeps callers from writing to the wake-up pipe while it is closed
        self._wake_reader = self._wake_writer = -1
        self._stopped = self._detached = False
        self._socket: socket.socket | None = None
        self._dialing: socket.socket | None = None
        self._dial_at = 0.0
        self._unsent: deque[memoryview] = deque()

    # In the callers' threads

    def call(self, operation: Operation[T], timeout: Duration | None) -> T:
        limit = self.session.options.timeout if timeout is None else seconds("timeout", timeout)
        done = threading.Lock()
        done.acquire()
        call = Call(operation, limit, time.monotonic(), done.release)
        try:
            self.start(call)
            slice_seconds = WAIT_SLICE_SECONDS if threading.current_thread() is threading.main_thread() else -1
            while not done.acquire(timeout=slice_seconds):
                pass
        except BaseException:
            self.abandon(call)
            raise
        if isinstance(call.error, GroupFailed):
            self.told[threading.get_ident()] = call.error.generation
        return cast(T, call.result())

    def start(self, *calls: Call) -> None:
        if not self._post(lambda: self._submit(calls)):
            assert self.session.ended is not None
            for call in calls:
                call.finish(None, self.session.ended.copy())

    def abandon(self, call: Call) -> None:
        if self._started:
            self._post(partial(self.session.abandon, call))

    def close(self, reason: CloseReason = CLOSED) -> None:
        self.start_close(reason)
        self.wait_closed(CLOSE_WAIT_SECONDS)

    def start_close(self, reason: CloseReason = CLOSED) -> None:
        if self._detached:
            return
        with self._lifecycle:
            if not self._started:
                self._stopped = True
                self.session.end(*reason)
            else:
                self._post(partial(self.session.end, *reason))

    def close_at_exit(self, uncaught: BaseException | None) -> None:
        self.start_close(process_exited(uncaught))

    def wait_closed(self, seconds: float) -> None:
        if self._started and not self._detached:
            self._finished.wait(seconds)

    def detach(self) -> list[int]:
        self._detached = True
        self.session.detach()
        return [connection.fileno() for connection in (self._socket, self._dialing) if connection is not None]

    def _post(self, work: Callable[[], object]) -> bool:
        """Queue `work` for the link's thread. Returns False if the session has ended."""
        if self._detached:
            return False
        with self._lifecycle:
            if self._stopped:
                return False
            if not self._started:
                self._start()
            self._posted.append(work)
            with suppress(BlockingIOError):
                os.write(self._wake_writer, b".")
        return True

    def _start(self) -> None:
        """May fail or be interrupted at any line, and is then simply called again."""
        if self._wake_reader < 0:
            self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)
        start_reserve()
        open_links.add(self)
        start_thread("rdzv", self._run)
        self._started = True

    # In the link's thread

    def _submit(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            self.session.submit(call, time.monotonic())

    def _run(self) -> None:
        if not self._thread_running.acquire(blocking=False):
            return
        try:
            while self.session.ended is None:
                try:
                    self._turn()
                except OSError as error:
                    self._disconnect(error)
            self._write()
        finally:
            self.session.end(Error("the client's thread has failed: its traceback is on stderr"), failed=True)
            with self._lifecycle:
                self._stopped = True
                os.close(self._wake_reader)
                os.close(self._wake_writer)
            self._run_posted()
            if self._socket is not None:
                self._socket.close()
            open_links.discard(self)
            self._finished.set()

    def _turn(self) -> None:
        session = self.session
        if time.monotonic() >= self._dial_at:
            self._dial_at = math.inf
            try:
                run_in_thread("rdzv-dial", self._dial)
            except RuntimeError as error:  # the process is at its limit of threads, which may pass
                raise OSError(str(error)) from error
        self._write()

        poller = select.poll()
        poller.register(self._wake_reader, select.POLLIN)
        if self._socket is not None:
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        delay = min(session.wake_at, self._dial_at) - time.monotonic()
        ready = dict(poller.poll(1000 * min(max(delay, 0), _POLL_SECONDS_MAX)))

        if self._socket is not None and ready.get(self._socket.fileno(), 0) & ~select.POLLOUT:
            self._read(self._socket)
        if self._wake_reader in ready:
            os.read(self._wake_reader, _READ_BYTES)
            self._run_posted()
        session.tick(time.monotonic())

    def _run_posted(self) -> None:
        while self._posted:
            self._posted.popleft()()

    def _read(self, connection: socket.socket) -> None:
        with suppress(BlockingIOError):
            if data := connection.recv(_READ_BYTES):
                self.session.receive(data, time.monotonic())
            else:
                self._disconnect(None)

    def _write(self) -> None:
        if output := self.session.take_output():
            self._unsent.append(memoryview(output))
        try:
            while self._unsent and self._socket is not None:
                sent = self._socket.send(self._unsent[0])
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the server's last replies may still be unread, so leave it to `_read` to disconnect
            self._unsent.clear()

    def _disconnect(self, error: OSError | None) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            connection.close()
        self._unsent.clear()
        now = time.monotonic()
        self._dial_at = now + self.session.connection_lost(error, now)

    def _on_connected(self, connection: socket.socket, address: str) -> None:
        if self.session.ended is not None:
            connection.close()
            return
        self._socket, self._dialing = connection, None
        self.session.connection_made(address, time.monotonic())

    # In a new thread for each connection attempt, so that the link's thread can enforce deadlines meanwhile

    def _dial(self) -> None:
        reconnect = self.session.reconnect
        endpoint, failure = reconnect.endpoint, None
        try:
            reconnect.looking_up(time.monotonic())
            addresses = literal_address(endpoint) or _look_up(endpoint, reconnect.look_up_timeout)
        except OSError as error:
            addresses, failure = [], error
        for address in addresses:
            reconnect.connecting(time.monotonic())
            try:
                connection, own_address = self._connect(address)
            except OSError as error:
                failure = error
            else:
                if not self._post(partial(self._on_connected, connection, own_address)):
                    connection.close()
                return
        self._post(partial(self._disconnect, failure))

    def _connect(self, address: Address) -> tuple[socket.socket, str]:
        family, peer = address
        connection = self._dialing = socket.socket(family)
        try:
            connection.settimeout(self.session.reconnect.connect_timeout)
            connection.connect(peer)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setblocking(False)
            return connection, local_address(connection.getsockname(), peer)
        except OSError:
            connection.close()
            raise


def _look_up(endpoint: Endpoint, timeout: float) -> list[Address]:
    from concurrent.futures import wait

    found = look_up(endpoint)
    if not wait([found], timeout).done:
        raise TimeoutError
    return found.result()


def _run_on_own_thread(callback: Callable[[Any], object], argument: object) -> None:
    """Each callback gets a thread, so that it may block or call the client."""
    run_in_thread("rdzv-callback", partial(callback, argument))
