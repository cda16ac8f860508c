"""Name resolution: pytorch#150532, pytorch#73656, pytorch#80772 and jax#20562."""

import asyncio
import socket
import threading

import pytest

import rdzv
import rendezvous
from tests.support.waiting import in_background, on_each, until, wait_until

LOOK_UPS = ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo", "getfqdn")
NO_RESOLVER = f"""
import asyncio, os, socket, sys
def stall(*args, **kwargs):
    os._exit(99)
for name in {LOOK_UPS}:
    setattr(socket, name, stall)
import rdzv, rdzv.aio
async def main():
    async with rdzv.aio.join("job", size=2) as group:
        print(group.master_addr, group.master_endpoint)
if sys.argv[1] == "aio":
    asyncio.run(main())
else:
    with rdzv.join("job", size=2) as group:
        print(group.master_addr, group.master_endpoint)
"""


class Resolver:
    """Stands in for DNS. `answer` is a port on loopback, an error to raise, or an event to wait for."""

    def __init__(self):
        self.answer = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        self.asked = 0
        self._real = socket.getaddrinfo

    def __call__(self, host, port, *args, **kwargs):
        if host != "alias.invalid":
            return self._real(host, port, *args, **kwargs)
        self.asked += 1
        answer = self.answer
        if isinstance(answer, threading.Event):
            answer.wait()
            raise socket.gaierror(socket.EAI_AGAIN, "too late")
        if isinstance(answer, Exception):
            raise answer
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", answer))]


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", fake := Resolver())
    return fake


@pytest.mark.parametrize(("host", "bracketed"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")])
def test_a_group_forms_by_address_with_no_look_up(processes, host, bracketed):
    with rendezvous.serve(host) as server:
        assert server.endpoint == f"{bracketed}:{server.port}"
        variables = {"RDZV_ENDPOINT": server.endpoint}
        workers = [processes.python(NO_RESOLVER, front_end, env=variables) for front_end in ("aio", "blocking")]
        (told,) = {worker.succeeds() for worker in workers}
    assert told.startswith(f"{host} {bracketed}:")


async def test_the_endpoint_may_be_an_alias_unlike_the_servers_name(client, server, resolver):
    resolver.answer = server.port
    groups = await client.group(2, endpoint="alias.invalid")
    assert [(group.rank, group.master_addr) for group in groups] == [(0, "127.0.0.1"), (1, "127.0.0.1")]


async def test_clients_may_start_before_the_name_and_the_server_exist(client, resolver):
    joining = asyncio.ensure_future(client.group(2, endpoint="alias.invalid"))
    await until(lambda: resolver.asked >= 4)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        resolver.answer, asked = refusing.getsockname()[1], resolver.asked
        await until(lambda: resolver.asked >= asked + 4)
        with rendezvous.serve() as late:
            resolver.answer = late.port
            assert await asyncio.gather(*(group.close() for group in await joining)) == [None, None]


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_final_error_says_that_it_was_dns(client, resolver, stalls):
    release = threading.Event()
    if stalls:
        resolver.answer = release
    with pytest.raises(rdzv.Unavailable, match=r"alias\.invalid:29400 .* DNS") as caught:
        await client.join(size=1, endpoint="alias.invalid", timeout=0.3)
    release.set()
    assert caught.value.outage == "dns"


async def test_a_stalled_look_up_does_not_keep_the_next_endpoint_from_being_tried(
    client, server, resolver, monkeypatch
):
    monkeypatch.setattr("rdzv.session.reconnect._ATTEMPT_SECONDS", 0.2)
    resolver.answer = release = threading.Event()
    assert await client.store(endpoint=f"alias.invalid,{server.endpoint}").add("n") == 1
    release.set()


def test_a_stalled_resolver_does_not_block_exit(processes):
    child = processes.python("""
        import asyncio, socket, threading, rdzv, rdzv.aio
        socket.getaddrinfo = lambda *args, **kwargs: threading.Event().wait()
        for get in (rdzv.Store("job", endpoint="alias.invalid", timeout=0).get,
                    lambda key: asyncio.run(rdzv.aio.Store("job", endpoint="alias.invalid", timeout=0).get(key))):
            try:
                get("k")
            except rdzv.Unavailable as error:
                print(error.outage)
    """)
    assert child.succeeds() == "dns\ndns\n"


def test_rank_0_on_loopback_among_other_hosts_gets_a_warning(server, caplog):
    advice = r"rank 0 \('head' on h0\) advertises the loopback address 127.0.0.1.*set `address`"
    with pytest.warns(RuntimeWarning, match=advice) as warned:  # noqa: PT031
        other = in_background(rdzv.join, "job", size=2, host="h1", address="192.0.2.7")
        groups = [rdzv.join("job", size=2, name="head", host="h0"), other.result()]
    assert __file__ in [warning.filename for warning in warned]
    wait_until(lambda: "advertises the loopback address" in caplog.text)
    for group in groups:
        group.leave()


def test_rdzv_host_that_names_the_server_gets_a_warning(server, monkeypatch):
    monkeypatch.setenv("RDZV_HOST", "127.0.0.1")
    with pytest.warns(RuntimeWarning, match="RDZV_HOST is '127.0.0.1', like the server, but this machine is") as warned:
        rdzv.join("job", size=1).close()
    assert [warning.filename for warning in warned] == [__file__]


def test_members_on_two_machines_under_one_host_name_get_a_warning(server, monkeypatch):
    monkeypatch.setenv("RDZV_HOST", "head")
    with pytest.warns(RuntimeWarning, match="both call their host 'head'.*RDZV_HOST"):
        groups = on_each(["192.0.2.7", "192.0.2.8"], lambda address: rdzv.join("job", size=2, address=address))
    on_each(groups, rdzv.Group.close)
