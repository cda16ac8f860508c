"""Links between agents in one process, over real sockets."""

import asyncio
import math
import time
from contextlib import AsyncExitStack, closing
from itertools import product

import pytest

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.messages import Peer, Peers
from rdzv.protocol.tokens import job_token
from rendezvous.agent.peers.connection import Keys, Rejected, Unanswered, connect, dial
from rendezvous.agent.peers.link import PeerLink
from rendezvous.core.jobs.briefings import neighbours_of
from tests.support.waiting import until
from tests.support.world import World

KEYS, SECONDS = Keys("job", "the server's"), 60.0
PEERS = Peers(1, b"secret", None, Peer(0, "", "", 0), ())


class Member:
    def __init__(self, keys=KEYS):
        self.is_lost = False
        self.link = PeerLink(keys, "name", SECONDS, self.addresses, self.exchange)

    async def addresses(self):
        return {}

    def exchange(self):
        self.link.exchange(self.is_lost, math.inf, math.inf)

    @property
    def is_confirmed(self):
        return self.link.held_until() > time.monotonic()


@pytest.fixture
async def listening():
    async with AsyncExitStack() as stack:

        async def listen(member, rank=0, peers=PEERS):
            stack.push_async_callback(member.link.close)
            member.link.follow(peers, rank, [])
            return Peer(rank, "", "127.0.0.1", await member.link.listen("127.0.0.1", 0))

        yield listen


async def test_a_promise_needs_every_member_and_is_never_longer_than_any_has_given(listening):
    members = [Member() for _ in range(30)]
    places = [await listening(each, rank) for rank, each in enumerate(members)]
    for rank, each in enumerate(members):
        each.link.follow(None, None, [])
        each.link.follow(PEERS, rank, [places[other] for other in neighbours_of(rank, len(members))])
    for each in members[:-1]:
        each.is_lost = True
        each.exchange()
    parent = members[neighbours_of(29, 30)[0]].link
    await until(lambda: parent.held_until(but_for=29) > time.monotonic())
    assert not any(each.is_confirmed for each in members)

    members[-1].is_lost = True
    members[-1].exchange()
    await until(lambda: all(each.is_confirmed for each in members))
    for holder in members:
        assert holder.link.held_until() <= min(each.link.promised_until for each in members if each is not holder)
        assert len(holder.link._channels) <= 10


TOKENS = [KEYS.token, *(job_token(KEYS.token, "job", expiry) for expiry in (0, 2**33, 2**33 + 1))]


@pytest.mark.parametrize("tokens", list(product(TOKENS, repeat=2)), ids=lambda each: "-".join(t[:14] for t in each))
async def test_any_two_tokens_of_a_job_open_each_others_links(listening, tokens):
    world = World(KEYS.token)
    agents = [world.peer(token=each) for each in tokens]
    for index, agent in enumerate(agents):
        agent.join(f"m{index}", 2, is_agent=True)
    first, second = (Peers(*each.told("peers")[-1]) for each in agents)
    listener = await listening(Member(Keys("job", tokens[0])), peers=first)
    connection = await dial(listener, Keys("job", tokens[1]), second, None)
    connection.send("echo", b"x")
    assert await connection.receive() == ["echo", b"x", {}]
    connection.close()
    with pytest.raises(Rejected):  # The server's words alone are no key.
        await dial(listener, Keys("job", None), second, None)


@pytest.mark.parametrize("changes", [False, True])
async def test_what_follows_the_proof_can_be_neither_read_nor_changed_on_the_way(listening, changes):
    peer, seen = await listening(Member()), bytearray()

    async def forward(reader, writer):
        while data := await reader.read(4096):
            seen.extend(data)
            writer.write(data[:-1] + bytes([data[-1] ^ (changes and len(data) > 200)]))
        writer.close()

    async def spy(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(peer.address, peer.port)
        await asyncio.gather(forward(reader, far_writer), forward(far_reader, writer))

    async with await asyncio.start_server(spy, "127.0.0.1", 0) as server:
        connection = await dial(peer._replace(port=server.sockets[0].getsockname()[1]), KEYS, PEERS, None)
        connection.send("echo", weights := b"weights " * 50)
        if changes:
            with pytest.raises(ConnectionResetError):
                await connection.receive()
        else:
            assert await connection.receive() == ["echo", weights, {}]
        connection.close()
    assert len(seen) > len(weights)
    assert b"weights" not in seen


@pytest.mark.parametrize(
    ("keys", "peers", "error"),
    [
        (Keys("job", "another"), PEERS, Rejected),
        (Keys("job", None), PEERS, Rejected),
        (Keys("job", job_token(KEYS.token, "other job")), PEERS, Rejected),
        (KEYS, PEERS._replace(secret=b"of another launch"), Rejected),
        (KEYS, PEERS._replace(generation=2), Unanswered),
    ],
)
async def test_a_stranger_is_not_believed(listening, keys, peers, error):
    with pytest.raises(error):
        await dial(await listening(Member()), keys, peers, 1)


@pytest.mark.parametrize("proof", [[("proof", bytes(32))], []])
async def test_a_caller_with_no_proof_is_not_heard(listening, proof):
    connection = await connect(Endpoint(*(await listening(member := Member()))[2:]))
    for message in [("hello", 2, 1, bytes(16), 1, False), *proof, ("failed", "text", "reason")]:
        connection.send(*message)
    assert (await connection.receive())[0] == "challenge"
    with pytest.raises(ConnectionError):
        await connection.receive()
    connection.close()
    assert member.link.failure is None


async def test_bytes_that_are_no_frames_only_lose_their_connection(listening):
    peer = await listening(Member())
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", b"\0\0\0\3\x81\1\1"):
        reader, writer = await asyncio.open_connection(peer.address, peer.port)
        writer.write(junk)
        assert await reader.read() == b""
        writer.close()
    (await dial(peer, KEYS, PEERS, None)).close()


async def test_an_agent_does_not_pass_for_another_of_its_job(listening):
    with pytest.raises(Rejected, match="is another agent"):
        await dial((await listening(Member(), rank=2))._replace(rank=1), KEYS, PEERS, 0)


async def test_a_handshake_that_outlasts_its_generation_says_nothing_about_the_next(listening):
    connection = await connect(Endpoint(*(await listening(member := Member()))[2:]))
    send = connection.send

    def send_late(*message):
        if message[0] == "proof":
            member.link.follow(PEERS._replace(generation=2), 0, [])
        send(*message)

    connection.send = send_late
    with closing(connection):
        await connection.greet(KEYS, PEERS, 1, 0)
        connection.send("superseded")
        with pytest.raises(ConnectionError):
            await connection.receive()
    assert not member.link.is_superseded
