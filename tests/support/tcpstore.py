"""PyTorch's own TCPStore, and its wire format by hand for what that client never sends."""

import socket
import struct
from datetime import timedelta

import torch.distributed as dist

from tests.support.versions import LIBUV_ON_A_SOCKET, torch_lacks
from tests.support.waiting import PATIENCE

GREETING = b"\x00" + struct.pack("=I", 0x3C85F7CE)
SET, COMPARE_SET, GET, ADD, CHECK, WAIT, NUM_KEYS, DELETE, APPEND, MULTI_GET, MULTI_SET = range(1, 12)
CANCEL_WAIT, PING, QUEUE_PUSH, QUEUE_POP, QUEUE_LEN, LIST_KEYS, BARRIER = range(12, 19)


def stock_client(port):
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=PATIENCE))


def stock_server():
    """On loopback only. The object is the server, and a client of it."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    libuv = not torch_lacks(LIBUV_ON_A_SOCKET)
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=libuv)


def request(opcode, *fields):
    """Bytes are a blob, an int is 64 bits, and a list is a count and blobs."""

    def encode(field):
        if isinstance(field, int):
            return struct.pack("=q", field)
        return encode(len(field)) + (field if isinstance(field, bytes) else b"".join(map(encode, field)))

    return bytes([opcode]) + b"".join(map(encode, fields))


class RawClient:
    def __init__(self, port, greeting=GREETING):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket.sendall(greeting)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def send(self, opcode, *fields):
        self.socket.sendall(request(opcode, *fields))

    def read(self, count):
        """Short if the connection is closed."""
        data = b""
        try:
            while len(data) < count and (piece := self.socket.recv(count - len(data))):
                data += piece
        except ConnectionResetError:
            pass
        return data

    def heard(self):
        """Whatever the server has said so far: all that comes before the answer to a ping."""
        self.socket.sendall(bytes([PING]) + b"ping")
        data = b""
        while not data.endswith(b"ping"):
            byte = self.read(1)
            assert byte, "the connection was closed"
            data += byte
        return data[:-4]
