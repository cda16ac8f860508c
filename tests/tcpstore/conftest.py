"""Our stores run in another process, since the stock client keeps the GIL in `list_keys` and `queue_len`."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.processes import python

OPENER = """
    import json, sys, rdzv, rendezvous
    from tests.support.relays import RelayThread

    for line in sys.stdin:
        with rendezvous.serve(tcpstore_port=0, token="secret", **json.loads(line)) as server:
            if sys.argv[1] == "port":
                print(server.tcpstore_port, flush=True)
                input()
                continue
            with rdzv.join("job", size=1, endpoint=server.endpoint, token="secret") as group:
                relay = RelayThread(group, lambda text: None)
                print(relay.address[1], flush=True)
                input()
                relay.stop()
"""


@pytest.fixture(params=["port", "relay"], scope="module")
def our_port(request):
    """Opens a fresh, empty store of ours."""

    @contextmanager
    def open_store(**settings):
        print(json.dumps(settings), file=opener.stdin, flush=True)
        try:
            yield int(opener.stdout.readline())
        finally:
            print(file=opener.stdin, flush=True)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*python(OPENER), request.param], text=True, **pipes) as opener:
        yield open_store
        assert opener.communicate(timeout=60) == ("", "")


@pytest.fixture
def port(our_port):
    with our_port() as number:
        yield number
