"""A TCP proxy on loopback that counts what passes, and loses it on demand."""

import asyncio
import struct
import threading

from tests.support.leaks import end_clients_of


class Proxy:
    def __init__(self, upstream_port, framed=True, port=0):
        self._framed, self._port = framed, port
        self.summaries = 0  # An agent sends these by the clock.
        self.upstream_port = upstream_port
        self.connections = 0
        self.frames = {"up": 0, "down": 0}
        self.bytes = {"up": 0, "down": 0}
        self.swallowed = 0
        self.seen = bytearray()  # only where it is not framed
        self.sent = bytearray()  # the part of that which went up
        self.delay = 0  # for each reply
        self.swallow = set()  # the directions in which frames vanish
        self.cut_after = None  # a function of the direction: whether to cut the connection in place of a frame
        self.refuse = False
        self._writers = set()
        self._muted = set()
        self._spared = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", self._port, backlog=4096))
        self._port = self._server.sockets[0].getsockname()[1]
        self.endpoint = f"127.0.0.1:{self._port}"
        return self

    def __exit__(self, *exc_info):
        async def stop():
            self.refuse = True
            self._server.close()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await self._cut()
                await asyncio.wait(tasks, timeout=0.1)

        end_clients_of(self._port)
        self._run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        """Close every connection, and let new ones work."""
        self._run(self._cut())

    def close_cleanly(self):
        """As a process that ends with all of its input read. With any unread, the kernel would send a reset."""

        async def close():
            self._server.close()
            self.swallow = {"up", "down"}
            for writer in self._writers:
                if writer.get_extra_info("sockname")[1] == self._port:
                    writer.write_eof()

        self._run(close())

    def mute(self):
        """Lose all that the present connections carry from now on, and let new ones work."""
        self._muted = self._writers.copy()

    def reset_at_server(self):
        """The clients notice nothing, and all that they send from now on is lost."""
        self.swallow = {"up", "down"}
        self._spared = {each for each in self._writers if each.get_extra_info("peername")[1] != self.upstream_port}
        for writer in self._writers - self._spared:
            self._loop.call_soon_threadsafe(writer.transport.abort)

    async def _cut(self):
        for writer in list(self._writers):
            writer.transport.abort()
        self.swallow = set()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, client_reader, client_writer):
        writers = [client_writer]
        try:
            if not self.refuse:
                server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.upstream_port)
                writers.append(server_writer)
                self.connections += 1
                self._writers.update(writers)
                await asyncio.gather(
                    self._pump("up", client_reader, server_writer), self._pump("down", server_reader, client_writer)
                )
        except OSError:
            pass
        finally:
            for writer in writers:
                writer.close()
            self._writers.difference_update(writers)

    async def _next_frame(self, reader):
        if not self._framed:
            return await reader.read(2**16) or await reader.readexactly(1)  # which raises at the end
        header = await reader.readexactly(4)
        return header + await reader.readexactly(*struct.unpack(">I", header))

    async def _pump(self, direction, reader, writer):
        try:
            while True:
                frame = await self._next_frame(reader)
                if self.cut_after and self.cut_after(direction):
                    break
                if direction in self.swallow or writer in self._muted:
                    self.swallowed += 1
                    continue
                self.frames[direction] += 1
                self.bytes[direction] += len(frame)
                self.summaries += b"\xa8progress" in frame
                if not self._framed:
                    self.seen += frame
                    self.sent += frame * (direction == "up")
                if self.delay and direction == "down":
                    await asyncio.sleep(self.delay)
                writer.write(frame)
                await writer.drain()
        except (asyncio.IncompleteReadError, OSError):
            pass
        if writer not in self._spared:
            writer.close()
