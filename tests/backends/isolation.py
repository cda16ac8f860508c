"""XGBoost's members listen on every interface and cannot be told not to. So their tests have only loopback."""

import ctypes
import fcntl
import socket
import struct

import pytest

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 0x1


@pytest.fixture(scope="module")
def loopback_only():
    """A network namespace for this thread and all that it starts. That takes root; others keep their network."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET) != 0:
            yield
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0
