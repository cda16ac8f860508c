"""A relay's merging, on a real core, with a network and a clock that the test moves."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from rdzv.handoff.relay import merging
from rdzv.handoff.relay.merging import Merger, Ticket
from rdzv.protocol.errors import error_from_wire
from rdzv.protocol.framing import decode_reply
from rdzv.protocol.tcpstore import READY, Command, as_relayed, decode_blobs, decode_number
from tests.support.world import World


class Host:
    """A merger and its tunnel. Requests and replies stay on their way until the test moves them."""

    last_id = 0
    link = property(lambda self: self)

    def __init__(self, world):
        self.world, self.peer, self.merger = world, world.peer(), Merger(self, lambda work: self.soon.append(work))
        self.soon, self.up, self.down, self.sent, self.calls = deque(), deque(), deque(), [], {}
        self.peer.deliver = self._on_frame

    def new_call(self, command, done):
        return SimpleNamespace(command=command, done=done, started_at=self.world.now)

    def start(self, *calls):
        self.up += calls
        self.sent += [call.command.name for call in calls]

    def abandon(self, call):
        self.sent.append("cancel")
        call.done = lambda call: None

    def _on_frame(self, frame):
        request_id, kind, payload = decode_reply(frame[4:])
        call = self.calls.pop(request_id)
        call.payload, call.error = payload, error_from_wire(payload) if kind == "error" else None
        self.down.append(call)

    def ask(self, worker, name, *keys, value=None, number=0):
        self.world.now += 1
        ticket = Ticket(
            Command(name, list(keys), [] if value is None else [value], number),
            lambda each: setattr(each, "is_done", True),
        )
        ticket.is_done = False
        self.merger.start(ticket, worker)
        self.run_loop()
        return ticket

    def run_loop(self):
        while self.soon:
            self.soon.popleft()()

    def arrive(self):
        """One request reaches the server."""
        self.world.now += 1
        self.last_id += 1
        call = self.calls[self.last_id] = self.up.popleft()
        self.peer.transmit([self.last_id, self.last_id, "tcpstore", [0, *as_relayed(call.command)]])

    def come_back(self):
        """One reply reaches the relay."""
        self.world.now += 1
        call = self.down.popleft()
        call.done(call)
        self.run_loop()

    def settle(self):
        while self.up or self.down:
            self.arrive() if self.up else self.come_back()


@pytest.fixture
def host(monkeypatch):
    world = World(keep_rows=False, max_value_bytes=100_000)
    monkeypatch.setattr(merging, "time", SimpleNamespace(monotonic=lambda: world.now))
    return Host(world)


def elsewhere(host, operation, *arguments):
    host.world.now += 2  # longer than a request is on its way
    return host.world.peer().on_job(operation, *arguments).result


def values_of(ticket):
    assert (ticket.is_done, ticket.payload) == (True, READY)
    return list(decode_blobs(ticket.values))


def test_waits_for_one_key_that_begin_at_any_time_before_the_write_share_one_request(host):
    tickets = []
    for worker in range(8):
        tickets.append(host.ask(worker, "wait", b"a"))
        host.settle()
    elsewhere(host, "set", "a", b"1")
    host.settle()
    assert (host.sent, list(map(values_of, tickets))) == (["fetch"], [[b"1"]] * 8)


def test_each_wait_for_several_keys_remembers_those_that_came_and_went_since_it_began(host):
    tickets = []
    for worker, change in enumerate([("set", "other", b""), ("set", "a", b""), ("delete", "a"), ("set", "b", b"")]):
        tickets.append(host.ask(worker, "wait", b"a", b"b"))
        host.settle()
        elsewhere(host, *change)
        host.settle()
    assert [each.is_done for each in tickets] == [True, True, True, False]


@pytest.mark.parametrize("name", ["wait", "get"])
def test_those_who_ask_while_a_reply_is_on_its_way_share_the_next(host, name):
    elsewhere(host, "set", "k", b"old")
    first = host.ask(0, name, b"k")
    host.arrive()
    elsewhere(host, "set", "k", b"new")
    others = [host.ask(worker, name, b"k") for worker in range(1, 8)]
    host.settle()
    assert [(each.values or each.payload)[8:] for each in (first, *others)] == [b"old", *[b"new"] * 7]
    assert len(host.sent) == 2


def test_a_wait_that_begins_after_a_deletion_goes_on_waiting(host):
    first = host.ask(0, "wait", b"k")
    host.settle()
    elsewhere(host, "set", "k", b"")
    elsewhere(host, "delete", "k")
    late = host.ask(1, "wait", b"k")
    host.settle()
    assert (first.is_done, late.is_done) == (True, False)


def test_a_key_that_comes_and_goes_ends_every_wait_that_had_begun(host):
    tickets = [host.ask(0, "wait", b"k")]
    host.settle()
    tickets += [host.ask(worker, "wait", b"k") for worker in (1, 2)]
    elsewhere(host, "set", "k", b"brief")
    elsewhere(host, "delete", "k")
    host.settle()
    assert list(map(values_of, tickets)) == [[b"brief"]] * 3


def test_a_worker_sees_its_own_write_though_it_joins_an_older_wait(host):
    elsewhere(host, "set", "mine", b"old")
    host.ask(0, "wait", b"mine", b"theirs")
    host.settle()
    host.ask(1, "set", b"mine", value=b"new")
    ticket = host.ask(1, "wait", b"mine", b"theirs")
    elsewhere(host, "set", "theirs", b"x")
    host.settle()
    assert values_of(ticket) == [b"new", b"x"]


@pytest.mark.parametrize("pushes", [(1, 1, 1), (2, 1), (1, 3)])
def test_an_item_in_a_queue_ends_one_wait_however_late_it_is_popped(host, pushes):
    tickets, woken = [host.ask(0, "wait", b"q")], 0
    host.settle()
    tickets += [host.ask(worker, "wait", b"q") for worker in range(1, 5)]
    for count in pushes:
        for _ in range(count):
            elsewhere(host, "queue_push", "q", b"item")
        host.settle()
        assert [each.is_done for each in tickets] == [True] * (woken + count) + [False] * (5 - woken - count)
        popped = [host.ask(worker, "queue_pop", b"q") for worker in range(woken, woken + count)]
        woken += count
        host.settle()
        assert all(each.payload.endswith(b"item") for each in popped)


def test_an_item_that_has_woken_another_host_wakes_nobody_here(host):
    here = [host.ask(0, "wait", b"q")]
    host.settle()
    here.append(host.ask(1, "wait", b"q"))
    there = host.world.peer().on_job("tcpstore", "wait", [b"q"], [], 0)
    for _ in range(2):
        elsewhere(host, "queue_push", "q", b"item")
    host.settle()
    assert ([each.is_done for each in here], there.done) == ([True, False], True)


def test_a_queue_that_already_has_an_item_ends_every_wait_as_the_stock_server_does(host):
    elsewhere(host, "queue_push", "q", b"item")
    tickets = [host.ask(worker, "wait", b"q") for worker in range(4)]
    host.settle()
    assert all(each.is_done for each in tickets)


def test_a_shared_wait_is_cancelled_only_with_its_last_worker(host):
    tickets = [host.ask(worker, "wait", b"k") for worker in range(2)]
    host.merger.abandon(tickets[0])
    assert host.sent == ["fetch"]
    host.merger.abandon(tickets[1])
    again = host.ask(0, "wait", b"k")
    elsewhere(host, "set", "k", b"v")
    host.settle()
    assert (host.sent, [each.is_done for each in (*tickets, again)]) == (
        ["fetch", "cancel", "fetch"],
        [False, False, True],
    )


def test_writes_gather_behind_another_workers_and_each_addition_gets_its_own_sum(host):
    added = [host.ask(worker, "add", b"n", number=1) for worker in range(8)]
    host.settle()
    for worker in range(8):
        host.ask(worker, "set", b"k%d" % worker, value=b"%d" % worker)
    host.settle()
    assert [decode_number(each.payload) for each in added] == list(range(1, 9))
    assert host.sent == ["add", "add", "set", "multi_set"]
    assert elsewhere(host, "multi_get", [f"k{worker}" for worker in range(8)]) == [b"%d" % n for n in range(8)]


def test_a_worker_that_is_alone_never_waits_for_its_own_write(host):
    host.ask(0, "set", b"k", value=b"v")
    host.ask(0, "wait", b"k")
    assert host.sent == ["set", "fetch"]


def test_a_large_value_neither_comes_with_a_wait_nor_takes_other_writes_with_it(host):
    host.ask(0, "set", b"large", value=bytes(70_000))
    refused, small = host.ask(1, "set", b"huge", value=bytes(200_000)), host.ask(2, "set", b"small", value=b"")
    waited = host.ask(0, "wait", b"large")
    host.settle()
    assert ("--max-value-bytes" in str(refused.error), small.error, values_of(waited)) == (True, None, [])


def test_each_read_sees_a_value_that_the_key_had_during_the_call_and_after_the_hosts_writes(host):
    """The values only rise, so each is compared with the one from when the call began."""
    chance, store = random.Random(3), host.world.core.jobs.by_name["job"].kv.store
    calls, own_writes, checked = {}, 0, 0
    elsewhere(host, "multi_set", ["here", "there"], [b"0", b"0"])
    other = host.world.peer()
    for _ in range(4000):
        worker, step = chance.randrange(6), chance.random()
        if step < 0.4 and worker not in calls:
            if chance.random() < 0.2:
                host.ask(worker, "set", b"here", value=b"%d" % (own_writes := own_writes + 1))
            keys = [b"here", b"there", b"gate"][: chance.choice((2, 3))]
            ticket = host.ask(worker, "wait" if b"gate" in keys else chance.choice(("wait", "multi_get")), *keys)
            calls[worker] = ticket, own_writes, int(store.get("there"))
        elif step < 0.6 and host.up:
            host.arrive()
        elif step < 0.8 and host.down:
            host.come_back()
        else:
            host.world.now += 1
            other.on_job(*chance.choice((("add", "there", 1), ("set", "gate", b"0"), ("delete", "gate"))))
        for worker in [worker for worker, (ticket, *_) in calls.items() if ticket.is_done]:
            ticket, *least = calls.pop(worker)
            seen = map(int, decode_blobs(ticket.values if ticket.command.name == "wait" else ticket.payload))
            assert all(value >= floor for value, floor in zip(seen, least, strict=False))
            checked += 1
    assert checked > max(300, host.sent.count("fetch") + host.sent.count("multi_get"))
