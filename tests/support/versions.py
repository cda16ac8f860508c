"""What an older PyTorch lacks. `@pytest.mark.needs_torch(...)` takes a release, or names in its C++ bindings."""

import sys
from functools import cache
from importlib.metadata import version
from operator import attrgetter

from packaging.version import Version

from tests.support.processes import BIN

COMPLETE_TORCH = "2.13"  # from this release on every test runs, so a wrong marker cannot hide one
BATCHED_GLOO = "2.8"  # the first whose gloo reads GLOO_ENABLE_STORE_V2_API
LIBUV_ON_A_SOCKET = "2.8"  # before it, only the legacy TCPStore server can be kept to loopback


@cache
def torch_is_before(release):
    return Version(version("torch")).release < Version(release).release


def torch_lacks(need):
    if not torch_is_before(COMPLETE_TORCH):
        return False
    if need[0].isdigit():
        return torch_is_before(need)
    from torch._C import _distributed_c10d

    try:
        attrgetter(need)(_distributed_c10d)
    except AttributeError:
        return True
    return False


def torchrun_command():
    """As the docs tell users of this release to start it."""
    return [sys.executable, "-m", "rdzv.handoff.torchrun"] if torch_is_before("2.6") else [BIN / "torchrun"]
