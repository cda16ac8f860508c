"""The process manager that MPI expects, for the workers of one generation.

Requests come from whoever carries a worker's PMI connection: its agent, or a bridge with a session of its own. Each
is harmless to repeat, so no reply is kept. The state is in a store of its own:

    value KEY       what a worker has put
    stage RANK      `started` or `finalized`
    started         set once any worker has started MPI
    quit            a worker that has exited without starting MPI
    round, arrived  the number of the open barrier, and its counter
    arrival RANK    the turn of the worker's last arrival, and the round that it counted in
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import groupby

from rdzv.protocol import pmi
from rdzv.protocol.errors import FailureKind, InvalidRequest
from rdzv.protocol.ranges import format_ranges
from rendezvous.core.base.limits import Account
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import Reply, Request, Wait, WaitReport
from rendezvous.core.base.wording import quote
from rendezvous.core.kv.store import Store
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, ProcessManagerWait

_NAME_SERVICE = {"publish_name": "publish_result", "unpublish_name": "unpublish_result", "lookup_name": "lookup_result"}
_BARRIER_OUT = pmi.encode_line("barrier_out")
_STARTED = pmi.encode_line("response_to_init", pmi_version=1, pmi_subversion=1, rc=0)


class Pmi(Wait):
    """Requests wait here for the open barrier, or for the end of a generation that is failing."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._size = generation.world_size
        account = Account(generation.job.account, reserve=generation.reserve)
        self.store = Store(generation.context.limits, account, generation.recorder.process_manager_store)
        self._waiting: dict[Request, bytes] = {}  # with what each is told when the barrier opens
        self._missing: RankSet | None = None  # made on demand
        self._opened_at = 0.0

    @classmethod
    def of(cls, generation: Generation) -> Pmi:
        """It is made at its first use, and then lives as long as the generation."""
        if not isinstance(generation.process_manager, cls):
            generation.process_manager = cls(generation)
        return generation.process_manager

    def serve(self, request: Request, rank: int, turn: int, line: bytes) -> None:
        """`turn` counts the lines of this worker, and so tells a new barrier from a retry."""
        if rank >= self._size:
            raise InvalidRequest(f"rank must be below the generation's {self._size} workers, not {rank}")
        generation = self._generation
        result = self._execute(rank, line) if generation.live else b""
        # `init` waits like a barrier. Otherwise ranks would spin inside MPI, and no timeout could name the missing.
        waits = result in (_STARTED, _BARRIER_OUT)
        if generation.live and (not waits or self._arrive(rank, turn)):
            request.answer(Reply("ok", result))
        else:
            self._opened_at = self._opened_at if self._waiting else generation.context.now
            self._waiting[request], request.wait = result, self

    def open_wait(self) -> ProcessManagerWait | None:
        return ProcessManagerWait(self.explain(), self._opened_at) if self._waiting and self._generation.live else None

    def clear(self, ending: Reply) -> None:
        for request in self._take_waiting():
            request.answer(ending)
        self.store.clear()

    def withdraw(self, request: Request) -> None:
        del self._waiting[request]

    def describe(self) -> str:
        return "for MPI's other ranks"

    def explain(self) -> WaitReport:
        if self._missing is None:
            ever_arrived = (int(key.split()[1]) for key in self.store.values if key.startswith("arrival "))
            open_round = self._number("round")
            self._missing = RankSet.all_but((r for r in ever_arrived if self._arrival(r)[1] == open_round), self._size)
        missing = self._missing.ranges
        return WaitReport(f"waiting in MPI's start or end, missing workers: {format_ranges(missing)}", missing)

    def _execute(self, rank: int, line: bytes) -> bytes:
        if line == pmi.EXITED:
            self._exited(rank)
            return b""
        fields = pmi.decode_line(line)
        match fields:
            case {"cmd": "init", "pmi_version": "1"}:
                self.store.set_many([(f"stage {rank}", b"started"), ("started", b"")])
                self._fail_if_one_has_quit()
                return _STARTED
            case {"cmd": "init", "pmi_version": version}:
                self._fail(rank, "raised", f"asked for PMI version {quote(version)}, and rdzv speaks version 1")
            case {"cmd": "get_maxes"}:
                lengths = {"keylen_max": pmi.KEY_LENGTH_MAX, "vallen_max": pmi.VALUE_LENGTH_MAX}
                return pmi.encode_line("maxes", kvsname_max=pmi.NAME_LENGTH_MAX, **lengths)
            case {"cmd": "get_appnum"}:
                return pmi.encode_line("appnum", appnum=0)
            case {"cmd": "get_universe_size"}:
                return pmi.encode_line("universe_size", size=self._size)
            case {"cmd": "get_my_kvsname"}:
                return pmi.encode_line("my_kvsname", kvsname=self._name)
            case {"cmd": "put", "key": key, "value": value}:
                self.store.set(f"value {key}", value.encode("latin-1"))
                return pmi.encode_line("put_result", rc=0, msg="success")
            case {"cmd": "get", "key": key}:
                return self._get(key)
            case {"cmd": "barrier_in"} if fields.get("group", "WORLD") == "WORLD":
                return _BARRIER_OUT
            case {"cmd": "finalize"}:
                self.store.set(f"stage {rank}", b"finalized")
                return pmi.FINALIZE_ACK
            case {"cmd": "abort"}:
                self._fail(rank, "aborted", f"called MPI_Abort with code {_code(fields.get('exitcode', ''))}")
            case {"cmd": command} if command in _NAME_SERVICE:
                return pmi.encode_line(_NAME_SERVICE[command], rc=-1, msg="rdzv_has_no_name_service")
            case {"mcmd": "spawn"}:
                self._fail(rank, "raised", "called MPI_Comm_spawn, and rdzv starts no processes for MPI")
            case _:  # only the command is shown, since values may hold stray memory
                self._fail(rank, "raised", f"sent a PMI request that rdzv cannot serve: {quote(fields.get('cmd', ''))}")
        return b""

    def _get(self, key: str) -> bytes:
        """Never waits: MPI also asks for keys that nobody sets."""
        value = self._process_mapping if key == "PMI_process_mapping" else self.store.get(f"value {key}")
        if value is None:
            return pmi.encode_line("get_result", rc=-1, msg="key_not_found", value="unknown")
        return pmi.encode_line("get_result", rc=0, msg="success", value=value.decode("latin-1"))

    def _arrive(self, rank: int, turn: int) -> bool:
        """Returns whether the barrier of this turn has opened."""
        open_round = self._number("round")
        last_turn, its_round = self._arrival(rank)
        if its_round == open_round:
            return False
        if turn > last_turn:
            arrived = self._number("arrived") + 1
            counters = {"round": open_round + arrived // self._size, "arrived": arrived % self._size}
            items = [(key, b"%d" % count) for key, count in counters.items()]
            self.store.set_many([*items, (f"arrival {rank}", b"%d %d" % (turn, open_round))])
            if self._missing is not None:
                self._missing.discard(rank)
            if arrived < self._size:
                return False
            self._missing = None
            for request, result in self._take_waiting().items():
                request.answer(Reply("ok", result))
        return True

    def _exited(self, rank: int) -> None:
        stage = self.store.values.get(f"stage {rank}")
        if stage == b"started":
            self._fail(rank, "raised", "exited without calling MPI_Finalize")
        elif stage is None:  # fine in a program that has no use for MPI
            self.store.set("quit", b"%d" % rank)
            self._fail_if_one_has_quit()

    def _fail_if_one_has_quit(self) -> None:
        if {"quit", "started"} <= self.store.values.keys():
            self._fail(self._number("quit"), "raised", "exited without calling MPI_Init, in which the others wait")

    def _fail(self, rank: int, kind: FailureKind, what: str) -> None:
        generation = self._generation
        generation.report(Cause(generation.member_of(rank), kind, f"rank {rank} {what}", generation.context.now))

    def _take_waiting(self) -> dict[Request, bytes]:
        waiting, self._waiting = self._waiting, {}
        return waiting

    def _number(self, key: str) -> int:
        return int(self.store.values.get(key, 0))

    def _arrival(self, rank: int) -> tuple[int, int]:
        turn, its_round = self.store.values.get(f"arrival {rank}", b"-1 -1").split()
        return int(turn), int(its_round)

    @cached_property
    def _name(self) -> str:
        """MPICH names its shared memory after this, so it must differ from that of any other launch anywhere."""
        generation = self._generation
        return f"rdzv_{generation.members[0].session.id.hex()[:16]}_{generation.number}"

    @cached_property
    def _process_mapping(self) -> bytes | None:
        mapping = process_mapping((m.spec.host, m.spec.slots) for m in self._generation.members)
        return mapping.encode() if len(mapping) < pmi.VALUE_LENGTH_MAX else None  # then MPI works it out itself


def process_mapping(members: Iterable[tuple[str, int]]) -> str:
    """Which ranks share a host, as blocks of (first node, nodes, ranks on each)."""
    nodes: dict[str, int] = {}
    blocks: list[list[int]] = []
    for host, neighbours in groupby(members, key=lambda member: member[0]):
        node, ranks = nodes.setdefault(host, len(nodes)), sum(slots for _, slots in neighbours)
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (node, ranks):
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, ranks])
    return f"(vector,{','.join(f'({first},{count},{ranks})' for first, count, ranks in blocks)})"


def _code(text: str) -> str:
    return text if text.isascii() and text.lstrip("-").isdigit() else quote(text)
